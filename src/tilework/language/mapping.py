"""`map_elementwise`: a function of scalars, applied to each element of some tiles."""

from collections.abc import Callable, Sequence
from typing import Any

from tilework.core.dtypes import DType
from tilework.core.errors import CompileError
from tilework.language.arrays import Array, is_pointer
from tilework.language.context import builder, elementwise, setting
from tilework.language.jit import jit
from tilework.language.shapes import concatenate, reshape, unbind
from tilework.language.strided import scratch
from tilework.language.tiles import Tile, as_tile, expand, with_rank
from tilework.tile import ir

_Mapped = Callable[[Sequence[Tile]], list[Tile]]


def map_elementwise(scalar_fn: Callable[..., Any], *args: Any, pack: int = 1) -> Any:
    """Apply a function of scalars to each element of the arguments, which broadcast. It may branch and loop.

    With `pack`, a call gets that many neighbours from each argument in turn, and returns as many for each result.
    """
    if any(is_pointer(x) for x in args):
        raise CompileError("map_elementwise takes tiles and numbers, not pointers")
    tiles = list(map(as_tile, args))
    shape = ir.broadcast(*(with_rank(x, max(len(each.shape) for each in tiles)).shape for x in tiles))
    tiles = [expand(x, shape) for x in tiles]
    if not tiles or not isinstance(pack, int) or pack < 1 or tiles[0].numel % pack:
        raise CompileError(f"map_elementwise takes tiles whose elements divide into packs, not {args} and {pack!r}")
    if pack > 1:
        tiles = [column for x in tiles for column in unbind(reshape(x, x.numel // pack, pack), 1)]

    def mapped(values: Sequence[Tile]) -> list[Tile]:
        result = scalar_fn(*values)
        return list(map(as_tile, result if isinstance(result, tuple | list) else [result]))

    # A trial on scalars, which is thrown away, shows the results' types and what the function does.
    with builder().inside(ir.Block()) as trial:
        samples = scalar_fn(*(Tile(ir.Variable(ir.TileType(x._value.dtype)), x.dtype) for x in tiles))
        is_single = not isinstance(samples, tuple | list)
        samples = list(map(as_tile, [samples] if is_single else samples))
    if len(samples) % pack or any(x.shape for x in samples):
        raise CompileError(f"the function must return {pack} scalars for each result, not {samples}")
    if all(isinstance(op, ir.Elementwise | ir.Cast | ir.If) for op in trial.walk()) and _is_elementwise(mapped, tiles):
        with setting(elementwise, True):  # it only computes, so taking both sides of a branch does no harm
            results = [expand(x, tiles[0].shape) for x in mapped(tiles)]
    else:
        results = _one_by_one(mapped, tiles, [x.dtype for x in samples])
    if pack > 1:
        results = [concatenate([x[:, None] for x in results[at : at + pack]], 1) for at in range(0, len(results), pack)]
    results = [reshape(x, shape) for x in results]
    return results[0] if is_single else tuple(results)


def _is_elementwise(mapped: _Mapped, tiles: Sequence[Tile]) -> bool:
    """Whether a function, given whole tiles, still mixes no elements. A scalar's `sum` leaves no trace in a trial."""
    with builder().inside(ir.Block()) as trial, setting(elementwise, True):
        mapped(tiles)
    return all(isinstance(op, ir.Elementwise | ir.Cast | ir.Broadcast | ir.If) for op in trial.walk())


def _one_by_one(mapped: _Mapped, tiles: Sequence[Tile], types: Sequence[DType]) -> list[Tile]:
    """Call a function on each element in a run-time loop, for one that loops or touches memory."""
    count = tiles[0].numel
    inputs, outputs = [scratch([count], x.dtype) for x in tiles], [scratch([count], dtype) for dtype in types]
    for array, x in zip(inputs, tiles, strict=True):
        array.store([0], reshape(x, count))
    _loop(mapped, inputs, outputs, count)
    return [array.load([0], [count]) for array in outputs]


@jit
def _loop(mapped: _Mapped, inputs: Sequence[Array], outputs: Sequence[Array], count: int) -> None:
    for at in range(count):
        for array, result in zip(outputs, mapped([each.load([at]) for each in inputs]), strict=True):
            array.store([at], result)
