"""Specifications of the kernels that are written for GPUs. Their tiles have not been tuned on one."""
