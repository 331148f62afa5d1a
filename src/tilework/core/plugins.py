"""The operators that a user has defined with `tilework.operator`. They take the place of built-in ones.

The table is here so that a start from the cache can see it without importing the compiler.
"""

from collections.abc import Callable
from typing import Any

OPERATORS: dict[tuple[str, str], Callable[..., Any]] = {}  # by domain and name; each is a definition for the importer
