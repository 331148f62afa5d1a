"""Operators that arrange the same elements in another shape."""

from collections.abc import Sequence

from tilework.core import symbolic
from tilework.core.errors import require, supported
from tilework.graph.builder import Tensor, concatenate
from tilework.graph.guards import guard_at_most, guard_different, guard_equal
from tilework.importer.data_dependent_sizes import Integers, integers, sizes
from tilework.importer.registry import operator


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Reshape")
def reshape(x: Tensor, shape: Integers, *, allowzero: int = 0) -> Tensor:
    target = sizes(shape, "shape")
    problem = f"cannot reshape {x.shape} to {tuple(target)}"
    require(target.count(-1) <= 1, problem)
    for axis, size in enumerate(target):
        if size == 0 and not allowzero:
            require(axis < x.rank, problem)
            target[axis] = x.shape[axis]
        elif size != -1 and x.shape[axis : axis + 1] != (size,):
            # A computed size must not turn out to be one of the special values, unless it would make no difference.
            guard_at_most(0 if allowzero else 1, size, problem)
    if -1 in target:
        rest = symbolic.product(size for size in target if size != -1)
        require(rest != 0, problem)
        target[target.index(-1)] = x.size // rest
    return x.reshape(target)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    split = axis if axis == x.rank else x.axis(axis)
    return x.reshape([symbolic.product(x.shape[:split]), symbolic.product(x.shape[split:])])


@operator("Squeeze")
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    if axes is not None and (chosen := integers(axes, "axes")):
        return x.squeeze(chosen)
    for size in x.shape:
        if size != 1:
            guard_different(size, 1, f"cannot tell which axes of {x.shape} to squeeze")
    return x.squeeze(axis for axis, size in enumerate(x.shape) if size == 1)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    chosen = integers(axes, "axes")
    rank = x.rank + len(chosen)
    added = {axis % rank for axis in chosen if -rank <= axis < rank}
    require(len(added) == len(chosen), f"cannot add the axes {chosen} to {x.shape}")
    kept = iter(x.shape)
    return x.reshape([1 if axis in added else next(kept) for axis in range(rank)])


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.transpose(reversed(range(x.rank)) if perm is None else perm)


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return concatenate(parts, axis)


@operator("Split")
def split(
    x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[Tensor]:
    total = x.shape[x.axis(axis)]
    if split is not None:
        lengths = sizes(split, "split")
    elif num_outputs is not None:
        require(num_outputs == outputs, f"it has {outputs} outputs, but num_outputs={num_outputs}")
        length = symbolic.ceil_div(total, num_outputs)
        lengths = [length] * (num_outputs - 1) + [total - length * (num_outputs - 1)]
    else:
        lengths = [total // outputs] * outputs
    problem = f"cannot split axis {axis} of {x.shape} into {outputs} parts of {lengths}"
    require(len(lengths) == outputs, problem)
    guard_equal(sum(lengths), total, problem)
    for length in lengths:
        guard_at_most(0, length, problem)
    return [x.slice(axis, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = sizes(repeats, "repeats")
    problem = f"cannot repeat {x.shape} by {counts}"
    require(len(counts) == x.rank, problem)
    for axis, count in enumerate(counts):
        guard_at_most(0, count, problem)
        if count != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = x.reshape([*before, 1, size, *after]).broadcast([*before, count, size, *after])
            x = copies.reshape([*before, count * size, *after])
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    supported("mode", mode, "DCR", "CRD")
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape([batch, blocksize, blocksize, depth, height, width]).transpose([0, 3, 4, 1, 5, 2])
    else:
        blocks = x.reshape([batch, depth, blocksize, blocksize, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return blocks.reshape([batch, depth, height * blocksize, width * blocksize])


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    supported("mode", mode, "DCR", "CRD")
    batch, channels, height, width = x.shape
    blocks = x.reshape([batch, channels, height // blocksize, blocksize, width // blocksize, blocksize])
    moved = blocks.transpose([0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return moved.reshape([batch, channels * blocksize**2, height // blocksize, width // blocksize])
