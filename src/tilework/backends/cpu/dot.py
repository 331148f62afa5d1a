"""Lowers `dot` for a CPU, as a matmul microkernel over register tiles.

The accumulators stay in registers while the operands are read in place. Packed integers are multiplied by the target's
instruction from the table in `core/instructions.py`, or else widened to int16 first.
"""

import functools
from collections.abc import Sequence

import numpy as np

from tilework.backends.cpu.arithmetic import binary, cast
from tilework.backends.cpu.chunks import Index, Position, Register, constant, mangled
from tilework.backends.cpu.emitter import Emitter, as_chunk
from tilework.backends.cpu.tiles import Held, InRegisters, Tiles
from tilework.core import dtypes
from tilework.core.instructions import Instruction
from tilework.tile import ir

_MAX_UNROLLED_PRODUCTS = 256


def lower_dot(tiles: Tiles, dot: ir.Dot) -> Held:
    """Emit a dot as one register tile if its result fits in registers, and otherwise as loops over such tiles."""
    (rows, columns), lanes, registers = dot.shape, tiles.lanes, tiles.emit.target.registers
    vectors_per_chunk = max(1, dot.dtype.itemsize // 4)
    if tiles.is_small(dot.shape) and rows * -(-columns // lanes) * vectors_per_chunk <= registers - 2:
        totals = _register_tile(tiles, dot, Index(), rows, Index(), columns, False)
        return InRegisters(dot.type, {position: as_chunk(total) for position, total in totals})
    # Each operand is about to be read many times, so one that needs any work is computed first.
    deferred = [x for x in dict.fromkeys((dot.a, dot.b)) if x not in tiles.held]
    copied = [x for x in deferred if not isinstance(x, ir.Load) or x.access.checks]
    for operand in copied:
        tiles.held[operand] = tiles.evaluated(operand)
    tiles.spill(dot.operands)
    result = tiles.room_for(dot)
    width = min(max(1, registers // 8 // vectors_per_chunk), -(-columns // lanes))
    height = min(8, (registers - 2) // (width * vectors_per_chunk) - 1)

    def panel(column: Index, column_count: int) -> None:
        def block(row: Index, row_count: int) -> None:
            for position, total in _register_tile(tiles, dot, row, row_count, column, column_count, True):
                tiles.write(result, position, total)

        tiles.pieces(rows, height, block)

    tiles.pieces(columns, width * lanes, panel)
    for operand in copied:
        del tiles.held[operand]  # a later use may be on a path that did not come through this dot
    return result


def _register_tile(
    tiles: Tiles, dot: ir.Dot, row: Index, rows: int, column: Index, columns: int, rolled: bool
) -> list[tuple[Position, Register]]:
    """Emit the microkernel for `rows` by `columns` of the result, and return the sums of each chunk.

    The loop over the summed axis is unrolled if it is short, unless `rolled`.
    """
    emit, depth = tiles.emit, dot.a.shape[1]
    positions = [
        Position.run([row.plus(each.at[0].offset), column.plus(each.at[1].offset)], each.lanes)
        for each in tiles.positions((rows, columns))
    ]

    instruction = _instruction(emit, dot)
    span = dot.pairs_fit if instruction and instruction.saturates else 1
    across = -(-columns // tiles.lanes)
    crowded = 0 <= emit.target.registers - (len(positions) + across + 1) <= 1  # one spare register at most

    def step(k: Index, totals: Sequence[Register]) -> list[Register]:
        # A row of b, then one element of a at a time: the order that needs the fewest registers.
        depths = [k.plus(each) for each in range(span)]
        b_chunks = {at.at[1]: [tiles.register(dot.b, at.moved(0, each)) for each in depths] for at in positions}
        following = []
        for at, total in zip(positions, totals, strict=True):
            a = [emit.register(tiles.chunk(dot.a, Position((at.at[0], each))), at.lanes) for each in depths]
            following.append(_multiply_add(emit, dot, a, b_chunks[at.at[1]], total))
            if crowded and len(following) % across == 0:
                # LLVM's scheduler would load the next operands while these are in use, and spill a sum for them.
                emit.scheduling_barrier(following[-across:])
        return following

    totals = [tiles.register(dot.acc, position) for position in positions]
    if depth == span or (not rolled and depth * len(positions) <= _MAX_UNROLLED_PRODUCTS):
        for k in range(0, depth, span):
            totals = step(Index(k), totals)
    else:
        tiles.spill([dot.a, dot.b])
        totals = emit.loop(Index(), Index(depth), span, totals, step)
    return list(zip(positions, totals, strict=True))


def _instruction(emit: Emitter, dot: ir.Dot) -> Instruction | None:
    """Return the target's vector instruction for a dot of packed integers, or None if it has no exact one."""
    if dot.packing == 1:
        return None
    a, b = sorted((dot.a_type, dot.b_type), reverse=True)  # unsigned first
    found = emit.target.dot_instruction(a, b, kind="vector")
    return None if found and found.saturates and not dot.pairs_fit else found


def _multiply_add(emit: Emitter, dot: ir.Dot, a: list[Register], b: list[Register], total: Register) -> Register:
    """Emit `total + a * b` for one chunk of the result.

    `a` and `b` each have one register, or for a saturating instruction as many as `pairs_fit` lets it add up in int16.
    """
    if dtypes.is_float(total.dtype):
        name = f"llvm.fmuladd.{mangled(total.dtype, total.lanes)}"
        return emit.call(name, [*a, *b, total], total.dtype, total.lanes)
    if dot.packing == 1:
        return binary(emit, "add", total, binary(emit, "mul", *a, *b))
    lanes = emit.target.lanes
    if total.lanes == lanes:
        return _packed(emit, dot, a, b, total)

    def whole(x: Register) -> Register:
        """Pad a register to a whole vector, which the instructions need."""
        picks = [lane if lane < total.lanes else 0 for lane in range(lanes)]
        return emit.shuffle(x, x, picks) if x.lanes > 1 else emit.register(x, lanes)

    wide = _packed(emit, dot, list(map(whole, a)), list(map(whole, b)), whole(total))
    return emit.shuffle(wide, wide, range(total.lanes)) if total.lanes > 1 else emit.register(emit.lane(wide, 0))


def _packed(emit: Emitter, dot: ir.Dot, a: list[Register], b: list[Register], total: Register) -> Register:
    """Add to each lane of `total` the products of the integers that are packed in that lane of `a` and `b`."""
    if (dot.a_type, dot.b_type) == ("int8", "uint8"):
        a, b = b, a
    if instruction := _instruction(emit, dot):
        element = dtypes.int16 if instruction.packing == 2 else dtypes.int8
        operands = [[emit.bitcast(x, element) for x in words] for words in zip(a, b, strict=True)]
        return _accumulate(emit, instruction, operands, total)
    if dot.a_type == "int16":
        return _add_int16_products(emit, emit.bitcast(a[0], dtypes.int16), emit.bitcast(b[0], dtypes.int16), total)
    for a_half, b_half in zip(_even_and_odd_bytes(emit, a[0]), _even_and_odd_bytes(emit, b[0]), strict=True):
        total = _add_int16_products(emit, a_half, b_half, total)
    return total


def _accumulate(emit: Emitter, instruction: Instruction, operands: list[list[Register]], total: Register) -> Register:
    """Apply a vector dot instruction to each pair of `operands`, and add the results to `total`."""
    dtype, lanes = np.dtype(instruction.accumulator), instruction.shape[1]
    if instruction.accumulates:
        (pair,) = operands
        return emit.call(instruction.function, [total, *pair], dtype, lanes)
    products = [emit.call(instruction.function, pair, dtype, lanes) for pair in operands]
    sums = functools.reduce(functools.partial(binary, emit, "add"), products)
    if dtype == dtypes.int16:  # a multiply by ones adds neighbouring sums, and widens them
        return _add_int16_products(emit, sums, constant(1, dtype, lanes), total)
    return binary(emit, "add", total, sums)


def _even_and_odd_bytes(emit: Emitter, words: Register) -> list[Register]:
    """Split packed bytes into two vectors of int16: the even bytes, and the odd ones."""
    halves = emit.bitcast(words, dtypes.int16)
    eight, shift = constant(8, dtypes.int16, halves.lanes), "ashr" if dtypes.is_signed(words.dtype) else "lshr"
    return [binary(emit, shift, x, eight) for x in (binary(emit, "shl", halves, eight), halves)]


def _add_int16_products(emit: Emitter, a: Register, b: Register, total: Register) -> Register:
    """Add to each lane of `total` the two products in that lane of `a` and `b`."""
    if instruction := emit.target.dot_instruction(dtypes.int16, dtypes.int16, kind="vector"):
        return _accumulate(emit, instruction, [[a, b]], total)
    products = binary(emit, "mul", cast(emit, a, dtypes.int32), cast(emit, b, dtypes.int32))
    for first in (0, 1):
        total = binary(emit, "add", total, emit.shuffle(products, products, range(first, products.lanes, 2)))
    return total
