"""Layouts: where a tensor's elements lie in memory. This is a flat form of CuTe's layout algebra.

A layout maps an element's number, counted in row-major order, to an address: the number is split into digits by the
sizes of the modes, and each digit is multiplied by its mode's stride. It says nothing of the tensor's shape, so a
reshape never changes it, and an axis may span several modes, as the columns of a matmul do when they become heads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework.core import symbolic
from tilework.core.symbolic import Shape, Size, exact_div, typical


class Mode(NamedTuple):
    """One digit of an element's number: how many values it takes, and how far apart they lie, in elements."""

    size: Size
    stride: Size


Axis = tuple[Mode, ...]


def _compare_strides(a: Size, b: Size) -> int:
    """Order two strides by magnitude. A multiple of the other is the larger, whatever the sizes turn out to be."""
    a, b = (-size if symbolic.bounds(size)[1] <= 0 else size for size in (a, b))
    return (exact_div(a, b) is not None) - (exact_div(b, a) is not None) or typical(a) - typical(b)


@dataclass(frozen=True)
class Layout:
    """A map from an element's row-major number to its address. A view that it cannot express gives None."""

    # Outermost first, and coalesced: no mode has size 1, and no two neighbours could be one. With no modes, a layout
    # repeats one element over any shape, so only the shape tells a single element from a broadcast.
    modes: tuple[Mode, ...]
    offset: Size = 0

    def __str__(self) -> str:
        modes = ", ".join(f"{size}:{stride}" for size, stride in self.modes)
        return f"{{{modes}{f' +{self.offset}' if self.offset != 0 else ''}}}"

    @staticmethod
    def of(axes: Iterable[Iterable[Mode]], offset: Size = 0) -> Layout:
        """The layout with these modes for each axis, coalesced: neighbours that could be one mode become one."""
        modes: list[Mode] = []
        for mode in (mode for axis in axes for mode in axis if mode.size != 1):
            if modes and modes[-1].stride == mode.size * mode.stride:
                mode = Mode(modes.pop().size * mode.size, mode.stride)
            modes.append(mode)
        return Layout(tuple(modes), offset)

    @staticmethod
    def dense(shape: Shape, order: Sequence[int] | None = None) -> Layout:
        """The layout of a contiguous tensor with its axes in `order`, outermost first; by default row-major."""
        strides: dict[int, Size] = {}
        stride: Size = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], stride = stride, stride * shape[axis]
        return Layout.of([Mode(size, strides[axis])] for axis, size in enumerate(shape))

    def is_row_major(self, shape: Shape) -> bool:
        """Whether a tensor of this shape has its elements side by side, in order, from the offset on."""
        return self.modes == Layout.dense(shape).modes

    def split(self, shape: Shape) -> list[Axis] | None:
        """The modes of each axis, or None if a boundary between axes cuts a mode unevenly."""
        if not self.modes or 0 in shape:
            return [() for _ in shape]
        pending, axes = list(self.modes), []
        for size in reversed(shape):
            axis: Axis = ()
            while size != 1:
                if not pending:
                    return None
                mode = pending.pop()
                if (rest := exact_div(size, mode.size)) is not None:
                    axis, size = (mode, *axis), rest
                elif (rest := exact_div(mode.size, size)) is not None:
                    pending.append(Mode(rest, mode.stride * size))
                    axis, size = (Mode(size, mode.stride), *axis), 1
                else:
                    return None
            axes.append(axis)
        return None if pending else axes[::-1]

    def transpose(self, shape: Shape, order: Sequence[int]) -> Layout | None:
        axes = self.split(shape)
        return None if axes is None else Layout.of([axes[axis] for axis in order], self.offset)

    def broadcast(self, shape: Shape, sizes: Shape) -> Layout | None:
        axes = self.split(shape)
        if axes is None or not self.modes:
            return None if axes is None else self
        parts = zip(axes, shape, sizes, strict=True)
        return Layout.of([axis if old == new else [Mode(new, 0)] for axis, old, new in parts], self.offset)

    def slice(self, shape: Shape, starts: Shape, steps: Sequence[int], sizes: Shape) -> Layout | None:
        axes, offset = self.split(shape), self.offset
        if axes is None or not self.modes:
            return None if axes is None else self
        for at, (axis, start, step, size) in enumerate(zip(axes, starts, steps, sizes, strict=True)):
            if (start, step, size) != (0, 1, shape[at]):
                if len(axis) > 1:
                    return None
                stride = axis[0].stride if axis else 0
                axes[at], offset = (Mode(size, stride * step),), offset + start * stride
        return Layout.of(axes, offset)

    def memory_order(self, shape: Shape) -> list[int] | None:
        """The axes from the largest stride to the smallest, or None if an axis has no one stride."""
        axes = self.split(shape)
        if axes is None or any(len(axis) > 1 for axis in axes):
            return None
        strides = {at: axis[0].stride for at, axis in enumerate(axes) if axis and axis[0].stride != 0}
        rank = functools.cmp_to_key(_compare_strides)
        by_stride = sorted(strides, key=lambda at: rank(strides[at]), reverse=True)
        return [at for at in range(len(shape)) if at not in strides] + by_stride

    def natural_order(self, shape: Shape) -> list[int] | None:
        """The order of axes in which a copy best reads this layout, or None if it is broadcast along one."""
        if (axes := self.split(shape)) is None:
            return None
        strides = [{mode.stride for mode in axis} for axis in axes]
        if any(size != 1 and own <= {0} for size, own in zip(shape, strides, strict=True)):
            return None
        # An enlarged image has two modes along each side, and only its channels lie together.
        return self.memory_order(shape) or sorted(range(len(shape)), key=lambda at: 1 in strides[at])

    def inverse_transpose(self) -> tuple[Shape, list[int]]:
        """The shape and axis order of the transpose that makes this layout row-major. It must permute a dense one."""
        remaining, order = dict(enumerate(self.modes)), []
        stride: Size = 1
        while remaining:
            order.append(next(at for at, mode in remaining.items() if mode.stride == stride))
            stride *= remaining.pop(order[-1]).size
        return tuple(mode.size for mode in self.modes), order[::-1]
