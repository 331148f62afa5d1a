"""Writes one LLVM function as text, with structured loops and branches."""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilework.backends.cpu.chunks import Chunk, Index, Register, constant, llvm_type, wrap
from tilework.backends.cpu.debug_info import Metadata
from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.location import Location
from tilework.core.target import CpuTarget

ALIGNMENT = 64  # of each tile in scratch and of each constant, so that no vector load splits a cache line
_REGISTER = re.compile(r"%[a-z]\d+")


class Emitter:
    """Collects the instructions of one function, reusing a pure instruction's result wherever it is in scope."""

    def __init__(self, target: CpuTarget, location: Location) -> None:
        self.target = target
        self.metadata = Metadata(location)
        self.location = location
        self.lines = ["entry:"]
        self.globals: dict[str, str] = {}
        self.scratch_bytes = 0
        # What has been computed on every path to here. Leaving a loop or branch forgets what it added.
        self.known: dict[Hashable, Any] = {}
        self.optimizes_loops = False  # whether it tidies loops and hoists invariant code, or leaves that to LLVM
        self._pure: dict[str, list[str]] = {}  # the operands of each pure instruction, by its result
        self._block = "entry"
        self._names = 0

    def do(self, instruction: str) -> None:
        """Emit an instruction that has no result."""
        self.lines.append(f"  {instruction}, !dbg {self.metadata.location(self.location)}")

    def value(self, instruction: str) -> str:
        """Emit an instruction, and return the name of its result."""
        name = self._fresh("%v")
        self.do(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Emit an instruction, unless the same one is in scope, and return its result's name.

        It may be moved to where it runs on other paths too, so it must have no side effect and never trap.
        """
        name: str | None = self.known.get(instruction)
        if name is None:
            name = self.known[instruction] = self.value(instruction)
            if self.optimizes_loops:
                self._pure[name] = _REGISTER.findall(instruction)
        return name

    def call_text(self, result: str, name: str, arguments: Sequence[Register | tuple[str, str]]) -> str:
        """Return the text of a call, and declare the function at its first use.

        An argument is a register or a (type, text) pair.
        """
        pairs = [(x.type, x.text) if isinstance(x, Register) else x for x in arguments]
        self.globals.setdefault(name, f"declare {result} @{name}({', '.join(kind for kind, _ in pairs)})")
        return f"call {result} @{name}({', '.join(map(' '.join, pairs))})"

    def call(self, name: str, arguments: Sequence[Register], dtype: DType, lanes: int) -> Register:
        """Emit a call to a function with no side effect."""
        return Register(self.pure(self.call_text(llvm_type(dtype, lanes), name, arguments)), dtype, lanes)

    def scheduling_barrier(self, registers: Sequence[Register]) -> None:
        """Make LLVM compute these registers before any later load. This makes no machine instruction."""
        self.globals.setdefault("llvm.fake.use", "declare void @llvm.fake.use(...)")
        for register in registers:
            self.do(f"call void (...) @llvm.fake.use({register})")

    def reserve_scratch(self, size: int) -> str:
        """Reserve `size` bytes of the worker's scratch memory, and return a pointer to them."""
        offset = self.scratch_bytes
        self.scratch_bytes += -(-size // ALIGNMENT) * ALIGNMENT
        return self.value(f"getelementptr i8, ptr %scratch, i64 {offset}")

    # Between the forms of a chunk

    def register(self, chunk: Chunk, lanes: int = 1) -> Register:
        """Materialize a chunk as an LLVM value with this many lanes."""
        if isinstance(chunk, Index):
            if chunk.stride and lanes > 1:
                steps = ", ".join(f"i64 {wrap(lane * chunk.stride)}" for lane in range(lanes))
                first = self.register(chunk.lane(0), lanes)
                return Register(self.pure(f"add {first}, <{steps}>"), dtypes.int64, lanes)
            if chunk.base is None:
                return constant(chunk.offset, dtypes.int64, lanes)
            text = self.pure(f"add i64 {chunk.base}, {chunk.offset}") if chunk.offset else chunk.base
            chunk = Register(text, dtypes.int64)
        if chunk.lanes == lanes:
            return chunk
        if chunk.known is not None:
            return constant(chunk.known, chunk.dtype, lanes)
        kind = llvm_type(chunk.dtype, lanes)
        first_lane = self.pure(f"insertelement {kind} poison, {chunk}, i64 0")
        splat = self.pure(f"shufflevector {kind} {first_lane}, {kind} poison, <{lanes} x i32> zeroinitializer")
        return Register(splat, chunk.dtype, lanes)

    def lane(self, chunk: Chunk, lane: int) -> Chunk:
        if isinstance(chunk, Index):
            return chunk.lane(lane)
        if chunk.lanes == 1:
            return chunk
        return as_chunk(Register(self.pure(f"extractelement {chunk}, i64 {lane}"), chunk.dtype))

    def from_lanes(self, scalars: Sequence[Chunk]) -> Chunk:
        """Build a chunk from one scalar for each lane."""
        if len(set(scalars)) == 1:
            return scalars[0]
        registers = list(map(self.register, scalars))
        vector = Register("poison", registers[0].dtype, len(registers))
        for lane, register in enumerate(registers):
            vector = vector._replace(text=self.pure(f"insertelement {vector}, {register}, i64 {lane}"))
        return vector

    def shuffle(self, a: Register, b: Register, picks: Sequence[int]) -> Register:
        """Select the lanes `picks` from the concatenation of the vectors `a` and `b`."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return Register(self.pure(f"shufflevector {a}, {b}, {mask}"), a.dtype, len(picks))

    def bitcast(self, x: Register, dtype: DType) -> Register:
        lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
        kind = llvm_type(dtype, lanes)
        return Register(x.text if kind == x.type else self.pure(f"bitcast {x} to {kind}"), dtype, lanes)

    # Control flow

    def branch(
        self,
        condition: Register,
        then: Callable[[], Sequence[Register] | None],
        otherwise: Callable[[], Sequence[Register] | None] = lambda: None,
        likely: bool = False,
    ) -> list[Register]:
        """Emit an if-else, and merge the registers that its two sides return. A constant condition emits one side."""
        if condition.known is not None:
            return list((then if condition.known else otherwise)() or ())
        labels, done = [self._fresh("then"), self._fresh("else")], self._fresh("join")
        weights = self.metadata.node('!{!"branch_weights", i32 64, i32 1}')
        self.do(f"br {condition}, label %{labels[0]}, label %{labels[1]}" + f", !prof {weights}" * likely)
        ends, location = [], self.location
        for label, side in zip(labels, (then, otherwise), strict=True):
            self._start(label)
            with self._scope():
                ends.append((side() or (), self._block))
            self.location = location
            self.do(f"br label %{done}")
        self._start(done)
        return self._merge(*ends)

    def loop(
        self,
        start: Index,
        stop: Index,
        step: int,
        initial: Sequence[Register],
        body: Callable[[Index, list[Register]], Sequence[Register] | None],
        unroll: int = 1,
        guarded: bool = False,
    ) -> list[Register]:
        """Emit `for index in range(start, stop, step): carried = body(index, carried)`, and return the last `carried`.

        `guarded` means the same as in `ir.For`.
        """
        is_constant = start.base is None and stop.base is None and not guarded
        if self.optimizes_loops and is_constant and len(range(start.offset, stop.offset, step)[:2]) == 1:
            return list(body(start, list(initial)) or ())
        first, limit, compare = self.register(start), self.register(stop), "slt" if step > 0 else "sgt"
        head, done, before, location = self._fresh("loop"), self._fresh("done"), self._block, self.location
        enter = self.pure(f"icmp {compare} {first}, {limit.text}")
        enter = self.pure(f"and {initial[0]}, {enter}") if guarded else enter
        entry_at = len(self.lines)
        self.do(f"br i1 {enter}, label %{head}, label %{done}")
        self._start(head)
        phis_at, index = len(self.lines), Register(self._fresh("%i"), dtypes.int64)
        carried = [Register(self._fresh("%c"), x.dtype, x.lanes) for x in initial]
        with self._scope():
            multiple = math.gcd(start.multiple, start.offset, step)
            final = body(Index(0, index.text, multiple), carried) or ()
        self.location = location
        following = Register(self.value(f"add nsw {index}, {step}"), dtypes.int64)
        if self.optimizes_loops and abs(step) == 1:
            compare = "ne"  # so that the code generator may count to zero, with no comparison
        again = self.value(f"icmp {compare} {following}, {limit.text}")
        again = self.value(f"and {final[0]}, {again}") if guarded else again
        self.do(f"br i1 {again}, label %{head}, label %{done}, !llvm.loop {self.metadata.loop(unroll)}")
        last = self._block
        self.lines[phis_at:phis_at] = [
            f"  {phi.text} = phi {phi.type} [{a.text}, %{before}], [{b.text}, %{last}]"
            for phi, a, b in zip([index, *carried], [first, *initial], [following, *final], strict=True)
        ]
        if self.optimizes_loops:
            self._hoist_invariants(entry_at)
        self._start(done)
        return self._merge((initial, before), (final, last))

    def _hoist_invariants(self, start: int) -> None:
        """Loop-invariant code motion, for the loop that takes up the lines from `start` on."""
        varying, hoisted, kept = set[str](), list[str](), list[str]()
        for line in self.lines[start:]:
            result = line[2 : line.find(" ", 2)]
            if (operands := self._pure.get(result)) is not None and varying.isdisjoint(operands):
                hoisted.append(line)
            else:
                varying.add(result)
                kept.append(line)
        self.lines[start:] = hoisted + kept

    def _merge(self, *ends: tuple[Sequence[Register], str]) -> list[Register]:
        (firsts, first_block), (seconds, second_block) = ends
        merged = []
        for a, b in zip(firsts, seconds, strict=True):
            phi = self.value(f"phi {a.type} [{a.text}, %{first_block}], [{b.text}, %{second_block}]")
            merged.append(Register(phi, a.dtype, a.lanes))
        return merged

    @contextmanager
    def _scope(self) -> Iterator[None]:
        count = len(self.known)
        yield
        while len(self.known) > count:
            self.known.popitem()

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def _fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"


def as_chunk(register: Register) -> Chunk:
    """Return a register as a chunk, in which every int64 scalar has the form of an `Index`."""
    if register.dtype != dtypes.int64 or register.lanes > 1:
        return register
    return Index(0, register.text, 1) if register.known is None else Index(int(register.known))
