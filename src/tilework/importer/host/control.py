"""If, Loop, Scan and SequenceMap. Their subgraphs are plans of their own, which these functions call."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tilework.graph.nodes import require
from tilework.importer.registry import host_operator


class Body(Protocol):
    def __call__(self, *arguments: Any) -> list[Any]: ...

    def nothing(self, output: int) -> np.ndarray:
        """A stack of no values of an output, as far as the subgraph declares its type and shape."""


@host_operator("If")
def branch(condition: np.ndarray, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple((then_branch if condition.item() else else_branch)())


@host_operator("Loop")
def loop(
    trips: np.ndarray | None = None, condition: np.ndarray | None = None, *states: Any, body: Body, outputs: int
) -> tuple[Any, ...]:
    going, steps = np.array(True) if condition is None else condition, []
    for turn in itertools.count() if trips is None else range(trips.item()):
        # With only a count, the loop ignores what the body says.
        if (condition is not None or trips is None) and not going.item():
            break
        going, *results = body(np.array(turn, np.int64), going, *states)
        states = tuple(results[: len(states)])
        steps.append(results[len(states) :])
    if not steps:
        return (*states, *(body.nothing(1 + at) for at in range(len(states), outputs)))
    return (*states, *map(np.stack, zip(*steps, strict=True)))


@host_operator("Scan")
def scan(
    *inputs: np.ndarray | None,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> tuple[Any, ...]:
    given = [x for x in inputs[opset < 9 :] if x is not None]
    states, sources = given[:-num_scan_inputs], given[-num_scan_inputs:]
    if opset < 9:
        return _scan_batches(inputs[0], states, sources, directions, body)
    sources = [np.moveaxis(x, _entry(scan_input_axes, at), 0) for at, x in enumerate(sources)]
    states, stacks = _scan(states, sources, scan_input_directions, body)
    turned = [x[::-1] if _entry(scan_output_directions, at) else x for at, x in enumerate(stacks)]
    return (*states, *(np.moveaxis(x, 0, _entry(scan_output_axes, at)) for at, x in enumerate(turned)))


def _entry(values: Sequence[int], at: int) -> int:
    return values[at] if values else 0


def _scan(
    states: list[np.ndarray], sources: list[np.ndarray], directions: Sequence[int], body: Body
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    lengths = {len(x) for x in sources}
    require(len(lengths) == 1, f"its scanned inputs have different lengths, {sorted(lengths)}")
    if lengths == {0}:  # a step on zeros shows the shapes of the outputs
        results = body(*states, *(np.zeros(x.shape[1:], x.dtype) for x in sources))
        return states, [x[None][:0] for x in results[len(states) :]]
    sources, steps = [x[::-1] if _entry(directions, at) else x for at, x in enumerate(sources)], []
    for step in range(lengths.pop()):
        results = body(*states, *(x[step, ...] for x in sources))
        states = results[: len(states)]
        steps.append(results[len(states) :])
    return states, list(map(np.stack, zip(*steps, strict=True)))


def _scan_batches(
    lengths: np.ndarray | None,
    states: list[np.ndarray],
    sources: list[np.ndarray],
    directions: Sequence[int],
    body: Body,
) -> tuple[Any, ...]:
    """In opset 8 everything has a batch axis, and each sequence a length, beyond which the outputs are zero."""
    batch, longest = sources[0].shape[:2]
    rows = []
    for row in range(batch):
        length = longest if lengths is None else int(lengths[row])
        require(0 <= length <= longest, f"the sequence length {length} is not between 0 and {longest}")
        finals, stacks = _scan([x[row, ...] for x in states], [x[row, :length] for x in sources], directions, body)
        rows.append([*finals, *(np.pad(x, [(0, longest - length)] + [(0, 0)] * (x.ndim - 1)) for x in stacks)])
    return tuple(map(np.stack, zip(*rows, strict=True)))


@host_operator("SequenceMap")
def sequence_map(first: list[np.ndarray], *others: Any, body: Body, outputs: int) -> tuple[Any, ...]:
    require(all(len(x) == len(first) for x in others if isinstance(x, list)), "its sequences have different lengths")
    rows = [body(*(x[at] if isinstance(x, list) else x for x in (first, *others))) for at in range(len(first))]
    return tuple([row[at] for row in rows] for at in range(outputs))
