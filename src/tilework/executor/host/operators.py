"""Every host operator, by name."""

from tilework.executor.host import images, ml, selections, sequences, strings
from tilework.executor.host.helpers import HELPERS
from tilework.executor.host.registry import DEFINITIONS, DOMAINS, FORWARDED

__all__ = ["DEFINITIONS", "DOMAINS", "FORWARDED", "HELPERS", "images", "ml", "selections", "sequences", "strings"]
