"""The write to a paged key-value cache, and what attention over one needs on every device.

The kernels name the parts of such a cache alike:

    keys: [page, key head, depth, slot], so that a vector holds one element of several keys.
    values: [page, key head, slot, depth].
    tables: [sequence, entry]. Position `p` is slot `p % slots` of the page in entry `p // slots`.
    positions: [sequence, token].
"""

import math
from dataclasses import dataclass

import tilework.language as tl
from tilework.language import Array, Index, Tile, constexpr
from tilework.language.jit import jit


@dataclass(frozen=True)
class PagedScoring:
    """The constant fields of a `PagedAttention` node."""

    scale: float  # multiplies the products of queries and keys
    soft_cap: float  # if positive, a score is soft_cap * tanh(product / soft_cap)
    group: int  # how many query heads share one head of keys and values
    window: int | None  # how many keys a query sees, its own among them


@jit
def is_within(index: Tile, size: Index) -> Tile:
    """Whether an index from data is in `range(size)`. If it is not, the run fails."""
    inside = (index >= 0) & (index < size)
    tl.check(inside, index)
    return inside


@jit
def has_pages(table: Array, begin: Index, end: Index, values: Array) -> Tile:
    """Whether the positions from `begin` to `end` all lie in pages of the pool. If they do not, the run fails."""
    found = tl.full([], True, tl.int1)
    for entry in range(begin // values.shape[2], tl.cdiv(end, values.shape[2])):
        found &= is_within(table.load([entry], fill=-1), values.shape[0])
    return found


@jit
def first_seen(position: Tile, S: constexpr) -> Tile:
    """The first key that a query at this position sees."""
    return tl.zeros_like(position) if S.window is None else tl.maximum(position - (S.window - 1), 0)


@jit
def paged_write(new_keys: Array, new_values: Array, tables: Array, positions: Array, out: Array) -> None:
    """Write the key and value of each token to its slot, in place.

    Arguments:
        new_keys, new_values: [sequence, token, key head, depth].
        out: [page, key head, 2, slots * depth], which is `keys` and then `values`.

    Grid: (token, key head, sequence). Tokens vary fastest, since neighbours' keys share cache lines.
    """
    token, head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, depth = positions.load([sequence, token]), new_keys.shape[3]
    slots = out.shape[3] // depth
    if not is_within(position, tables.shape[1] * slots):
        return
    page, slot = tables.load([sequence, position // slots]), position % slots
    if not is_within(page, out.shape[0]):
        return
    key, value = (x.load([sequence, token, head, 0], [depth], inside=True) for x in (new_keys, new_values))
    key = tl.where(tl.abs(key.to(out.dtype).to(key.dtype)) < math.inf, key, math.nan)  # see `PagedWrite`
    out.store([page, head, 0, tl.arange(0, depth) * slots + slot], key, inside=True)
    out.store([page, head, 1, slot * depth], value, inside=True)
