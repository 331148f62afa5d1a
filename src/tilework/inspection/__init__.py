"""Looks inside a compile and a run, for `tilework inspect`, `verify` and `eject`."""
