"""When x86's byte instruction without VNNI is exact. It adds pairs of products in int16, and saturates on overflow.

The int8 kernels test each step of their inner loop, and fall back on slower variants of `tl.dot`. This module works out
their masks from the weights, and estimates what the fallbacks will cost.
"""

import itertools

import numpy as np

from tilework.compiler.packing import WORD
from tilework.core.dtypes import DType
from tilework.core.target import Target
from tilework.graph import nodes

# For sums of weights of one sign up to each size, the bits that data must lack for their products to fit in int16.
_FORBIDDEN_BITS = {128: 0x00, 258: 0x80, 520: 0xC0}
_VARIANT_COSTS = 1.0, 1.2, 1.9  # of a step with a `pairs_fit` of 2, 1 and 0
_STEP_COLUMNS = 16  # of a typical register tile
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 256, 128
_LEAST_ZERO_POINT = 32  # data with a smaller one, as after a ReLU, is mostly small enough for the fast instruction


def may_saturate(target: Target, activations: DType, weights: DType) -> bool:
    """Whether the fastest instruction for these types adds pairs of products in int16."""
    instruction = target.dot_instruction(activations, weights, kind="vector")
    return instruction is not None and instruction.saturates


def guard_masks(panels: np.ndarray, words: int, unroll: int) -> np.ndarray:
    """For each step of `unroll` words, the bits that uint8 data must lack for `pairs_fit=words` to hold.

    `panels` is as `Panels.by_tap` gives it.
    """
    weights = panels.reshape(*panels.shape[:2], -1, unroll // words, words, panels.shape[-2] * WORD)
    positive = negative = np.zeros((), np.int16)
    for word, byte in itertools.product(range(words), range(2)):
        part = weights[..., word, byte::2].astype(np.int16)
        positive, negative = positive + np.maximum(part, 0), negative - np.minimum(part, 0)
    largest = np.maximum(positive, negative).max(axis=(-2, -1))
    bits = np.array(list(_FORBIDDEN_BITS.values()), np.uint8)[np.searchsorted(list(_FORBIDDEN_BITS), largest)]
    return np.repeat(bits, WORD * unroll, axis=-1).view(f"i{WORD * unroll}")


def step_cost(weights: np.ndarray, largest_byte: int) -> float:
    """Estimate a step's mean cost for data that reaches `largest_byte`, where the fastest variant costs 1.

    `weights` has the summed axis first, and at least two words of it. Only a sample is read.
    """
    steps = min(len(weights), _SAMPLED_ROWS) // (2 * WORD)
    sample = weights[: steps * 2 * WORD, :_SAMPLED_COLUMNS].reshape(steps, 2, 2, 2, -1).astype(np.int16)
    by_sign = np.maximum([sample, -sample], 0)  # [sign, step, word, pair, byte, column]
    limit, sums_in_a_step = (2**15 - 1) // largest_byte, 2 * _STEP_COLUMNS
    quads_fit = (by_sign.sum((2, 4)).max(0) <= limit).mean() ** sums_in_a_step
    pairs_fit = (by_sign.sum(4).max(0) <= limit).mean() ** (2 * sums_in_a_step)
    return float(np.dot(np.diff([0, quads_fit, max(quads_fit, pairs_fit), 1]), _VARIANT_COSTS))


def has_large_zero_point(x: nodes.Node) -> bool:
    """Whether bytes are likely to lie around a large zero point, judged by the `Quantize` or table that made them."""
    match _maker(x):
        case nodes.Quantize(_, _, nodes.Const(zero)):
            return bool(zero.min() >= _LEAST_ZERO_POINT)
        case nodes.Quantize(floats):  # the zero point follows the data's range
            return not _is_rectified(floats)
        case nodes.Lookup(_, table):
            return bool(np.median(table) >= _LEAST_ZERO_POINT)
    return False


def _maker(x: nodes.Node) -> nodes.Node:
    """The node whose values `x` has, through views, pads, pools and the first part of a concat."""
    while isinstance(x, nodes.Movement | nodes.Pool):
        x = x.operands[0]
    return x


def _is_rectified(x: nodes.Node) -> bool:
    """Whether floats come from an activation that leaves little below zero, such as ReLU or GELU."""
    match _maker(x):
        case nodes.Elementwise("maximum" | "gelu" | "sigmoid") | nodes.Softmax():
            return True
        case nodes.Elementwise("minimum", (a, _)):
            return _is_rectified(a)
        case nodes.Elementwise("mul", (a, nodes.Elementwise("sigmoid", (b,)))):
            return a is b
    return False
