"""The operators that run on the host, in NumPy: bookkeeping, and work that is serial by nature."""

from tilework.importer.host import control, images, selections, sequences, strings

__all__ = ["control", "images", "selections", "sequences", "strings"]
