"""Tools for measuring kernels."""

from tilework.runtime.timing import do_bench

__all__ = ["do_bench"]
