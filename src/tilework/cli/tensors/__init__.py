"""Tensors for the command line: the file formats that it reads and writes, and made-up inputs."""
