"""Puts a product's operands in the form that its kernel reads: weights as panels."""

from dataclasses import dataclass

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.symbolic import Size, ceil_div, round_up
from tilework.engine.formulas import Formula
from tilework.engine.selection.cpu.tiling import product_tiling
from tilework.engine.selection.operands import WORD, as_words, constant_value, word_type, zero_padded
from tilework.engine.steps import Steps
from tilework.graph.nodes import BYTES
from tilework.kernels.cpu.products import Residual, Tiling

_MAX_RESIDUAL_SHARE = 0.35  # beyond this, widening every product is faster than repeating some


@dataclass(frozen=True)
class Weights:
    tiling: Tiling
    panels: Formula  # [batch, panel, depth, columns]
    residual: Residual | None = None


def pack_weights(steps: Steps, weights: Formula, rows: Size, activations: DType, batched: bool = False) -> Weights:
    """`weights` is [batch, taps, run, width]. Constants are packed now, and anything else by steps of the plan."""
    _, taps, run, width = weights.shape
    packed, value = weights.dtype in BYTES, constant_value(weights)
    run = ceil_div(run, WORD) if packed else run

    def tiling(pairs_fit: bool) -> Tiling:
        itemsize = WORD if packed else weights.dtype.itemsize
        return product_tiling(steps.target, rows, width, taps * run, run, itemsize, packed, pairs_fit)

    if value is None:
        return Weights(tiling(False), _pack_by_steps(steps, weights, tiling(False)))
    if steps.target.byte_dot == "pairs" and (activations, weights.dtype) == (dtypes.uint8, dtypes.int8):
        safe, extra = split_unsafe_pairs(_panels(value, tiling(True)))
        needed = np.asarray(extra.any(axis=(-2, -1)))
        if not needed.any():
            return Weights(tiling(True), _constant_panels(steps, safe))
        if needed.mean() <= _MAX_RESIDUAL_SHARE and not batched:
            starts = np.concatenate([[0], needed.sum(axis=-1).cumsum()]), needed.nonzero()[-1].astype(np.uint32)
            parts = map(steps.constant, (*starts, extra[needed].view(np.int32)[..., 0]))
            return Weights(tiling(True), _constant_panels(steps, safe), Residual(*parts))  # type: ignore[arg-type]
    return Weights(tiling(False), _constant_panels(steps, _panels(value, tiling(False))))


def split_unsafe_pairs(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two int8 arrays that add up to `weights`, in which no pair along the last axis can overflow int16.

    With activations up to 255, a pair is safe if its weights of one sign add up to at most 128 in size.
    """
    unsafe = np.abs(weights[..., 0::2].astype(np.int16) + weights[..., 1::2]) > 128
    extra = np.zeros_like(weights)
    extra[..., 1::2] = np.where(unsafe, weights[..., 1::2], 0)
    return weights - extra, extra


def _panels(weights: np.ndarray, tiling: Tiling) -> np.ndarray:
    """[batch, taps, run, width] as [batch, panel, taps, run, columns, elements in a word]."""
    batch, taps, run, width = weights.shape
    group = WORD if tiling.packed else 1
    if run % group or width % tiling.columns:
        weights = np.pad(weights, [(0, 0), (0, 0), (0, -run % group), (0, -width % tiling.columns)])
    split = weights.reshape(batch, taps, -(-run // group), group, -1, tiling.columns)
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
