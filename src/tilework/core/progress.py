"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # the stage, and how many of how many parts of it are done


def silent(stage: str, done: int, total: int) -> None:
    pass
