"""NVIDIA GPUs, through the driver API and NVRTC."""
