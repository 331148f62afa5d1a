"""The callback through which long work reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # the stage, and how many of how many parts of it are done


def silent(stage: str, done: int, total: int) -> None:
    """Ignore a progress report."""
