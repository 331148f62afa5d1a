"""A fast path for the long rows of a large tile, where the bounds checks on a chunk would outweigh its work.

Such a row is checked once, at its two ends. If all of it is in bounds, it runs unrolled and with no mask. It also
prefetches the memory that follows it, which is most likely the next program's.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tilework.backends.cpu import memory
from tilework.backends.cpu.arithmetic import add_indices, binary, both, scale_index
from tilework.backends.cpu.chunks import TRUE, Index, Position, Register
from tilework.core import dtypes
from tilework.tile import ir
from tilework.tile.affine import is_straight, split_scalars

if TYPE_CHECKING:
    from tilework.backends.cpu.tiles import Tiles

_LEAST_CHUNKS = 8
_MOST_OPERATIONS = 12
_UNROLL = 4
_LEAST_PREFETCHED_BYTES = 2048


class LongRows:
    """The fast path for one loop over a tile of `shape`. `work` lists what the loop computes for each chunk.

    Use it only if `is_worthwhile`.
    """

    def __init__(self, tiles: "Tiles", shape: tuple[int, ...], work: Sequence[ir.Op]) -> None:
        self._tiles, self._shape = tiles, shape
        self._accesses = [op.access for op in work if isinstance(op, ir.Load | ir.Store)]
        self._bounds = list(dict.fromkeys(bound for access in self._accesses for bound in access.checks))
        # Under a rearrangement, the axes of a load or a mask are not those of this tile.
        rearranged = any(
            isinstance(op, ir.Rearrange) and op.x not in tiles.held and not _is_addressing(op) for op in work
        )
        self._masks = [] if rearranged else [op for op in work if isinstance(op, ir.Elementwise) and _is_edge_mask(op)]
        effort = sum(not (isinstance(op, ir.Value) and (op.dtype == ir.INDEX or _is_addressing(op))) for op in work)
        self.is_worthwhile = (
            0 < effort <= _MOST_OPERATIONS
            and shape[-1] >= _LEAST_CHUNKS * tiles.lanes
            and not tiles.is_small(shape)
            and not (rearranged and self._accesses)
            and all(is_straight(bound.index) for bound in self._bounds)
        )

    def is_inside(self, row: tuple[Index, ...]) -> Register:
        """Emit the test of whether every bound and edge mask holds for a whole row."""
        tiles, emit, inside = self._tiles, self._tiles.emit, TRUE
        ends = [Position((*row, Index(end))) for end in (0, self._shape[-1] - 1)]
        tests = [
            memory.within(emit, tiles.chunk(x.index, at), tiles.chunk(x.size)) for x in self._bounds for at in ends
        ]
        for mask in self._masks:
            first, last = (tiles.register(mask.arguments[0], at) for at in ends)
            tests += [tiles.register(mask, ends[1]), binary(emit, "icmp sle", first, last)]  # else it has wrapped
        for test in tests:
            inside = both(emit, inside, test)
        return inside

    def enter(self) -> None:
        """Drop the checks for the rest of the current branch, which must be one that `is_inside` guards."""
        self._tiles.emit.known.update(dict.fromkeys([*self._bounds, *self._masks], TRUE))

    def walk(self, row: tuple[Index, ...], visit: Callable[[Position], None]) -> None:
        """Visit the chunks of a row that is in bounds, in an unrolled loop."""
        lanes = self._tiles.lanes

        def piece(start: Index, count: int) -> None:
            self.prefetch(row, start, count)
            for at in range(0, count, lanes):
                visit(Position.run([*row, start.plus(at)], min(lanes, count - at)))

        self.enter()
        self._tiles.pieces(self._shape[-1], _UNROLL * lanes, piece)

    def prefetch(self, row: tuple[Index, ...], start: Index, count: int) -> None:
        """Prefetch `count` elements of each contiguous access, one row's length ahead of `start`."""
        for access in self._accesses:
            long = self._shape[-1] * access.dtype.itemsize >= _LEAST_PREFETCHED_BYTES
            if long and access.memory.scratch_bytes is None:
                self._prefetch(access, Position.run([*row, start], self._tiles.lanes), count)

    def _prefetch(self, access: ir.Access, position: Position, count: int) -> None:
        tiles, emit, size = self._tiles, self._tiles.emit, access.dtype.itemsize
        if not (is_straight(access.row, may_wrap=True) and is_straight(access.column, may_wrap=True)):
            return
        row, column = tiles.chunk(access.row, position), tiles.chunk(access.column, position)
        if isinstance(row, Index) and isinstance(column, Index) and row.stride + column.stride == 1:
            following = scale_index(emit, add_indices(emit, row, column).lane(self._shape[-1]), size)
            for line in range(0, count * size, emit.target.cache_line_bytes):
                memory.prefetch(emit, tiles.pointers[access.memory], following.plus(line))


def _is_addressing(value: ir.Value) -> bool:
    """Whether a tile is only part of an address, or of the mask at an edge."""
    return _is_ramp(value) or is_straight(value, may_wrap=True)


def _is_edge_mask(op: ir.Elementwise) -> bool:
    """Whether this is a mask such as `start + arange(0, n) < end`, which holds for a row if it does at its end."""
    return op.op in ("lt", "le") and not op.arguments[1].shape and _is_ramp(op.arguments[0])


def _is_ramp(value: ir.Value) -> bool:
    """Whether a tile is an `Iota` plus scalars."""
    base = split_scalars(value)[0] if value.dtype.kind == "i" else None
    if isinstance(base, ir.Rearrange):
        return _is_ramp(base.x)
    return isinstance(base.x if isinstance(base, ir.Cast) and base.dtype == dtypes.int32 else base, ir.Iota)
