"""`dot`: the operands go through shared memory, and each thread sums its part of the result in registers."""

from tilework.backends.gpu import scalars
from tilework.backends.gpu.layouts import MATRIX_WORDS, WIDE, Fragments, matrix_operands
from tilework.backends.gpu.shared import SharedTile
from tilework.backends.gpu.tiles import Point, Tiles, is_uniform
from tilework.core import dtypes
from tilework.tile import ir

_UNROLLED_DEPTH = 8


def lower_dot(tiles: Tiles, dot: ir.Dot, turn: str | None) -> str:
    """With `turn`, a variable that flips between 0 and 1, the operands alternate between two buffers of their own.

    A thread can then fill one while others still read the other, so a loop needs one barrier a turn and not two.
    """
    writer, shared, result = tiles.writer, tiles.shared, tiles.declare(dot)
    layout = tiles.layouts.of(dot.shape)
    narrow = matrix_operands(dot) if isinstance(layout, Fragments) else None
    operands = narrow or (dot.a, dot.b)
    in_place = [not narrow and _is_in_scratch(tiles, operand) for operand in operands]
    sources = [_untransposed(tiles, operand) for operand in operands]
    tiles.prepare([dot.acc], dot.shape)
    tiles.assign(result, dot.acc)
    tiles.finish_operation()
    for (source, _), direct in zip(sources, in_place, strict=True):
        tiles.prepare([source], None if direct else source.shape)
    # The matrix instruction wants the summed axis contiguous; a thread's rectangle wants the other.
    contiguous = (1, 0) if narrow else (0, 1)
    staged = [
        None if direct else _stage(tiles, source, swapped, axis, turn)
        for (source, swapped), direct, axis in zip(sources, in_place, contiguous, strict=True)
    ]
    if any(staged):
        shared.barrier()
    if narrow and isinstance(layout, Fragments) and staged[0] and staged[1]:
        _by_matrix_instruction(tiles, dot, layout, result, staged[0], staged[1])
    else:
        tiles.prepare([x for x, direct in zip(operands, in_place, strict=True) if direct], None)
        _by_threads(tiles, dot, result, staged)
    if turn:
        writer.line(f"{turn} ^= 1;")
    return result


def _untransposed(tiles: Tiles, operand: ir.Value) -> tuple[ir.Value, bool]:
    """An operand is fetched in the orientation that it was loaded in, and turned as it is written."""
    if isinstance(operand, ir.Rearrange) and operand.axes == (1, 0) and operand not in tiles.held:
        return operand.x, True
    return operand, False


def _is_in_scratch(tiles: Tiles, operand: ir.Value) -> bool:
    source = _untransposed(tiles, operand)[0]
    if not isinstance(source, ir.Load) or source in tiles.held:
        return False
    return source.access.memory.scratch_bytes is not None and not source.access.checks


def _stage(tiles: Tiles, source: ir.Value, swapped: bool, contiguous: int, turn: str | None) -> SharedTile:
    shape, size = source.shape[::-1] if swapped else source.shape, source.dtype.itemsize
    # Rows stay aligned for wide reads, and one wide read longer than they need be, so that they start in other banks.
    step = max(1, WIDE * 4 // size)
    pitch = -(-shape[contiguous] // step) * step + step
    count, strides = pitch * shape[1 - contiguous], (pitch, 1) if contiguous else (1, pitch)
    if turn:
        pointer = tiles.shared.typed(f"({tiles.shared.keep(2 * count * size)} + {turn} * {count * size})", source.dtype)
    else:
        pointer = tiles.shared.borrow(source.dtype, count)
    tiles.write(SharedTile(pointer, strides[::-1] if swapped else strides), source)
    return SharedTile(pointer, strides)


def _by_threads(tiles: Tiles, dot: ir.Dot, result: str, staged: list[SharedTile | None]) -> None:
    depth = dot.a.shape[1]

    def element(side: int, *at: str) -> str:
        tile = staged[side]
        return tile.at(at) if tile else tiles.group(dot.operands[side], [Point(at)])[0]

    with tiles.writer.repeat(depth, min(depth, _UNROLLED_DEPTH)) as k, tiles.sweep(dot.shape) as points:
        for point in points:
            total = result if is_uniform(dot.shape) else f"{result}[{point.slot}]"
            a, b = element(0, point.at[0], k), element(1, k, point.at[1])
            tiles.writer.line(f"{total} = {_multiply_add(dot, a, b, total)};")


def _multiply_add(dot: ir.Dot, a: str, b: str, total: str) -> str:
    if dot.dtype in (dtypes.float32, dtypes.float64):
        return f"fma({a}, {b}, {total})"
    if not dot.packed:
        return scalars.operation("add", dot.dtype, total, f"({scalars.operation('mul', dot.dtype, a, b)})")
    if dot.packed == 2:
        return f"(i32)((u32){total} + (u32)((i16){a} * (i16){b}) + (u32)(({a} >> 16) * ({b} >> 16)))"
    signs = [str(dtypes.is_signed(x.dtype)).lower() for x in (dot.a, dot.b)]
    if "false" not in signs:
        return f"tw_dot4((u32){a}, (u32){b}, {total})"
    return f"tw_dot4_any((u32){a}, {signs[0]}, (u32){b}, {signs[1]}, {total})"


def _by_matrix_instruction(
    tiles: Tiles, dot: ir.Dot, layout: Fragments, result: str, a: SharedTile, b: SharedTile
) -> None:
    writer, per_word, name = tiles.writer, 1 if dot.packed else 2, "tw_mma_i8" if dot.packed else "tw_mma_f16"
    steps = dot.a.shape[1] // per_word // MATRIX_WORDS
    with writer.repeat(steps) as step, writer.repeat(layout.rows * layout.columns) as square:
        arguments = [f"{result} + {square} * {layout.per_square}"]
        for tile, first in zip((a, b), layout.corner(square), strict=True):
            pitch = max(tile.strides) // per_word
            arguments += [f"(const u32 *){tile.pointer} + {first} * {pitch} + {step} * {MATRIX_WORDS}", str(pitch)]
        writer.line(f"{name}({', '.join(arguments)}, (i32)(thread % TW_WARP));")
