"""Lowers `dot` for a GPU. The operands are staged in shared memory, and each thread sums its part in registers.

Warps use a matrix instruction from the table in `core/instructions.py` if one fits the dot's types and shape.
"""

from tilework.backends.gpu import scalars
from tilework.backends.gpu.layouts import WIDE, Fragments
from tilework.backends.gpu.shared import SharedTile
from tilework.backends.gpu.tiles import Point, Tiles, is_uniform
from tilework.core import dtypes
from tilework.core.target import GpuTarget
from tilework.tile import ir

_UNROLLED_DEPTH = 8


def lower_dot(tiles: Tiles, dot: ir.Dot, parity: str | None) -> str:
    """Emit a dot, and return the name of the variable that holds this thread's part of the result.

    `parity` turns on double buffering. It names a variable that flips between 0 and 1, and picks one of two buffers for
    each operand. A thread can then fill one while others still read the other, so a loop needs one barrier in each
    iteration and not two.
    """
    writer, shared, result = tiles.writer, tiles.shared, tiles.declare(dot)
    fragments, operands = tiles.layouts.fragments(dot), (dot.a, dot.b)
    in_place = [not fragments and _is_in_scratch(tiles, operand) for operand in operands]
    sources = [_untransposed(tiles, operand) for operand in operands]
    tiles.prepare([dot.acc], dot.shape)
    tiles.assign(result, dot.acc)
    tiles.finish_operation()
    for (source, _), direct in zip(sources, in_place, strict=True):
        tiles.prepare([source], None if direct else source.shape)
    # The matrix instruction wants the summed axis contiguous; a thread's rectangle wants the other.
    contiguous = (1, 0) if fragments else (0, 1)
    staged = [
        None if direct else _stage(tiles, source, swapped, axis, parity)
        for (source, swapped), direct, axis in zip(sources, in_place, contiguous, strict=True)
    ]
    if any(staged):
        shared.barrier()
    if fragments and staged[0] and staged[1]:
        _by_matrix_instruction(tiles, dot, fragments, result, staged[0], staged[1])
    else:
        tiles.prepare([x for x, direct in zip(operands, in_place, strict=True) if direct], None)
        _by_threads(tiles, dot, result, staged)
    if parity:
        writer.line(f"{parity} ^= 1;")
    return result


def _untransposed(tiles: Tiles, operand: ir.Value) -> tuple[ir.Value, bool]:
    """Look through a deferred transpose: return the value beneath it, and whether there was one.

    An operand is fetched in the orientation that it was loaded in, and transposed as it is written to shared memory.
    """
    if isinstance(operand, ir.Rearrange) and operand.axes == (1, 0) and operand not in tiles.held:
        return operand.x, True
    return operand, False


def _is_in_scratch(tiles: Tiles, operand: ir.Value) -> bool:
    """Whether an operand is an unchecked load from scratch, which is in shared memory and needs no staging."""
    source = _untransposed(tiles, operand)[0]
    if not isinstance(source, ir.Load) or source in tiles.held:
        return False
    return source.access.memory.scratch_bytes is not None and not source.access.checks


def _stage(tiles: Tiles, source: ir.Value, swapped: bool, contiguous: int, parity: str | None) -> SharedTile:
    """Copy an operand to shared memory, with axis `contiguous` innermost.

    `swapped` says that it is `source` transposed.
    """
    shape, size = source.shape[::-1] if swapped else source.shape, source.dtype.itemsize
    # Rows stay aligned for wide reads, and one wide read longer than they need be, so that they start in other banks.
    step = max(1, WIDE * 4 // size)
    pitch = -(-shape[contiguous] // step) * step + step
    count, strides = pitch * shape[1 - contiguous], (pitch, 1) if contiguous else (1, pitch)
    if parity:
        pointer = tiles.shared.typed(
            f"({tiles.shared.keep(2 * count * size)} + {parity} * {count * size})", source.dtype
        )
    else:
        pointer = tiles.shared.borrow(source.dtype, count)
    tiles.write(SharedTile(pointer, strides[::-1] if swapped else strides), source)
    return SharedTile(pointer, strides)


def _by_threads(tiles: Tiles, dot: ir.Dot, result: str, staged: list[SharedTile | None]) -> None:
    """Emit the loop in which each thread sums its own elements. An operand that is not staged is read in place."""
    depth = dot.a.shape[1]

    def element(side: int, *at: str) -> str:
        tile = staged[side]
        return tile.at(at) if tile else tiles.group(dot.operands[side], [Point(at)])[0]

    with tiles.writer.repeat(depth, min(depth, _UNROLLED_DEPTH)) as k, tiles.sweep(dot.shape) as points:
        for point in points:
            total = result if is_uniform(dot.shape) else f"{result}[{point.slot}]"
            a, b = element(0, point.at[0], k), element(1, k, point.at[1])
            tiles.writer.line(f"{total} = {_multiply_add(tiles.target, dot, a, b, total)};")


def _multiply_add(target: GpuTarget, dot: ir.Dot, a: str, b: str, total: str) -> str:
    """Return the C expression for `total + a * b`, where `a` and `b` may be words of packed integers."""
    if dot.dtype in (dtypes.float32, dtypes.float64):
        return f"fma({a}, {b}, {total})"
    if dot.packing == 1:
        return scalars.operation("add", dot.dtype, total, f"({scalars.operation('mul', dot.dtype, a, b)})")
    if dot.a_type == "int16":
        return f"(i32)((u32){total} + (u32)((i16){a} * (i16){b}) + (u32)(({a} >> 16) * ({b} >> 16)))"
    if instruction := target.dot_instruction(dot.a_type, dot.b_type, kind="vector"):
        return f"{instruction.function}((u32){a}, (u32){b}, {total})"
    signs = [str(name == "int8").lower() for name in (dot.a_type, dot.b_type)]
    return f"tw_dot4_any((u32){a}, {signs[0]}, (u32){b}, {signs[1]}, {total})"


def _by_matrix_instruction(
    tiles: Tiles, dot: ir.Dot, layout: Fragments, result: str, a: SharedTile, b: SharedTile
) -> None:
    """Emit the loop in which each warp sums its fragments by the prelude's matrix function."""
    writer, instruction, per_word = tiles.writer, layout.instruction, 4 // dot.a.dtype.itemsize
    steps, words = dot.depth // instruction.shape[2], instruction.shape[2] // instruction.packing
    with writer.repeat(steps) as step, writer.repeat(layout.rows * layout.columns) as fragment:
        arguments = [f"{result} + {fragment} * {layout.per_fragment}"]
        for tile, first in zip((a, b), layout.corner(fragment), strict=True):
            pitch = max(tile.strides) // per_word
            arguments += [f"(const u32 *){tile.pointer} + {first} * {pitch} + {step} * {words}", str(pitch)]
        writer.line(f"{instruction.function}({', '.join(arguments)}, (i32)(thread % TW_WARP));")
