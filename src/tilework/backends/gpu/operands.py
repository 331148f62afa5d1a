"""The operands of a dot: the form in which each lies in shared memory, and the code that copies it there."""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np

from tilework.backends.gpu.assignment import Layouts
from tilework.backends.gpu.fragments import multiplies_bytes
from tilework.backends.gpu.layouts import ThreadLayout, is_uniform
from tilework.backends.gpu.shared import SharedTile
from tilework.backends.gpu.tiles import Tiles
from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.tile import ir


@dataclass(frozen=True)
class Operand:
    """One operand of a dot, in the orientation in which it is loaded or computed."""

    dot: ir.Dot
    side: int  # 0 for the left, and 1 for the right
    value: ir.Value
    summed: int  # the axis of `value` that the dot sums
    dtype: DType  # in shared memory, which is narrower than the value's for bfloat16 and for widened bytes

    @staticmethod
    def of(dot: ir.Dot, side: int, layouts: Layouts, deferred: Set[ir.Value]) -> "Operand":
        """Look through a deferred widening of bytes, and through deferred transposes."""
        value, summed = dot.operands[side], 1 - side
        dtype = value.dtype
        if layouts.fragments(dot) and dot.a_type == "bfloat16":
            dtype = dtypes.uint16
        elif layouts.fragments(dot) and multiplies_bytes(dot):
            dtype, value = dtypes.int8, value.operands[0] if value in deferred else value
        while isinstance(value, ir.Rearrange) and value.axes == (1, 0) and value in deferred:
            value, summed = value.x, 1 - summed
        return Operand(dot, side, value, summed, dtype)

    def coordinates(self, line: str, k: str) -> tuple[str, str]:
        """The coordinates in `value` of place `k` in a row of the left operand, or in a column of the right."""
        return (line, k) if self.summed else (k, line)

    def stored(self, tiles: Tiles, value: ir.Value) -> ir.Value:
        """Convert `self.value`, or a branch's value for it, to the type that it has in shared memory."""
        if value.dtype == self.dtype:
            return value
        if self.dtype != dtypes.uint16:
            return ir.Cast(value, self.dtype)
        match value:  # a bfloat16 is the upper half of a float32
            case ir.Cast(ir.Elementwise("shl", (ir.Cast(bits) as wide, ir.Constant(16))) as shifted, _, True):
                if bits.dtype == self.dtype and not tiles.held.keys() & {value, shifted, wide}:
                    return bits
        upper = ir.Elementwise("shr", (ir.Cast(value, dtypes.uint32, True), ir.Constant(np.uint32(16))))
        return ir.Cast(upper, self.dtype)

    def layout(self, tiles: Tiles, stored: ir.Value) -> ThreadLayout | None:
        """The layout in which to copy it: the one that it is held in, or else the best for its loads."""
        sources = [value for value, _ in tiles.sources([stored], stored.shape, None) if value.shape == stored.shape]
        if is_uniform(stored.shape) or any(value in tiles.held for value in sources):
            return tiles.layouts.of(self.value)
        accesses = [value.access for value in sources if isinstance(value, ir.Load)]
        return tiles.layouts.suiting(stored.shape, accesses, may_idle=True)

    def tile(self, tiles: Tiles, layout: ThreadLayout | None) -> SharedTile:
        """The form in shared memory that the dot reads best, for a copy in this layout."""
        fragments = tiles.layouts.fragments(self.dot)
        if fragments is None:  # a thread reads several rows or columns for each place along the summed axis
            inner = 1 - self.summed
        elif layout and fragments.unit.is_nvidia and self.dtype.itemsize == 2:  # `ldmatrix` takes either
            inner = layout.axis % 2
        else:
            inner = self.summed
        # A swizzle costs registers for addresses, which pays only where whole chunks are both written and read.
        return SharedTile.in_lines(self.dtype, self.value.shape, inner, bool(fragments and fragments.unit.is_nvidia))
