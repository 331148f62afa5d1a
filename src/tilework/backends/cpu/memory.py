"""Emits the load or store of one chunk. A chunk that is wholly in bounds takes a plain instruction, never a mask."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilework.backends.cpu.arithmetic import binary, both, cast, elementwise
from tilework.backends.cpu.chunks import TRUE, Chunk, Index, Register, constant, is_uniform, llvm_type, mangled
from tilework.backends.cpu.emitter import ALIGNMENT, Emitter, as_chunk
from tilework.core import dtypes
from tilework.core.dtypes import DType


@dataclass(frozen=True)
class Place:
    """The address and bounds of one chunk of an `ir.Access`. Each of `bounds` is an index and its size."""

    pointer: str
    dtype: DType
    lanes: int
    row: Chunk
    column: Chunk
    bounds: Sequence[tuple[Chunk, Chunk]] = ()
    row_length: int | None = None
    often_outside: bool = False  # whether many chunks may have no lane inside, as in a row padded to a power of two

    @property
    def stored(self) -> DType:
        """The type of the elements in memory, where a bool is a byte."""
        return dtypes.uint8 if self.dtype == dtypes.bool_ else self.dtype


def within(emit: Emitter, index: Chunk, size: Chunk, lanes: int = 1) -> Register:
    """Emit the test `0 <= index < size`."""
    a, b = emit.register(index, lanes), emit.register(size, lanes)
    if a.known is not None and b.known is not None:
        return constant(0 <= a.known < b.known, dtypes.bool_, lanes)
    return binary(emit, "icmp ult", a, b)


def load(emit: Emitter, place: Place, fill: Chunk) -> Chunk:
    """Emit the load of a chunk, with `fill` in the lanes that are out of bounds."""
    exists, whole, partial = _conditions(emit, place)
    filler = emit.register(fill)
    one_row = isinstance(place.row, Index) and is_uniform(place.row)
    if exists.known is None and not partial and filler.known is not None and place.row_length and one_row:
        row = _address(emit, place.pointer, place.stored, place.row)
        chosen = emit.pure(f"select {exists}, ptr {row}, ptr {_fill_row(emit, place, filler.known)}")
        return _loaded(emit, _read(emit, chosen, place, place.column), place)
    offsets = elementwise(emit, "add", [place.row, place.column], place.lanes)
    width = 1 if is_uniform(offsets) and not partial else place.lanes

    def filled() -> Register:
        return emit.register(cast(emit, filler, place.stored), width)

    def masked() -> list[Register]:
        operation, suffix, pointers = _masked_form(emit, place, offsets, "load", "gather")
        kind = llvm_type(place.stored, width)
        call = emit.call_text(kind, f"llvm.masked.{operation}.{suffix}", [pointers, _mask(emit, place), filled()])
        return [Register(emit.value(call), place.stored, width)]

    def plain() -> list[Register]:
        return [emit.register(_read(emit, place.pointer, place, offsets), width)]

    def at_edge() -> list[Register]:
        return emit.branch(_any_lane(emit, place), masked, lambda: [filled()])

    def present() -> list[Register]:
        return emit.branch(whole, plain, at_edge, likely=True)

    return _loaded(emit, emit.branch(exists, present, lambda: [filled()], likely=True)[0], place)


def store(emit: Emitter, place: Place, chunk: Chunk) -> None:
    """Emit the store of a chunk, leaving out the lanes that are out of bounds."""
    exists, whole, _ = _conditions(emit, place)
    offsets = elementwise(emit, "add", [place.row, place.column], place.lanes)
    value = cast(emit, emit.register(chunk, place.lanes), place.stored)

    def plain() -> None:
        if isinstance(offsets, Index) and (offsets.stride == 1 or place.lanes == 1):
            emit.do(f"store {value}, ptr {_address(emit, place.pointer, place.stored, offsets)}, align 1")
            return
        for lane in range(place.lanes):
            address = _address(emit, place.pointer, place.stored, emit.lane(offsets, lane))
            emit.do(f"store {emit.register(emit.lane(value, lane))}, ptr {address}, align 1")

    def masked() -> None:
        operation, suffix, pointers = _masked_form(emit, place, offsets, "store", "scatter")
        emit.do(emit.call_text("void", f"llvm.masked.{operation}.{suffix}", [value, pointers, _mask(emit, place)]))

    def at_edge() -> None:
        emit.branch(_any_lane(emit, place), masked)

    emit.branch(exists, lambda: emit.branch(whole, plain, at_edge, likely=True), likely=True)


def element(emit: Emitter, place: Place, lane: int) -> tuple[Register, str]:
    """Emit one lane's bounds test and its address."""
    inside = TRUE
    for index, size in place.bounds:
        inside = both(emit, inside, within(emit, emit.lane(index, lane), size))
    offset = elementwise(emit, "add", [emit.lane(place.row, lane), emit.lane(place.column, lane)], 1)
    return inside, _address(emit, place.pointer, place.stored, offset)


