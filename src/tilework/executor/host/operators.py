"""Every host operator, by name."""

from tilework.executor.host import images, selections, sequences, strings
from tilework.executor.host.helpers import HELPERS
from tilework.executor.host.registry import DEFINITIONS

__all__ = ["DEFINITIONS", "HELPERS", "images", "selections", "sequences", "strings"]
