"""NVIDIA GPUs, through the driver API, NVRTC and nvJitLink."""