def byte_offsets(emit: Emitter, offsets: Register) -> Chunk:
    """Widen a vector of uint8 for a gather. Eight go to a general register at once, since such moves are slow."""
    words, scalars = emit.bitcast(offsets, dtypes.int64), []
    for lane in range(offsets.lanes):
        word = emit.register(emit.lane(words, lane // 8))
        shifted = binary(emit, "lshr", word, constant(8 * (lane % 8), dtypes.int64))
        scalars.append(as_chunk(binary(emit, "and", shifted, constant(255, dtypes.int64))))
    return emit.from_lanes(scalars)


def prefetch(emit: Emitter, pointer: str, offset: Chunk) -> None:
    """Emit a prefetch for reading, into the second-level cache."""
    options = [constant(number, dtypes.int32) for number in (0, 2, 1)]
    emit.do(
        emit.call_text("void", "llvm.prefetch.p0", [("ptr", _address(emit, pointer, dtypes.uint8, offset)), *options])
    )


def _conditions(emit: Emitter, place: Place) -> tuple[Register, Register, bool]:
    """Emit the bounds tests of a chunk, in two groups.

    Returns whether the bounds that all lanes share hold, whether the others hold for every lane, and, as a Python bool,
    whether those others can fail.
    """
    exists = whole = TRUE
    for index, size in place.bounds:
        if is_uniform(index):
            exists = both(emit, exists, within(emit, index, size))
        elif isinstance(index, Index):
            for lane in (0, place.lanes - 1):
                whole = both(emit, whole, within(emit, index.lane(lane), size))
        else:
            name = f"llvm.vector.reduce.and.{mangled(dtypes.bool_, place.lanes)}"
            whole = both(emit, whole, emit.call(name, [within(emit, index, size, place.lanes)], dtypes.bool_, 1))
    return exists, whole, not whole.known


def _any_lane(emit: Emitter, place: Place) -> Register:
    """Emit a test that is false only if no lane is in bounds, to skip a masked instruction, which is slow even then."""
    possible = TRUE
    for index, size in place.bounds if place.often_outside else ():
        if isinstance(index, Index) and index.stride > 0:
            possible = both(emit, possible, binary(emit, "icmp slt", emit.register(index.lane(0)), emit.register(size)))
        elif not is_uniform(index):
            name = f"llvm.vector.reduce.or.{mangled(dtypes.bool_, place.lanes)}"
            possible = both(emit, possible, emit.call(name, [within(emit, index, size, place.lanes)], dtypes.bool_, 1))
    return possible


def _mask(emit: Emitter, place: Place) -> Register:
    mask = constant(True, dtypes.bool_, place.lanes)
    for index, size in place.bounds:
        if not is_uniform(index):
            mask = both(emit, mask, within(emit, index, size, place.lanes))
    return mask


def _masked_form(emit: Emitter, place: Place, offsets: Chunk, run: str, each: str) -> tuple[str, str, tuple[str, str]]:
    """Choose a masked intrinsic: `run` if the chunk is contiguous, and `each`, a gather or scatter, if not.

    Returns that name, the types in the intrinsic's name, and its pointer operand.
    """
    data = mangled(place.stored, place.lanes)
    if isinstance(offsets, Index) and offsets.stride == 1:
        return run, f"{data}.p0", ("ptr", _address(emit, place.pointer, place.stored, offsets))
    vector = emit.register(offsets, place.lanes)
    pointers = emit.pure(f"getelementptr {llvm_type(place.stored)}, ptr {place.pointer}, {vector}")
    return each, f"{data}.v{place.lanes}p0", (f"<{place.lanes} x ptr>", pointers)


def _address(emit: Emitter, pointer: str, dtype: DType, offset: Chunk) -> str:
    """Emit an element's address. The constant part goes last, so that it becomes an instruction's displacement."""
    for part in (offset.base, offset.offset) if isinstance(offset, Index) else (offset.text,):
        if part:
            pointer = emit.pure(f"getelementptr {llvm_type(dtype)}, ptr {pointer}, i64 {part}")
    return pointer


def _read(emit: Emitter, pointer: str, place: Place, offsets: Chunk) -> Register:
    """Emit an unmasked load: a vector or scalar if the offsets allow, and otherwise one scalar for each lane."""

    def run(start: Chunk, lanes: int) -> Register:
        address = _address(emit, pointer, place.stored, start)
        return Register(
            emit.value(f"load {llvm_type(place.stored, lanes)}, ptr {address}, align 1"), place.stored, lanes
        )

    if isinstance(offsets, Index) and offsets.stride in (0, 1):
        return run(offsets, place.lanes if offsets.stride else 1)
    scalars = [run(emit.lane(offsets, lane), 1) for lane in range(place.lanes)]
    return emit.register(emit.from_lanes(scalars), place.lanes)


def _loaded(emit: Emitter, raw: Register, place: Place) -> Chunk:
    return as_chunk(cast(emit, raw, place.dtype))


def _fill_row(emit: Emitter, place: Place, fill: int | float) -> str:
    """Return a constant row of fill values, which is read in place of a row that is out of bounds."""
    length = 1 << ((place.row_length or 1) - 1).bit_length()  # rounded up, so that the loads of a kernel share one
    element = constant(fill, place.stored)
    name = f"fill.{element.type}.{element.text}.{length}".replace("-", "minus")
    if name not in emit.globals:
        contents = f"[{length} x {element.type}] [{', '.join([str(element)] * length)}]"
        emit.globals[name] = f"@{name} = private constant {contents}, align {ALIGNMENT}"
    return f"@{name}"
