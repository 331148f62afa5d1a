"""What CUDA and HIP have in common: streams, events, graphs and ELF binaries."""
