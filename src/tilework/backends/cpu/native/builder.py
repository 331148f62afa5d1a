"""Writes the LLVM IR of one native function: its blocks, conversions, loads, stores and calls."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tilework.backends.cpu.native.ir_types import (
    ANY_POINTER,
    BOOL,
    FLOAT,
    INT,
    VOID,
    ArrayOf,
    Number,
    PointerTo,
    Prototype,
    Record,
    Type,
    Unsupported,
    computed_as,
)


class Operand(NamedTuple):
    """A value in a register, or a constant. A bool is an `i1` here, and a byte in memory."""

    type: Type
    text: str

    def __str__(self) -> str:
        return f"{'i1' if self.type == BOOL else self.type.llvm} {self.text}"


class Storage(NamedTuple):
    """A variable, field or element. `by_reference` marks a variable that holds the address of a structure."""

    type: Type
    address: str
    by_reference: bool = False

    @property
    def is_aggregate(self) -> bool:
        return isinstance(self.type, Record | ArrayOf) and not self.by_reference


TRUE, FALSE = Operand(BOOL, "true"), Operand(BOOL, "false")


def integer(value: int) -> Operand:
    if not -(2**63) <= value < 2**63:
        raise Unsupported(f"{value} does not fit in an int64")
    return Operand(INT, str(int(value)))


def passed_as(stored: Type) -> str:
    """Spell a parameter's type. C's calling convention has the caller extend an integer of under 32 bits."""
    if isinstance(stored, Number) and stored.size in (1, 2):
        return f"{stored.llvm} {'signext' if stored.is_signed else 'zeroext'}"
    return stored.llvm


def parameter_list(prototype: Prototype) -> str:
    return ", ".join([each.llvm for each in prototype.parameters] + ["..."] * prototype.is_variadic)


class FunctionBuilder:
    """The instructions of a function so far. Every variable is an `alloca`, which LLVM turns into registers."""

    def __init__(self) -> None:
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._reached: set[str] = set()
        self.is_reachable = True

    def body(self) -> str:
        return "\n".join(["entry:", *self._allocas, *self._lines])

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def compute(self, instruction: str) -> str:
        """Emit an instruction that has a result, and return the result's name."""
        self.emit(f"{(name := f'%v{next(self._numbers)}')} = {instruction}")
        return name

    def label(self) -> str:
        return f"block{next(self._numbers)}"

    def end_block(self, terminator: str, *successors: str) -> None:
        """End the block. What follows is unreachable until the next `start_block`."""
        self.emit(terminator)
        if self.is_reachable:
            self._reached.update(successors)
        self._lines.append(f"{self.label()}:")
        self.is_reachable = False

    def jump(self, label: str) -> None:
        self.end_block(f"br label %{label}", label)

    def branch(self, condition: Operand, yes: str, no: str) -> None:
        if condition in (TRUE, FALSE):
            self.jump(yes if condition == TRUE else no)
        else:
            self.end_block(f"br {condition}, label %{yes}, label %{no}", yes, no)

    def start_block(self, label: str) -> None:
        """Start a block, into which the present one falls."""
        self.jump(label)
        self._lines[-1] = f"{label}:"
        self.is_reachable = label in self._reached

    def variable(self, stored: Type) -> Storage:
        """Make a variable, which starts as zero."""
        stored = computed_as(stored) if isinstance(stored, ArrayOf) else stored
        if stored == VOID:
            raise Unsupported("this expression has no value")
        address = f"%v{next(self._numbers)}"
        self._allocas += [
            f"  {address} = alloca {stored.llvm}",
            f"  store {stored.llvm} zeroinitializer, ptr {address}",
        ]
        return Storage(stored, address, by_reference=True)

    def zeroed(self, stored: Record | ArrayOf) -> Storage:
        """Make room in the stack frame for a structure or an array, and clear it."""
        address = f"%v{next(self._numbers)}"
        self._allocas.append(f"  {address} = alloca [{stored.size} x i8], align 16")
        self.emit(f"call void @llvm.memset.p0.i64(ptr {address}, i8 0, i64 {stored.size}, i1 false)")
        return Storage(stored, address)

    def field(self, record: Operand, name: str) -> Storage:
        if not isinstance(record.type, Record):
            hint = "; follow a pointer with [0]" if isinstance(record.type, PointerTo) else ""
            raise Unsupported(f"{record.type} has no fields{hint}")
        stored, offset = record.type.field(name)
        return Storage(stored, self.compute(f"getelementptr i8, {record}, i64 {offset}"))

    def advance(self, pointer: Operand, elements: Operand) -> Operand:
        if not isinstance(pointer.type, PointerTo):
            raise Unsupported(f"expected a pointer, not {pointer.type}")
        size = pointer.type.target.size if pointer.type.target else 1
        moved = self.compute(f"getelementptr [{size} x i8], {pointer}, {self.convert(elements, INT)}")
        return Operand(pointer.type, moved)

    def convert(self, value: Operand, wanted: Type) -> Operand:
        """Apply an implicit conversion: from bool to int to float, or between `Ptr[Any]` and another pointer."""
        if value.type == wanted:
            return value
        if value.type == BOOL and wanted in (INT, FLOAT):
            return self.convert(Operand(INT, self.compute(f"zext {value} to i64")), wanted)
        if (value.type, wanted) == (INT, FLOAT):
            return Operand(FLOAT, self.compute(f"sitofp {value} to double"))
        pair = value.type, wanted
        if ANY_POINTER in pair and all(isinstance(each, PointerTo | Prototype) for each in pair):
            return Operand(wanted, value.text)
        raise Unsupported(f"expected {wanted}, not {value.type}")

    def narrow(self, value: Operand, stored: Type) -> str:
        """Convert a value to the form in which it is stored or passed."""
        value = self.convert(value, computed_as(stored))
        if stored == BOOL:
            return self.compute(f"zext {value} to i8")
        if isinstance(stored, Number) and stored != value.type:
            return self.compute(f"{'fptrunc' if stored.is_float else 'trunc'} {value} to {stored.llvm}")
        return value.text

    def widen(self, text: str, stored: Type) -> Operand:
        """Convert from the form in which a value is stored or passed."""
        computed = computed_as(stored)
        if stored == BOOL:
            text = self.compute(f"icmp ne i8 {text}, 0")
        elif isinstance(stored, Number) and stored != computed:
            extend = "fpext" if stored.is_float else "sext" if stored.is_signed else "zext"
            text = self.compute(f"{extend} {stored.llvm} {text} to {computed.llvm}")
        return Operand(computed, text)

    def load(self, place: Storage) -> Operand:
        if place.is_aggregate:
            return Operand(computed_as(place.type), place.address)
        return self.widen(self.compute(f"load {place.type.llvm}, ptr {place.address}"), place.type)

    def store(self, place: Storage, value: Operand) -> None:
        if isinstance(place.type, ArrayOf):
            raise Unsupported("an array is assigned one element at a time")
        text = self.narrow(value, place.type)
        if place.is_aggregate:
            size = place.type.size
            self.emit(f"call void @llvm.memmove.p0.p0.i64(ptr {place.address}, ptr {text}, i64 {size}, i1 false)")
        else:
            self.emit(f"store {place.type.llvm} {text}, ptr {place.address}")

    def truth(self, value: Operand) -> Operand:
        """Test whether a value is other than zero or null."""
        if value.type == BOOL:
            return value
        if value.type == VOID or isinstance(value.type, Record):
            raise Unsupported(f"{value.type} is neither true nor false")
        return Operand(
            BOOL, self.compute(f"{'fcmp une' if value.type == FLOAT else 'icmp ne'} {value}, zeroinitializer")
        )

    def call(self, function: Operand, arguments: Sequence[Operand]) -> Operand:
        if not isinstance(prototype := function.type, Prototype):
            raise Unsupported(f"{function.type} cannot be called")
        count = len(prototype.parameters)
        if len(arguments) < count or (len(arguments) > count and not prototype.is_variadic):
            raise Unsupported(f"expected {count} arguments, not {len(arguments)}")
        types = [*prototype.parameters, *(INT if each.type == BOOL else each.type for each in arguments[count:])]
        passed = [f"{passed_as(each)} {self.narrow(x, each)}" for x, each in zip(arguments, types, strict=True)]
        instruction = f"call {prototype.result.llvm} ({parameter_list(prototype)}) {function.text}({', '.join(passed)})"
        if prototype.result == VOID:
            self.emit(instruction)
            return Operand(VOID, "")
        return self.widen(self.compute(instruction), prototype.result)
