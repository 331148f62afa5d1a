"""The tile IR, in which kernels are compiled: typed operations on tiles, with their analyses and an interpreter."""
