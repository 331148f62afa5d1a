"""The kernel IR: typed operations on tiles, with a verifier, printer, simplifier and NumPy interpreter."""
