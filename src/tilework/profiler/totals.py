"""Totals of a profile's steps by kernel, by operator and by layer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from tilework.profiler.analysis import RUN_TIME, Summary
from tilework.profiler.step_names import LayerPath, StepName

UNNAMED_LAYER = "(no layer)"


def totals_by(steps: Iterable[Summary], key: Callable[[StepName], str]) -> list[Summary]:
    """Group steps by a part of their names, the longest group first. A group's children are its steps."""
    groups: dict[str, list[Summary]] = defaultdict(list)
    for step in steps:
        groups[key(step.step_name)].append(step)
    return _longest_first(_group(name, members) for name, members in groups.items())


def layer_paths(steps: Iterable[Summary]) -> dict[LayerPath, LayerPath]:
    """Shorten the paths of these steps, by joining each layer that holds nothing but one other layer with it."""
    paths = {step.step_name.layer for step in steps}
    following: dict[LayerPath, set[LayerPath]] = defaultdict(set)
    for path in paths:
        for end in range(1, len(path) + 1):
            following[path[:end]].add(path[end : end + 1])

    def shortened(path: LayerPath) -> LayerPath:
        ends = [end for end in range(1, len(path) + 1) if end == len(path) or len(following[path[:end]]) > 1]
        return tuple("/".join(path[start:end]) for start, end in zip([0, *ends], ends, strict=False))

    return {path: shortened(path) for path in paths}


def layers(steps: list[Summary]) -> list[Summary]:
    """The tree of layers that hold these steps, without the steps. It is empty if no step's name has a path."""
    paths = layer_paths(steps)
    if not any(paths):
        return []

    def without_steps(frame: Summary) -> Summary:
        return replace(frame, children=[without_steps(child) for child in frame.children if not child.is_step])

    placed = [(paths[step.step_name.layer] or (UNNAMED_LAYER,), step) for step in steps]
    return list(map(without_steps, _nested(placed)))


def with_layers(frame: Summary, paths: dict[LayerPath, LayerPath]) -> Summary:
    """A copy of a tree in which the steps of each scope stand under frames for their layers."""
    if frame.is_step:
        return frame
    placed = [(paths[x.step_name.layer] if x.is_step else (), with_layers(x, paths)) for x in frame.children]
    return replace(frame, children=_nested(placed))


def _nested(placed: list[tuple[LayerPath, Summary]]) -> list[Summary]:
    """Arrange frames in a tree by their paths."""
    inner: dict[str, list[tuple[LayerPath, Summary]]] = defaultdict(list)
    for path, frame in placed:
        if path:
            inner[path[0]].append((path[1:], frame))
    groups = [replace(_group(name, _nested(members)), is_layer=True) for name, members in inner.items()]
    return _longest_first([*groups, *(frame for path, frame in placed if not path)])


def _group(name: str, members: list[Summary]) -> Summary:
    group = Summary(name, Counter(), children=members)
    for member in members:
        group.totals.update(member.totals)
    return group


def _longest_first(frames: Iterable[Summary]) -> list[Summary]:
    return sorted(frames, key=lambda frame: -frame.totals[RUN_TIME])
