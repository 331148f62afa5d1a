"""The Python source around a sampled line."""

import ast
import functools
import linecache
import os
from collections.abc import Iterable
from typing import NamedTuple

from tilework.profiler.frames import Line, Profile

Sources = dict[str, list[list[tuple[int, str]]]]  # for each file, its functions as numbered lines


class Definition(NamedTuple):
    name: str
    lines: range


def definition_at(file: str, line: int) -> Definition | None:
    """The innermost function that holds a line."""
    around = [each for each in _definitions("".join(linecache.getlines(file))) if line in each.lines]
    return min(around, key=lambda each: len(each.lines), default=None)


def sources_of(lines: Iterable[Line]) -> Sources:
    """The functions that hold these lines."""
    parts = {
        (file, found.lines if (found := definition_at(file, line)) else range(line, line + 1))
        for file, line, _ in lines
    }
    sources: Sources = {}
    for file, numbers in sorted(parts, key=lambda part: (part[0], part[1].start)):
        sources.setdefault(file, []).append([(number, linecache.getline(file, number).rstrip()) for number in numbers])
    return sources


def sources_for(profile: Profile, lines: Iterable[Line]) -> Sources:
    """The functions that hold these lines, as saved with the profile or else as they are on disk now.

    A profile may come from anywhere, so only `.py` files are read.
    """
    kept: Sources | None = profile.listings.get("sources")
    return kept or sources_of(line for line in lines if line.file.endswith(".py") and os.path.isfile(line.file))


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> list[Definition]:
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
    except (SyntaxError, ValueError):
        return []
    firsts = [min([node.lineno, *(each.lineno for each in node.decorator_list)]) for node in nodes]
    return [Definition(x.name, range(first, (x.end_lineno or 0) + 1)) for x, first in zip(nodes, firsts, strict=True)]
