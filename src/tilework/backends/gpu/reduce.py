"""Lowers reductions for a GPU: within each thread, then across a warp by shuffles, then through shared memory."""

import math

from tilework.backends.gpu import scalars
from tilework.backends.gpu.shared import EXCHANGE, SharedTile
from tilework.backends.gpu.tiles import Tiles, is_uniform
from tilework.core import scalar
from tilework.tile import ir


def lower_reduce(tiles: Tiles, reduce: ir.Reduce) -> str:
    result = tiles.declare(reduce)
    tiles.prepare([reduce.x], reduce.x.shape)
    if is_uniform(reduce.x.shape):
        tiles.assign(result, reduce.x)
    elif is_uniform(reduce.shape):
        _reduce_to_scalar(tiles, reduce, result)
    else:
        _reduce_along_axis(tiles, reduce, result)
    return result


def _reduce_to_scalar(tiles: Tiles, reduce: ir.Reduce, result: str) -> None:
    """Reduce a tile to one element, of which every thread gets a copy."""
    writer, warp, warps = tiles.writer, tiles.target.warp, tiles.layouts.threads // tiles.target.warp
    writer.line(f"{result} = {_identity(reduce)};")
    with tiles.sweep(reduce.x.shape) as points:
        for element in tiles.group(reduce.x, points):
            _combine(tiles, reduce, result, element)
    _across_threads(tiles, reduce, result, warp, _mailbox(tiles, reduce))
    # Every thread takes the same partial results in the same order, so all agree to the last bit.
    partials = tiles.shared.borrow(reduce.dtype, warps)
    writer.line(f"if (thread % {warp} == 0) {partials}[thread / {warp}] = {result};")
    tiles.shared.order(reads=[EXCHANGE])
    writer.line(f"{result} = {partials}[0];")
    for other in range(1, warps):
        _combine(tiles, reduce, result, f"{partials}[{other}]")


def _reduce_along_axis(tiles: Tiles, reduce: ir.Reduce, result: str) -> None:
    """Reduce one axis through shared memory, with a team of adjacent threads for each element of the result."""
    writer, threads, shape = tiles.writer, tiles.layouts.threads, reduce.shape
    outputs, length = math.prod(shape), reduce.x.shape[reduce.axis]
    team = 1 << (min(max(1, threads // outputs), tiles.target.warp, length).bit_length() - 1)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    source = tiles.to_shared(reduce.x)
    totals, mailbox = SharedTile(tiles.shared.borrow(reduce.dtype, outputs), strides), _mailbox(tiles, reduce)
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
        writer.line(f"if ({output} < {outputs} && thread % {team} == 0) {totals.pointer}[{output}] = {total};")
    tiles.shared.barrier()
    with tiles.sweep(shape) as points:
        for point in points:
            writer.line(f"{result}[{point.slot}] = {totals.at(point.at)};")


def _identity(reduce: ir.Reduce) -> str:
    return scalars.literal(reduce.dtype.type(scalar.identity(reduce.op, reduce.dtype)))


def _combine(tiles: Tiles, reduce: ir.Reduce, total: str, element: str) -> None:
    tiles.writer.line(f"{total} = {scalars.operation(reduce.op, reduce.dtype, total, element)};")


def _mailbox(tiles: Tiles, reduce: ir.Reduce) -> str | None:
    """Borrow the shared memory through which threads swap values, or return None if the device has shuffles."""
    return None if tiles.target.shuffles else tiles.shared.borrow(reduce.dtype, tiles.layouts.threads)


def _across_threads(tiles: Tiles, reduce: ir.Reduce, total: str, count: int, mailbox: str | None) -> None:
    """Combine the totals of each `count` adjacent threads by a butterfly. The first of them gets the result."""
    writer, dtype = tiles.writer, reduce.dtype
    for distance in (1 << power for power in range(count.bit_length() - 1)):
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
