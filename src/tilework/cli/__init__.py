"""The `tilework` command."""
