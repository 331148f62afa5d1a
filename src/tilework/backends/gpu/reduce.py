"""Lowers reductions for a GPU: within each thread, then across a warp by shuffles, then through shared memory."""

import itertools
import math

from tilework.backends.gpu import scalars
from tilework.backends.gpu.layouts import Line, ThreadLayout, projected
from tilework.backends.gpu.shared import EXCHANGE, SharedTile
from tilework.backends.gpu.tiles import Held, Tiles, within
from tilework.core import dtypes, scalar
from tilework.tile import ir


def lower_reduce(tiles: Tiles, reduce: ir.Reduce) -> Held:
    result, layout = tiles.declare(reduce), tiles.layouts.of(reduce.x)
    if reduce.shape == reduce.x.shape:
        return tiles.materialize(result, reduce.x)
    tiles.prepare([reduce.x], reduce.x.shape, layout)
    if result.layout is None:
        _reduce_to_scalar(tiles, reduce, layout, result.name)
    elif _stays_in_warps(tiles, reduce, layout, result.layout):
        _reduce_in_registers(tiles, reduce, layout, result)
    else:
        _reduce_along_axis(tiles, reduce, layout, result)
    return result


def _stays_in_warps(tiles: Tiles, reduce: ir.Reduce, source: ThreadLayout | None, result: ThreadLayout) -> bool:
    """Whether each element of the result is held by the very lanes of one warp that hold what is reduced to it."""
    in_one_warp = isinstance(result, Line) and result.lies_in_warps(tiles.target.warp)
    return tiles.target.shuffles and in_one_warp and result == projected(source, reduce.shape, reduce.x.shape)


def _reduce_in_registers(tiles: Tiles, reduce: ir.Reduce, layout: ThreadLayout | None, result: Held) -> None:
    """Reduce the rows or columns of a dot's layout with no shared memory."""
    assert isinstance(result.layout, Line)
    with tiles.sweep(reduce.shape, result.layout) as points:
        for point in points:
            tiles.writer.line(f"{point.of(result.name)} = {_identity(reduce)};")
    with tiles.sweep(reduce.x.shape, layout) as points:
        for point, element in zip(points, tiles.group(reduce.x, points), strict=True):
            _combine(tiles, reduce, within(point, reduce.shape, reduce.x.shape).of(result.name), element)
    with tiles.sweep(reduce.shape, result.layout) as points:
        for point, (step, size) in itertools.product(points, result.layout.copies):
            _across_threads(tiles, reduce, point.of(result.name), size, None, step)


def _reduce_to_scalar(tiles: Tiles, reduce: ir.Reduce, layout: ThreadLayout | None, result: str) -> None:
    """Reduce a tile to one element, of which every thread gets a copy."""
    writer, warp, warps = tiles.writer, tiles.target.warp, tiles.layouts.threads // tiles.target.warp
    writer.line(f"{result} = {_identity(reduce)};")
    with tiles.sweep(reduce.x.shape, layout, once=True) as points:
        for element in tiles.group(reduce.x, points):
            _combine(tiles, reduce, result, element)
    _across_threads(tiles, reduce, result, warp, _mailbox(tiles, reduce))
    # Every thread takes the same partial results in the same order, so all agree to the last bit.
    partials = tiles.shared.borrow_array(reduce.dtype, warps)
    writer.line(f"if (thread % {warp} == 0) {partials}[thread / {warp}] = {result};")
    tiles.shared.order(reads=[EXCHANGE])
    writer.line(f"{result} = {partials}[0];")
    for other in range(1, warps):
        _combine(tiles, reduce, result, f"{partials}[{other}]")


def _reduce_along_axis(tiles: Tiles, reduce: ir.Reduce, layout: ThreadLayout | None, result: Held) -> None:
    """Reduce one axis through shared memory, with a team of adjacent threads for each element of the result."""
    writer, threads, shape = tiles.writer, tiles.layouts.threads, reduce.shape
    outputs, length = math.prod(shape), reduce.x.shape[reduce.axis]
    team = 1 << (min(max(1, threads // outputs), tiles.target.warp, length).bit_length() - 1)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    source = tiles.to_shared(reduce.x, layout)
    totals, mailbox = tiles.shared.borrow(SharedTile.plain(reduce.dtype, shape, shape[-1])), _mailbox(tiles, reduce)
    tiles.shared.barrier()
    with writer.repeat(-(-outputs * team // threads), 1) as iteration:
        output = writer.value("i32", f"thread / {team} + {iteration} * {threads // team}")
        total, step = writer.variable(scalars.ctype(reduce.dtype), _identity(reduce)), writer.fresh("i")
        at = [f"{output} / {stride} % {size}" for stride, size in zip(strides, shape, strict=True)]
        at[reduce.axis] = step
        with writer.block(
            f"if ({output} < {outputs}) for (i32 {step} = thread % {team}; {step} < {length}; {step} += {team})"
        ):
            _combine(tiles, reduce, total, source.at(at))
        _across_threads(tiles, reduce, total, team, mailbox)
        at[reduce.axis] = "0"
        writer.line(f"if ({output} < {outputs} && thread % {team} == 0) {totals.at(at)} = {total};")
    tiles.shared.barrier()
    with tiles.sweep(shape, result.layout) as points:
        for point in points:
            writer.line(f"{point.of(result.name)} = {totals.at(point.at)};")


def _identity(reduce: ir.Reduce) -> str:
    return scalars.literal(reduce.dtype.type(scalar.identity(reduce.op, reduce.dtype)))


def _combine(tiles: Tiles, reduce: ir.Reduce, total: str, element: str) -> None:
    if reduce.op == "maximum" and reduce.dtype == dtypes.float32:  # in any order, so either zero may win
        tiles.writer.line(f"{total} = tw_float_maximum({total}, {element});")
    else:
        tiles.writer.line(f"{total} = {scalars.operation(reduce.op, reduce.dtype, total, element)};")


def _mailbox(tiles: Tiles, reduce: ir.Reduce) -> str | None:
    """Borrow the shared memory through which threads swap values, or return None if the device has shuffles."""
    return None if tiles.target.shuffles else tiles.shared.borrow_array(reduce.dtype, tiles.layouts.threads)


def _across_threads(
    tiles: Tiles, reduce: ir.Reduce, total: str, count: int, mailbox: str | None, step: int = 1
) -> None:
    """Combine the totals of each `count` threads that are `step` apart, by a butterfly. Each gets the result."""
    writer, dtype = tiles.writer, reduce.dtype
    for distance in (step << power for power in range(count.bit_length() - 1)):
        if mailbox:
            writer.line(f"{mailbox}[thread] = {total}; tw_barrier();")
            other = writer.variable(f"const {scalars.ctype(dtype)}", f"{mailbox}[thread ^ {distance}]")
            writer.line("tw_barrier();")
        else:
            bits, shifts = scalars.to_bits(total, dtype), range(0, max(32, 8 * dtype.itemsize), 32)
            words = [writer.variable("const u64", f"tw_shuffle_xor((u32)({bits} >> {n}), {distance})") for n in shifts]
            joined = " | ".join(f"{word} << {shift}" for word, shift in zip(words, shifts, strict=True))
            other = writer.variable(f"const {scalars.ctype(dtype)}", scalars.from_bits(joined, dtype))
        _combine(tiles, reduce, total, other)
