"""Puts a product's operands in the form that its kernel reads: weights as panels."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.symbolic import Size, ceil_div, round_up
from tilework.engine.formulas import Formula
from tilework.engine.layouts import Layout, Mode, typical
from tilework.engine.selection.cpu.tiling import product_tiling
from tilework.engine.selection.operands import WORD, as_words, stored_weights, widened_like, word_type, zero_padded
from tilework.engine.steps import Steps
from tilework.graph.nodes import BYTES
from tilework.kernels.cpu.products import Guards, Tiling

# For sums of weights of one sign up to each size, the bits that data must lack for their products to fit in int16.
_FORBIDDEN_BITS = {128: 0x00, 258: 0x80, 520: 0xC0}


@dataclass(frozen=True)
class Weights:
    tiling: Tiling
    panels: Formula  # [batch, panel, depth, columns]
    masks: np.ndarray | None = None  # as in `Guards`

    def arguments(self, steps: Steps, x: Formula) -> dict[str, Any]:
        """What a kernel takes to multiply the plain array `x` by these."""
        guards = None
        if self.masks is not None:
            turns = _by_turns(x, self.tiling.depth)
            guards = Guards(turns, steps.constant(self.masks))  # type: ignore[arg-type]
        return {"x": x, "panels": self.panels, "guards": guards, "T": self.tiling}


def pack_weights(steps: Steps, weights: Formula, rows: Size, activations: DType, batched: bool = False) -> Weights:
    """`weights` is [batch, taps, run, width]. Constants are packed now, and anything else by steps of the plan."""
    count, taps, run, width = weights.shape
    packed, value = weights.dtype in BYTES, stored_weights(weights)
    run = ceil_div(run, WORD) if packed else run
    mixed = (activations, weights.dtype) == (dtypes.uint8, dtypes.int8)
    words = (2 - typical(run) % 2) if value is not None and mixed and steps.target.byte_dot == "pairs" else 0
    itemsize = WORD if packed else weights.dtype.itemsize
    stored, groups = itemsize if packed or value is None else value.itemsize, 1 if batched else count
    tiling = product_tiling(steps.target, rows, (taps, run, width), itemsize, stored, packed, words, groups)
    if value is None:
        return Weights(tiling, _pack_by_steps(steps, weights, tiling))
    panels = as_panels(value, tiling.columns)
    masks = []
    while words and (mask := forbidden_bits(panels, words, tiling.depth)).any():
        masks += [] if batched else [mask]  # a batch may be broadcast, which guards do not follow
        words -= 1
    tiling = replace(tiling, fits=tuple(range(words + len(masks), words - 1, -1)))
    return Weights(tiling, widened_like(weights, _constant_panels(steps, panels)), np.stack(masks) if masks else None)


def forbidden_bits(panels: np.ndarray, words: int, turn: int) -> np.ndarray:
    """For each `turn` of words, the bits that uint8 data must lack for `pairs_fit=words` to hold."""
    weights = panels.reshape(*panels.shape[:2], -1, turn // words, words, panels.shape[-2] * WORD)
    positive = negative = np.zeros((), np.int16)
    for word, byte in itertools.product(range(words), range(2)):
        part = weights[..., word, byte::2].astype(np.int16)
        positive, negative = positive + np.maximum(part, 0), negative - np.minimum(part, 0)
    largest = np.maximum(positive, negative).max(axis=(-2, -1))
    forbidden = np.array(list(_FORBIDDEN_BITS.values()), np.uint8)[np.searchsorted(list(_FORBIDDEN_BITS), largest)]
    return np.repeat(forbidden, WORD * turn, axis=-1).view(f"i{WORD * turn}")


def _by_turns(x: Formula, words: int) -> Formula:
    """A plain array of words as one of signed integers, each of so many words."""
    (leaf,), shape = x.leaves, (*x.shape[:-1], x.shape[-1] // words)
    layout = leaf.layout
    if words > 1:
        *outer, last = layout.modes
        modes = [*(Mode(mode.size, mode.stride // words) for mode in outer), Mode(last.size // words, 1)]
        layout = Layout.of([modes], layout.offset // words)
    return Formula.of(leaf.source, np.dtype(f"i{WORD * words}"), shape, layout)


def as_panels(weights: np.ndarray, columns: int) -> np.ndarray:
    """[batch, taps, run, width] as [batch, panel, taps, run, columns, elements in a word]."""
    batch, taps, run, width = weights.shape
    group = WORD if weights.dtype in BYTES else 1
    if run % group or width % columns:
        weights = np.pad(weights, [(0, 0), (0, 0), (0, -run % group), (0, -width % columns)])
    split = weights.reshape(batch, taps, -(-run // group), group, -1, columns)
    return np.ascontiguousarray(split.transpose(0, 4, 1, 2, 5, 3))


def _constant_panels(steps: Steps, panels: np.ndarray) -> Formula:
    elements = panels.view(word_type(panels.dtype)) if panels.dtype in BYTES else panels
    return steps.constant(elements.reshape(*panels.shape[:2], -1, panels.shape[4]))


def _pack_by_steps(steps: Steps, weights: Formula, tiling: Tiling) -> Formula:
    batch, taps, run, width = weights.shape
    group = WORD if tiling.packed else 1
    depth, count = ceil_div(run, group), ceil_div(width, tiling.columns)
    whole = zero_padded(steps, weights, (batch, taps, depth * group, round_up(width, tiling.columns)))
    panels = steps.transpose(whole.reshape((batch, taps * depth, group, count, tiling.columns)), (0, 3, 1, 4, 2))
    panels = as_words(steps, panels) if tiling.packed else steps.row_major(panels)
    return panels.reshape((batch, count, taps * depth, tiling.columns))
