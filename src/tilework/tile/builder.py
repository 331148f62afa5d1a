"""Builds a function of the tile IR, with constant folding and common subexpression elimination as values are added."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tilework.core.dtypes import DType
from tilework.core.location import Location
from tilework.core.target import GRID_AXES, MAX_PROGRAMS
from tilework.tile import ir
from tilework.tile.simplify import fold, remove_dead_code
from tilework.tile.verify import verify

_NEVER_SHARED = (ir.Load, ir.Atomic)


class Builder:
    """Appends operations to a function under construction. `finish` verifies the function and returns it."""

    def __init__(self, name: str, location: Location, grid: Sequence[int | None] = (None,) * GRID_AXES) -> None:
        """Start a function.

        `grid` gives the sizes that are the same at every launch, so that checks on program ids can be dropped.
        """
        index = ir.TileType(ir.INDEX)
        ids = tuple(ir.Variable(index, (0, (size or MAX_PROGRAMS) - 1)) for size in grid)
        sizes = tuple(ir.Variable(index, (size or 1, size or MAX_PROGRAMS)) for size in grid)
        self.function = ir.Function(name, location, ids, sizes)
        self.location = location
        self.integer = ir.INDEX  # the type of program ids, ranges and Python integers
        self.unwrapped: set[ir.Value] = set()  # the values that are taken not to have overflowed
        # The values that are uint32 only because a named size is, each with its operator and unconverted operands.
        self.unsigned_sizes: dict[ir.Value, tuple[str, Sequence[ir.Value]]] = {}
        self._exchange: ir.Memory | None = None
        self._block = self.function.body
        self._constants: dict[tuple[DType, bytes], ir.Value] = {}
        self._shared: dict[tuple[object, ...], ir.Value] = {}  # the values in scope, in the order they were made

    def memory_parameter(self, name: str, group: int) -> ir.Memory:
        self.function.parameters.append(memory := ir.Memory(name, group))
        return memory

    def scalar_parameter(self, dtype: DType, interval: ir.Interval | None = None) -> ir.Variable:
        self.function.parameters.append(variable := ir.Variable(ir.TileType(dtype), interval))
        return variable

    def scratch(self, size: int) -> ir.Memory:
        """Declare `size` bytes of memory that are private to a program."""
        count = len(self.function.scratch)
        self.function.scratch.append(memory := ir.Memory(f"scratch{count}", -1 - count, size))
        return memory

    def exchange(self, size: int) -> ir.Memory:
        """Return the scratch through which tiles are reordered, grown to at least `size` bytes.

        Every such use shares it, since a GPU has little shared memory.
        """
        self._exchange = self._exchange or self.scratch(size)
        object.__setattr__(self._exchange, "scratch_bytes", max(size, self._exchange.scratch_bytes or 0))
        return self._exchange

    def constant(self, number: np.generic) -> ir.Value:
        key = number.dtype, number.tobytes()
        return self._constants.get(key) or self._constants.setdefault(key, ir.Constant(number))

    def value(self, value: ir.Value) -> ir.Value:
        """Add a value to the current block and return it, or return an equal one that is already in scope."""
        folded = fold(value)
        if isinstance(folded, ir.Constant):
            return self.constant(folded.value)
        if folded is not value or isinstance(value, ir.Variable):
            return folded
        if not isinstance(value, _NEVER_SHARED):
            if same := self._shared.get(key := (type(value), *value.fields)):
                return same
            self._shared[key] = value
        self.append(value)
        return value

    def append(self, op: ir.Op) -> None:
        object.__setattr__(op, "location", self.location)
        self._block.ops.append(op)

    @contextmanager
    def inside(self, block: ir.Block) -> Iterator[ir.Block]:
        """Within this context, append to `block`. The values made there go out of scope at its end."""
        outer, self._block, count = self._block, block, len(self._shared)
        try:
            yield block
        finally:
            self._block = outer
            while len(self._shared) > count:
                self._shared.popitem()

    def finish(self) -> ir.Function:
        verify(self.function)
        remove_dead_code(self.function)
        return self.function
