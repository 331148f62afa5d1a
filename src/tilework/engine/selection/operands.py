"""What every device's products need of their operands: a constant's elements, 16-bit weights, and bytes as words."""

from dataclasses import replace

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.symbolic import Shape, ceil_div, exact_div
from tilework.engine.formulas import Formula, Storage
from tilework.engine.layouts import Layout, Mode
from tilework.engine.selection.movement import padded
from tilework.engine.steps import Steps

WORD = 4
_WIDENINGS = (["cast"], ["cast", "shl", "bitcast"])  # of float16, and of the bits of bfloat16


def word_type(byte: DType) -> DType:
    return dtypes.int32 if dtypes.is_signed(byte) else dtypes.uint32


def zero_padded(steps: Steps, x: Formula, shape: Shape) -> Formula:
    return padded(steps, x, (0,) * len(shape), shape, Formula.number(0, x.dtype), x.origin)


def as_words(steps: Steps, x: Formula) -> Formula:
    """Bytes as words along the last axis, which is padded with zeros to a multiple of four."""
    shape = (*x.shape[:-1], ceil_div(x.shape[-1], WORD))
    if (words := _scattered_words(x)) is not None:
        return steps.row_major(words)
    (leaf,) = steps.row_major(zero_padded(steps, x, (*shape[:-1], shape[-1] * WORD))).leaves
    if leaf.layout.offset % (2 * WORD) != 0:  # a kernel may also read two words as one
        unaligned = Formula.of(leaf.source, leaf.dtype, (*shape, WORD), leaf.layout)
        steps.store(unaligned, aligned := steps.temporary(unaligned))
        (leaf,) = aligned.leaves
    return Formula.of(
        leaf.source, word_type(x.dtype), shape, Layout(Layout.dense(shape).modes, leaf.layout.offset // WORD)
    )


def _scattered_words(x: Formula) -> Formula | None:
    """Bytes that must be moved but already lie in whole words, as blocked channels do. Words move faster."""
    leaf = x.view
    if leaf is None or x.size == 0 or not leaf.layout.modes:
        return None
    *outer, last = leaf.layout.modes
    sizes = x.shape[-1], last.size, leaf.layout.offset, *(mode.stride for mode in outer)
    if last.stride != 1 or any(exact_div(size, WORD) is None for size in sizes):
        return None
    modes = [*(Mode(mode.size, mode.stride // WORD) for mode in outer), Mode(last.size // WORD, 1)]
    layout = Layout.of([modes], leaf.layout.offset // WORD)
    words = Formula.of(leaf.source, word_type(x.dtype), (*x.shape[:-1], x.shape[-1] // WORD), layout)
    return None if layout.is_row_major(words.shape) else words.with_origin(x.origin)


def constant_value(x: Formula) -> np.ndarray | None:
    """The elements of a formula that is only a view of a constant, without a copy where NumPy can avoid one."""
    leaf = x.view
    if leaf is None or not isinstance(leaf.source, Storage) or leaf.source.kind != "constant" or x.size == 0:
        return None
    modes = leaf.layout.modes or (Mode(x.size, 0),)
    sizes, strides = [mode.size for mode in modes], [mode.stride * leaf.dtype.itemsize for mode in modes]
    offset = leaf.layout.offset * leaf.dtype.itemsize
    if not all(isinstance(size, int) for size in (*sizes, *strides, *x.shape, offset)):
        return None
    data = np.ascontiguousarray(leaf.source.data)
    return np.ndarray(sizes, leaf.dtype, data, offset, strides).reshape(x.shape)  # type: ignore[arg-type]


def stored_weights(x: Formula) -> np.ndarray | None:
    """`constant_value`, but for 16-bit weights that `x` widens to float32, the elements as they are stored."""
    match x.leaves:
        case [leaf] if x.dtype == dtypes.float32 and leaf.dtype.itemsize == 2 and x.operations in _WIDENINGS:
            return constant_value(Formula(x.shape, (leaf,)))
    return constant_value(x)


def widened_like(x: Formula, stored: Formula) -> Formula:
    """The `stored_weights` of `x` in another arrangement, which are widened as they are loaded, if those were."""
    return replace(x.with_leaves(lambda _: stored.leaves[0]), shape=stored.shape)


def weight_values(x: Formula) -> np.ndarray | None:
    """The numbers that `stored_weights` stand for."""
    stored = stored_weights(x)
    if stored is None or stored.dtype == x.dtype:
        return stored
    return (stored.astype(np.uint32) << 16).view(x.dtype) if "bitcast" in x.operations else stored.astype(x.dtype)


def laid_out(steps: Steps, x: Formula) -> Formula:
    """`x` in row-major order. A constant is put that way now."""
    value = stored_weights(x)
    return steps.row_major(x) if value is None else widened_like(x, steps.constant(np.ascontiguousarray(value)))
