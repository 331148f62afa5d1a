"""What the CUDA and HIP adapters share: both drivers have streams, events, graphs and ELF binaries."""
