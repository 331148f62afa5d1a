"""The back end behind `torch.compile(module, backend="tilework")`, which PyTorch finds by its entry point."""
