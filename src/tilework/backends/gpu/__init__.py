"""The back end for all GPUs: tile IR to threads, shared memory and barriers, printed as CUDA, HIP or OpenCL C."""
