"""What Triton keeps in `tl.extra`."""

from tilework.language.extra import libdevice

__all__ = ["libdevice"]
