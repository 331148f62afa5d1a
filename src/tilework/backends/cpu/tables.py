"""Looks bytes up in a table of 256 bytes by x86's byte shuffles, in half the instructions of one load for each."""

from tilework.backends.cpu.arithmetic import binary, select
from tilework.backends.cpu.chunks import Register, constant
from tilework.backends.cpu.emitter import Emitter
from tilework.core import dtypes
from tilework.core.target import CpuTarget
from tilework.tile import ir

LOOKUP_LANES = 16  # the bytes that `look_up` takes at once


def as_lookup(value: ir.Value, target: CpuTarget) -> tuple[ir.Load, ir.Value] | None:
    """Match a load that `look_up` can emit on the target, and return it with the bytes that it looks up."""
    match value:
        case ir.Load(ir.Access(dtype=dtypes.uint8 | dtypes.int8, column=ir.Cast(index), reads_table=True)):
            return (value, index) if target.has("avx2") and index.dtype == dtypes.uint8 else None
    return None


def look_up(emit: Emitter, table: str, index: Register) -> Register:
    """Emit the entries at `LOOKUP_LANES` bytes of the table that a pointer points to, as uint8.

    Each half of a shuffle picks among 16 entries by an index's low four bits, and gives 0 if its top bit is set. So
    each index is tried in all 16 parts of the table, and its bits 4 to 6 then choose among the results.
    """
    lanes = 2 * LOOKUP_LANES
    twice = emit.shuffle(index, index, [*range(LOOKUP_LANES)] * 2)
    flipped = binary(emit, "xor", twice, constant(0x80, dtypes.uint8, lanes))

    def shuffled(start: int, picks: Register) -> Register:
        address = emit.pure(f"getelementptr i8, ptr {table}, i64 {start}")
        # Volatile, or LLVM would load each part once for all lookups, and spill it.
        entries = Register(emit.value(f"load volatile <{lanes} x i8>, ptr {address}, align 1"), dtypes.uint8, lanes)
        return emit.call("llvm.x86.avx2.pshuf.b", [entries, picks], dtypes.uint8, lanes)

    def by_bit(bit: int, clear: Register, set_: Register) -> Register:
        words = emit.bitcast(twice if clear.lanes == lanes else index, dtypes.uint16)
        at_top = emit.bitcast(binary(emit, "shl", words, constant(7 - bit, dtypes.uint16, words.lanes)), dtypes.uint8)
        return select(emit, binary(emit, "icmp slt", at_top, constant(0, dtypes.uint8, clear.lanes)), set_, clear)

    parts = [binary(emit, "or", shuffled(at, twice), shuffled(at + 128, flipped)) for at in range(0, 128, lanes)]
    found = by_bit(6, by_bit(5, *parts[:2]), by_bit(5, *parts[2:]))
    return by_bit(4, *(emit.shuffle(found, found, range(start, start + LOOKUP_LANES)) for start in (0, LOOKUP_LANES)))
