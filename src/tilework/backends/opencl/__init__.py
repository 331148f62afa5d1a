"""The OpenCL adapter, through PyOpenCL."""
