"""Specifications of the kernels that are written for CPUs."""
