"""Kernels whose tiles are made for a block of GPU threads."""
