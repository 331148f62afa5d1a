"""The functions that a kernel calls, apart from arrays and mathematics."""

import builtins
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.language.arrays import Index
from tilework.language.context import builder
from tilework.language.tiles import (
    Operand,
    Tile,
    apply,
    as_index,
    as_tile,
    broadcast_to,
    common_type,
    element_type,
    emit,
    rearrange,
    static_shape,
    value_of,
)
from tilework.tile import ir

constexpr: TypeAlias = Any  # the annotation of a parameter whose value is compiled in; it is recognised by name
_MAX_UNROLL = 1024


def _grid_axis(axis: int) -> int:
    if not isinstance(axis, int) or not 0 <= axis < ir.GRID_AXES:
        raise CompileError(f"a grid axis is 0, 1 or 2, not {axis!r}")
    return axis


def program_id(axis: int) -> Tile:
    """This program's place in the grid. On a CPU, programs that differ only along axis 0 run back to back."""
    return emit(builder().function.program_ids[_grid_axis(axis)])


def num_programs(axis: int) -> Tile:
    return emit(builder().function.grid[_grid_axis(axis)])


def cdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for positive integers. It works outside kernels too."""
    return (a + b - 1) // b


def arange(start: int, end: int) -> Tile:
    """The int64 tile `start, ..., end - 1`. Both are constants, any distance apart."""
    if isinstance(start, Tile) or isinstance(end, Tile):
        raise CompileError("the ends of arange must be constants; add a run-time start to tl.arange(0, length)")
    (length,) = static_shape([end - start])
    return emit(ir.Iota(length)) + start


def full(shape: Sequence[int], value: Operand, dtype: DType) -> Tile:
    return broadcast_to(as_tile(value, element_type(dtype)), shape)


def zeros(shape: Sequence[int], dtype: DType) -> Tile:
    return full(shape, 0, dtype)


def trans(x: Tile) -> Tile:
    """Swap the last two axes."""
    rank = len(as_tile(x).shape)
    if rank < 2:
        raise CompileError(f"trans takes a tile of two axes or more, not {x!r}")
    return rearrange(x, [*builtins.range(rank - 2), rank - 1, rank - 2])


def where(condition: Operand, a: Operand, b: Operand) -> Tile:
    return apply("where", condition, a, b)


def maximum(a: Operand, b: Operand) -> Tile:
    """The greater of each pair, or NaN if either is."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tile:
    """The lesser of each pair, or NaN if either is."""
    return apply("minimum", a, b)


def reduce_with(op: str, x: Tile, axis: int | None, keep_dims: bool) -> Tile:
    x = as_tile(x)
    rank = len(x.shape)
    if axis is not None and (not isinstance(axis, int) or not -rank <= axis < rank):
        raise CompileError(f"a tile of shape {x.shape} has no axis {axis!r}")
    axes = builtins.range(rank) if axis is None else [axis % rank]
    for each in axes:
        x = emit(ir.Reduce(value_of(x), op, each)) if x.shape[each] > 1 else x
    return x if keep_dims else rearrange(x, [each for each in builtins.range(rank) if each not in axes])


def _summed_type(dtype: DType) -> DType:
    """Narrow types are summed in 32 bits."""
    return dtype if dtype.itemsize >= 4 else dtypes.float32 if dtypes.is_float(dtype) else dtypes.int32


def sum(x: Tile, axis: int | None = None, keep_dims: bool = False) -> Tile:
    """Add along one axis, or all. Types of under 32 bits are widened first."""
    return reduce_with("add", as_tile(x, _summed_type(as_tile(x).dtype)), axis, keep_dims)


def max(x: Tile, axis: int | None = None, keep_dims: bool = False) -> Tile:
    return reduce_with("maximum", x, axis, keep_dims)


def min(x: Tile, axis: int | None = None, keep_dims: bool = False) -> Tile:
    return reduce_with("minimum", x, axis, keep_dims)


def dot(a: Tile, b: Tile, acc: Tile | None = None, *, packed: int = 0, pairs_fit: int = 0) -> Tile:
    """`acc + a @ b` for tiles of two axes. Types of under 32 bits are widened first, so integer sums are exact.

    With `packed`, each element holds four bytes of the summed axis: uint8 in a uint32, or int8 in an int32. That is
    the form that the processor's int8 instructions take. `pairs_fit` promises that the products of bytes 0 and 1,
    and of bytes 2 and 3, always add up within int16, which allows a faster instruction on AVX2. With
    `pairs_fit=2` they also do across two words. With `packed=2`, each element is two int16 in an int32.
    """
    a, b = as_tile(a), as_tile(b)
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise CompileError(f"dot takes tiles of two axes, not {a.shape} and {b.shape}")
    dtype = dtypes.int32 if packed else _summed_type(common_type([a, b, *([] if acc is None else [acc])]))
    if not packed:
        a, b = as_tile(a, dtype), as_tile(b, dtype)
    start = zeros((a.shape[0], b.shape[1]), dtype) if acc is None else acc
    return emit(ir.Dot(value_of(a), value_of(b), value_of(start), 4 if packed is True else int(packed), int(pairs_fit)))


def check(condition: Operand, detail: Index = 0) -> None:
    """Fail the launch if the scalar `condition` is false, reporting the integer `detail`. The program goes on."""
    if as_tile(condition).shape or as_index(detail).shape:
        raise CompileError("check takes scalars; reduce a tile of conditions with tl.min")
    builder().append(ir.Check(value_of(condition, dtypes.bool_), value_of(as_index(detail))))


@dataclass(frozen=True)
class Range:
    start: Index
    stop: Index
    step: Index
    unroll: int

    def __iter__(self) -> Iterator[Any]:
        raise CompileError("range makes a run-time loop, so it works only in a for statement; try tl.static_range")


def range(start: Index, stop: Index | None = None, step: Index = 1, *, loop_unroll_factor: int = 1) -> Range:
    """A loop that runs in the kernel. Python's `range` means the same there."""
    if type(loop_unroll_factor) is not int or not 1 <= loop_unroll_factor <= _MAX_UNROLL:
        raise CompileError(f"loop_unroll_factor is a constant from 1 to {_MAX_UNROLL}, not {loop_unroll_factor!r}")
    return Range(*((0, start) if stop is None else (start, stop)), step, loop_unroll_factor)


def static_range(*bounds: int) -> builtins.range:
    """A loop that is unrolled at compile time, so that its variable is a constant."""
    return builtins.range(*bounds)
