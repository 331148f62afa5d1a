"""The GPU compiler: tile IR to threads, shared memory and barriers, printed as CUDA, HIP or OpenCL C."""
