"""The Level Zero adapter, for Intel GPUs."""
