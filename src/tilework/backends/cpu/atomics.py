"""Lowers atomics for a CPU, one element at a time."""

import numpy as np

from tilework.backends.cpu import memory
from tilework.backends.cpu.arithmetic import require_half_support
from tilework.backends.cpu.chunks import Chunk, Position, Register, constant
from tilework.backends.cpu.emitter import Emitter, as_chunk
from tilework.backends.cpu.tiles import Held, Tiles
from tilework.tile import ir

_SPELLINGS = {
    "f": {"add": "fadd", "maximum": "fmaximum", "minimum": "fminimum"},
    "i": {"maximum": "max", "minimum": "min"},
    "u": {"maximum": "umax", "minimum": "umin"},
}


def lower_atomic(tiles: Tiles, atomic: ir.Atomic) -> Held:
    emit = tiles.emit
    require_half_support(emit, atomic.dtype)

    def produce(position: Position) -> Chunk:
        place = tiles.place(atomic.access, position)
        operands = [tiles.chunk(x, position) for x in (atomic.value, atomic.expected)]

        def one(lane: int) -> Chunk:
            inside, address = memory.element(emit, place, lane)
            value, expected = (emit.register(emit.lane(chunk, lane)) for chunk in operands)
            (old,) = emit.branch(
                inside, lambda: [_update(emit, atomic, address, value, expected)], lambda: [constant(0, atomic.dtype)]
            )
            return as_chunk(old)

        return emit.from_lanes(list(map(one, range(position.lanes))))

    if not atomic.shape:
        return tiles.hold(atomic.type, produce, ())
    # Even a small tile is walked by loops, since each lane may become a loop of its own.
    result = tiles.allocate(atomic.type)
    tiles.spill(atomic.operands)
    tiles.roll(atomic.shape, lambda position: tiles.write(result, position, produce(position)))
    return result


def _update(emit: Emitter, atomic: ir.Atomic, address: str, value: Register, expected: Register) -> Register:
    """Emit the atomic instruction for one element, and return the old value."""
    dtype, order = atomic.dtype, "seq_cst" if atomic.ordered else "monotonic"
    if atomic.op != "cas":
        name = "xchg" if atomic.op == "exchange" else _SPELLINGS[dtype.kind].get(atomic.op, atomic.op)
        return Register(emit.value(f"atomicrmw {name} ptr {address}, {value} {order}"), dtype)
    value, expected = (emit.bitcast(x, np.dtype(f"u{dtype.itemsize}")) for x in (value, expected))
    pair = emit.value(f"cmpxchg ptr {address}, {expected}, {value} {order} {order}")
    return emit.bitcast(Register(emit.value(f"extractvalue {{ {value.type}, i1 }} {pair}, 0"), value.dtype), dtype)
