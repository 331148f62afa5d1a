"""`--plugin`. The files are remembered, since a benchmark compiles in another process."""

from collections.abc import Iterable
from pathlib import Path

LOADED: list[Path] = []


def load_plugins(paths: Iterable[Path]) -> None:
    for path in paths:
        from tilework.engine.operators import load_plugin

        load_plugin(path)
        LOADED.append(path.absolute())
