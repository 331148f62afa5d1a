"""Tools for measuring kernels."""

from tilework.language.timing import do_bench

__all__ = ["do_bench"]
