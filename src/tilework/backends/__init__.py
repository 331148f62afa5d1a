"""The back ends: a code generator for CPUs (`cpu`), one for all GPUs (`gpu`), and an adapter for each GPU driver."""
