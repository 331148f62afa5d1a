"""Lowers atomics for a GPU. All but 32-bit addition are a compare-and-swap loop on the word that holds the element."""

from tilework.backends.gpu import scalars
from tilework.backends.gpu.layouts import is_uniform
from tilework.backends.gpu.memory import Element
from tilework.backends.gpu.shared import EXCHANGE
from tilework.backends.gpu.tiles import Held, Tiles
from tilework.backends.gpu.writer import Writer
from tilework.core import dtypes
from tilework.tile import ir


def lower_atomic(tiles: Tiles, atomic: ir.Atomic) -> Held:
    writer, shared, shape, result = tiles.writer, tiles.shared, atomic.shape, tiles.declare(atomic)
    if atomic.ordered:  # what any thread has done so far comes first
        writer.line("tw_fence();")
        shared.barrier()
    tiles.prepare(atomic.operands, shape, result.layout, [atomic.access.memory.group])
    # One thread acts on a single element, and then tells the others.
    mailbox = shared.borrow_array(atomic.dtype, 1) if is_uniform(shape) else None
    with tiles.sweep(shape, result.layout, once=True) as points:
        operands = [tiles.group(x, points, shape) for x in (atomic.value, atomic.expected)]
        for point, element, value, expected in zip(
            points, tiles.elements(atomic.access, points, shape), *operands, strict=True
        ):
            old = f"{mailbox}[0]" if mailbox else point.of(result.name)
            writer.line(f"{old} = 0;")
            with writer.block(f"if ({element.inside})" * bool(element.inside)):
                writer.line(f"{old} = {_update(writer, atomic, element, value, expected)};")
    if atomic.ordered:
        writer.line("tw_fence();")
        shared.barrier()
    if mailbox:
        shared.order(reads=[EXCHANGE])
        writer.line(f"{result.name} = {mailbox}[0];")
    return result


def _update(writer: Writer, atomic: ir.Atomic, element: Element, value: str, expected: str) -> str:
    """Emit the atomic update of one element, and return an expression for its old value."""
    dtype, kind = atomic.dtype, scalars.ctype(atomic.dtype)
    if atomic.op == "add" and dtype == dtypes.float32:
        return f"tw_atomic_add_float(&{element.lvalue}, {value})"
    if atomic.op == "add" and dtype.itemsize == 4:
        return f"({kind})tw_atomic_add32((TW_GLOBAL u32 *)&{element.lvalue}, (u32){value})"
    size = max(dtype.itemsize, 4)
    word, mask = f"u{8 * size}", f"{(1 << 8 * dtype.itemsize) - 1}ul"
    byte = writer.variable("const u32", f"(u32)(u64)&{element.lvalue} % {size}")
    at = writer.variable(
        f"TW_GLOBAL {word} *const", f"(TW_GLOBAL {word} *)((TW_GLOBAL u8 *)&{element.lvalue} - {byte})"
    )
    # The first iteration guesses that the word is 0. That is often wrong, but a plain read of it would be a race.
    seen, guess = writer.variable(word, "0"), writer.variable(word, "0")
    with writer.block("do"):
        writer.line(f"{guess} = {seen};")
        old = writer.variable(f"const {kind}", scalars.from_bits(f"{guess} >> 8 * {byte}", dtype))
        if atomic.op == "cas":
            new = f"{scalars.to_bits(old, dtype)} == {scalars.to_bits(expected, dtype)} ? {value} : {old}"
        else:
            new = value if atomic.op == "exchange" else scalars.operation(atomic.op, dtype, old, value)
        bits = scalars.to_bits(writer.variable(f"const {kind}", new), dtype)
        desired = f"({guess} & ~(({word}){mask} << 8 * {byte})) | ({word}){bits} << 8 * {byte}"
        writer.line(f"{seen} = tw_atomic_cas{8 * size}({at}, {guess}, ({word})({desired}));")
    writer.line(f"while ({seen} != {guess});")
    return scalars.from_bits(f"{seen} >> 8 * {byte}", dtype)
