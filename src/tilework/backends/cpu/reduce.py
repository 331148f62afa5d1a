"""Lowers reductions for a CPU. Whole chunks are combined first, and the lanes of a vector only at the end."""

import math
from collections.abc import Callable

from tilework.backends.cpu.arithmetic import elementwise
from tilework.backends.cpu.chunks import Chunk, Index, Position, Register, constant
from tilework.backends.cpu.emitter import as_chunk
from tilework.backends.cpu.long_rows import LongRows
from tilework.backends.cpu.tiles import Held, Tiles
from tilework.core import scalar
from tilework.tile import ir

_CHAINS = 4  # of partial results in a loop, so that each step need not wait for the one before


def lower_reduce(tiles: Tiles, reduce: ir.Reduce) -> Held:
    emit, x, axis, length = tiles.emit, reduce.x, reduce.axis, reduce.x.shape[reduce.axis]
    unrolled = tiles.is_small(x.shape)
    if not unrolled:
        tiles.spill([x])

    def identity(lanes: int) -> Register:
        return constant(scalar.identity(reduce.op, x.dtype), x.dtype, lanes)

    def combine(a: Register, b: Register) -> Register:
        return emit.register(elementwise(emit, reduce.op, [a, b], a.lanes), a.lanes)

    def fold(stop: int, step: int, lanes: int, part: Callable[[Index], Register]) -> Register:
        """Combine `part(start)` for each start in `range(0, stop, step)`, in several independent chains."""
        if unrolled:
            parts = [part(Index(start)) for start in range(0, stop, step)]
        else:

            def iteration(at: Index, totals: list[Register]) -> list[Register]:
                return [combine(total, part(at.plus(chain * step))) for chain, total in enumerate(totals)]

            chains = math.gcd(stop // step, _CHAINS)
            parts = emit.loop(Index(), Index(stop), chains * step, [identity(lanes)] * chains, iteration)
        while len(parts) > 1:
            parts = [*parts[2:], combine(*parts[:2])]
        return parts[0]

    def across_lanes(vector: Register) -> Register:
        """Reduce a vector to a scalar, by halving it repeatedly."""
        width = 1 << (vector.lanes - 1).bit_length()
        if width != vector.lanes:
            vector = emit.shuffle(vector, identity(vector.lanes), [min(lane, vector.lanes) for lane in range(width)])
        while vector.lanes > 2:
            half = vector.lanes // 2
            vector = combine(*(emit.shuffle(vector, vector, range(start, start + half)) for start in (0, half)))
        return combine(*(emit.register(emit.lane(vector, lane)) for lane in (0, 1))) if width > 1 else vector

    def produce(position: Position) -> Chunk:
        if axis != len(x.shape) - 1:
            return as_chunk(fold(length, 1, position.lanes, lambda at: tiles.register(x, position.moved(axis, at))))

        row, whole = position.at[:-1], length - length % tiles.lanes

        def total(inside: bool) -> list[Register]:
            def run(start: Index, lanes: int) -> Register:
                if inside and start.offset * x.dtype.itemsize % emit.target.cache_line_bytes == 0:
                    long_rows.prefetch(row, start, lanes)
                return tiles.register(x, Position.run([*row, start], lanes))

            if inside:
                long_rows.enter()
            parts = [fold(whole, tiles.lanes, tiles.lanes, lambda start: run(start, tiles.lanes))] if whole else []
            parts += [run(Index(whole), length - whole)] if whole < length else []
            first, *rest = map(across_lanes, parts)
            return [combine(first, *rest) if rest else first]

        if not long_rows.is_worthwhile:
            return as_chunk(total(False)[0])
        return as_chunk(
            emit.branch(long_rows.is_inside(row), lambda: total(True), lambda: total(False), likely=True)[0]
        )

    long_rows = LongRows(tiles, x.shape, [] if unrolled else tiles.work([x]))
    if unrolled or math.prod(reduce.shape) == 1:
        return tiles.hold(reduce.type, produce, [x])
    # Each chunk of the result takes a loop, so even a small result is not unrolled.
    result = tiles.allocate(reduce.type)
    tiles.roll(reduce.shape, lambda position: tiles.write(result, position, produce(position)))
    return result
