"""How many operations a launch does and how many bytes it moves, for `tilework inspect` and the profiler's rates."""

from typing import NamedTuple

from tilework.compiler.expressions import Storage
from tilework.compiler.layouts import Layout, Mode
from tilework.compiler.scheduling import Launch
from tilework.core.symbolic import Size, maximum, minimum, product
from tilework.graph import nodes, paged, scans
from tilework.graph.block_nodes import BlockMatMul
from tilework.graph.trees import TreeEnsemble

_ROW_OPERATIONS = 5  # for each element of a softmax or a norm: two reductions, and three steps between and after


class Work(NamedTuple):
    """The operations and memory traffic of one launch."""

    operations: Size
    int8_operations: Size  # how many of those are on bytes
    bytes_moved: Size  # each tensor counts once, however often the kernel reads it


def work_of(launch: Launch) -> Work:
    """Count a launch's operations and bytes.

    A node's operations count for the launch that finishes it, and are those of its definition, whatever the method.
    """
    own = _operations(launch.choice.node) if launch.choice and launch.finishes_node else 0
    fused = sum(x.size * sum(op not in ("cast", "bitcast") for op in x.operations) for x in launch.expressions)
    return Work(own + fused, own if multiplies_int8(launch) else 0, _bytes_moved(launch))


def multiplies_int8(launch: Launch) -> bool:
    node = launch.choice.node if launch.choice and launch.finishes_node else None
    has_bytes = isinstance(node, nodes.MatMul | nodes.Conv) and node.operands[0].dtype in nodes.BYTES
    return has_bytes or isinstance(node, BlockMatMul)


def _operations(node: nodes.Node) -> Size:
    """The operations in a node's definition, with a multiply-add as two."""
    results = product(node.shape)
    match node:
        case nodes.MatMul(a) | nodes.BlockQuantizedMatMul(a) | BlockMatMul(a):
            return 2 * results * a.shape[-1]
        case nodes.Conv(_, weight):
            return 2 * results * product(weight.shape[1:])
        case nodes.Pool(_, _, window):
            return results * product(window.taps)
        case nodes.Attention(query, key, value):
            return 2 * product(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        case paged.PagedAttention():
            return 4 * results * _keys_seen(node)
        case nodes.Softmax() | nodes.Normalize():
            return _ROW_OPERATIONS * results
        case nodes.Reduce() | scans.Scan():
            return product(node.x.shape)
        case scans.Recurrence():
            return 2 * product(node.x.shape) * node.weights.shape[-1]
        case TreeEnsemble():
            return node.shape[0] * node.roots.size * (node.depth + node.shape[2])
    return 0


def _keys_seen(node: paged.PagedAttention) -> Size:
    """About how many keys a query sees, if the tokens are the last that the page tables hold."""
    keys = maximum(node.tables.shape[1] * node.slots - (node.shape[1] + node.slots) // 2, 1)
    return keys if node.window is None else minimum(keys, node.window)


def _bytes_moved(launch: Launch) -> Size:
    match launch.choice and launch.choice.node:  # these touch the pages of their sequences, not the whole pool
        case paged.PagedWrite(cache, keys=keys):
            return 2 * product(keys.shape) * (keys.dtype.itemsize + cache.dtype.itemsize)
        case paged.PagedAttention(cache) as node if "keys" in launch.arguments:
            return 2 * node.shape[0] * _keys_seen(node) * cache.shape[2] * node.depth * cache.dtype.itemsize
    if launch.index_check:  # it reads what its indices pick, not the whole table
        return 2 * launch.written[0].size * launch.written[0].dtype.itemsize
    leaves = [leaf for x in launch.expressions for leaf in x.leaves if isinstance(leaf.source, Storage)]
    sizes = {(source, layout.offset): dtype.itemsize * _elements(layout) for source, dtype, layout in leaves}
    return sum(sizes.values())


def _elements(layout: Layout) -> Size:
    """About how many different elements a layout reaches. Its rows may overlap, as a convolution's windows do."""
    sizes = [size for size, stride in layout.modes if stride != 0]
    match layout.modes[-2:]:
        case Mode(_, int(pitch)), Mode(int(length), 1) if 0 < pitch < length:
            sizes[-1] = pitch
    return product(sizes)
