"""Builds a function of the tile IR, folding and sharing values as they come."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields

import numpy as np

from tilework.core.dtypes import DType
from tilework.core.location import Location
from tilework.tile import ir
from tilework.tile.simplify import fold, remove_dead_code
from tilework.tile.verify import verify


class Builder:
    def __init__(self, name: str, location: Location, grid: Sequence[int | None] = (None,) * ir.GRID_AXES) -> None:
        """`grid` gives the sizes that are the same at every launch, so that checks on program ids can be dropped."""
        index = ir.TileType(ir.INDEX)
        ids = tuple(ir.Variable(index, (0, (size or ir.MAX_PROGRAMS) - 1)) for size in grid)
        sizes = tuple(ir.Variable(index, (size or 1, size or ir.MAX_PROGRAMS)) for size in grid)
        self.function = ir.Function(name, location, ids, sizes)
        self.location = location
        self._block = self.function.body
        self._shared: ChainMap[tuple[object, ...], ir.Value] = ChainMap()

    def memory_parameter(self, name: str, group: int) -> ir.Memory:
        self.function.parameters.append(memory := ir.Memory(name, group))
        return memory

    def scalar_parameter(self, dtype: DType, interval: ir.Interval | None = None) -> ir.Variable:
        self.function.parameters.append(variable := ir.Variable(ir.TileType(dtype), interval))
        return variable

    def scratch(self, size: int) -> ir.Memory:
        count = len(self.function.scratch)
        self.function.scratch.append(memory := ir.Memory(f"scratch{count}", -1 - count, size))
        return memory

    def constant(self, number: np.generic) -> ir.Value:
        return self._shared.maps[-1].setdefault((number.dtype, number.tobytes()), ir.Constant(number))

    def value(self, value: ir.Value) -> ir.Value:
        """Add a value to the current block, unless an equal one is at hand."""
        folded = fold(value)
        if isinstance(folded, ir.Constant):
            return self.constant(folded.value)
        if folded is not value or isinstance(value, ir.Variable):
            return folded
        if not isinstance(value, ir.Load):
            key = (type(value), *(getattr(value, each.name) for each in fields(value) if not each.kw_only))
            if key in self._shared:
                return self._shared[key]
            self._shared[key] = value
        self.append(value)
        return value

    def append(self, op: ir.Op) -> None:
        object.__setattr__(op, "location", self.location)
        self._block.ops.append(op)

    @contextmanager
    def inside(self, block: ir.Block) -> Iterator[ir.Block]:
        outer = self._block, self._shared
        self._block, self._shared = block, self._shared.new_child()
        try:
            yield block
        finally:
            self._block, self._shared = outer

    def finish(self) -> ir.Function:
        verify(self.function)
        remove_dead_code(self.function)
        return self.function
