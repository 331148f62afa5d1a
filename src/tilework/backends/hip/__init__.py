"""AMD GPUs, through the HIP runtime and hipRTC."""
