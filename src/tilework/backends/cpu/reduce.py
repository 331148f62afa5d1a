"""Reductions: whole chunks are combined first, and lanes only at the end."""

import math
from collections.abc import Callable

from tilework.backends.cpu.arithmetic import elementwise
from tilework.backends.cpu.chunks import Chunk, Index, Position, Register, constant
from tilework.backends.cpu.emitter import as_chunk
from tilework.backends.cpu.tiles import Held, Tiles
from tilework.core import scalar
from tilework.tile import ir

_CHAINS = 4  # of partial results in a loop, so that each step need not wait for the one before


def lower_reduce(tiles: Tiles, reduce: ir.Reduce) -> Held:
    emit, x, axis, length = tiles.emit, reduce.x, reduce.axis, reduce.x.shape[reduce.axis]
    unrolled = tiles.is_small(x.shape)
    if not unrolled:
        tiles.spill([x])

    def nothing(lanes: int) -> Register:
        return constant(scalar.identity(reduce.op, x.dtype), x.dtype, lanes)

    def combine(a: Register, b: Register) -> Register:
        return emit.register(elementwise(emit, reduce.op, [a, b], a.lanes), a.lanes)

    def fold(stop: int, step: int, lanes: int, part: Callable[[Index], Register]) -> Register:
        if unrolled:
            parts = [part(Index(start)) for start in range(0, stop, step)]
        else:

            def turn(at: Index, totals: list[Register]) -> list[Register]:
                return [combine(total, part(at.plus(way * step))) for way, total in enumerate(totals)]

            ways = math.gcd(stop // step, _CHAINS)
            parts = emit.loop(Index(), Index(stop), ways * step, [nothing(lanes)] * ways, turn)
        while len(parts) > 1:
            parts = [*parts[2:], combine(*parts[:2])]
        return parts[0]

    def across_lanes(vector: Register) -> Register:
        width = 1 << (vector.lanes - 1).bit_length()
        if width != vector.lanes:
            vector = emit.shuffle(vector, nothing(vector.lanes), [min(lane, vector.lanes) for lane in range(width)])
        while vector.lanes > 2:
            half = vector.lanes // 2
            vector = combine(*(emit.shuffle(vector, vector, range(start, start + half)) for start in (0, half)))
        return combine(*(emit.register(emit.lane(vector, lane)) for lane in (0, 1))) if width > 1 else vector

    def produce(position: Position) -> Chunk:
        if axis != len(x.shape) - 1:
            return as_chunk(fold(length, 1, position.lanes, lambda at: tiles.register(x, position.moved(axis, at))))

        def run(start: Index, lanes: int) -> Register:
            return tiles.register(x, Position.run([*position.at[:-1], start], lanes))

        whole = length - length % tiles.lanes
        parts = [fold(whole, tiles.lanes, tiles.lanes, lambda start: run(start, tiles.lanes))] if whole else []
        parts += [run(Index(whole), length - whole)] if whole < length else []
        first, *rest = map(across_lanes, parts)
        return as_chunk(combine(first, *rest) if rest else first)

    return tiles.hold(reduce.type, produce, [x])
