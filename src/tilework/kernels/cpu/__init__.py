"""Kernels whose loop order and tile shapes are made for CPUs."""
