"""The specification of attention on a CPU."""

import functools
import math
from collections.abc import Container, Mapping

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr, Leaf, Storage
from tilework.compiler.selection.cpu.gemm import ALLOWED_TILES, register_tiles
from tilework.compiler.selection.cpu.padded_rows import skip_padded_rows
from tilework.compiler.selection.operands import widened
from tilework.compiler.selection.scores import score_arguments
from tilework.compiler.selection.spec import Candidate, KernelSpec
from tilework.core.options import Configuration
from tilework.core.symbolic import Shape, at_most, ceil_div, product, typical
from tilework.core.target import CpuTarget
from tilework.graph import nodes
from tilework.kernels.cpu.attention import AttentionTiling, attention
from tilework.kernels.cpu.single_query import SingleTiling

_MOST_HEADS, _MOST_VECTORS = 4, 8  # in a register tile of a single query's results
_QUERIES_PER_COPY = 256  # so many repay a copy of the keys and values that puts each head's side by side


class Attention(KernelSpec[nodes.Attention, CpuTarget]):
    """Flash attention, by the online softmax.

    Its configuration is the register tile of scores: `KEY_ROWS` keys by `QUERIES` queries.
    """

    method = "cpu.attention"

    def candidates(self) -> list[Candidate]:
        (queries, depth), keys = self.node.query.shape[-2:], self.node.key.shape[-2]
        tiles = register_tiles(self.target, keys, queries, depth, self.node.dtype.itemsize, whole_vectors=True)
        return [Candidate(self.method, {"KEY_ROWS": x.rows, "QUERIES": x.columns}, x.cycles) for x in tiles]

    def allowed(self) -> Mapping[str, Container[int]]:
        lanes = self.target.lanes
        return {"KEY_ROWS": ALLOWED_TILES["ROWS"], "QUERIES": range(lanes, 129, lanes)}

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        node, target, (query, key, value) = self.node, self.target, map(widened, self.operands[:3])
        heads, key_heads, itemsize = product(node.shape[:-2]), product(key.shape[:-2]), node.dtype.itemsize
        (queries, depth), (keys, width) = query.shape[-2:], value.shape[-2:]
        rows, block = config["KEY_ROWS"], config["QUERIES"]
        # A block's scores and values take half of the first-level cache, since keys and results pass through it too.
        key_block = max(1, target.l1_bytes // 2 // ((block + typical(width)) * itemsize * rows)) * rows
        tiles = register_tiles(target, width, block, keys, itemsize, columns=block)
        value_rows = max((each.rows for each in tiles), default=1)
        # With as many queries as keys it is no decoder's step, and the second tiling would only lengthen the compile.
        may_be_single = (queries == 1 or not isinstance(queries, int)) and queries != keys
        lanes = target.lanes
        together = math.ceil(node.group / math.ceil(node.group / _MOST_HEADS))  # even shares of a group
        vectors = max(1, target.registers // 2 // together * 4 // itemsize)  # the sums take half of the registers
        single = SingleTiling(together, key_block, min(vectors, _MOST_VECTORS) * lanes, lanes)
        widens = self._is_narrow_cache(key) and self._is_narrow_cache(value)
        exponentials = 4 if target.architecture == "aarch64" else 6  # Arm's polynomials need copies of their constants
        line = target.cache_line_bytes // itemsize
        cache = flow.readable if widens else functools.partial(self._in_memory, flow)
        skip_padded_rows(flow, node, node.by_field(self.operands))
        arguments = {
            "query": flow.in_memory(query, (heads, queries, depth)),
            "key": cache(key, (key_heads, keys, depth)),
            "value": cache(value, (key_heads, keys, width)),
            **score_arguments(flow, node, self.operands, lambda x: _by_key(flow, x, (*node.shape[:-1], keys))),
            "T": AttentionTiling(block, key_block, rows, value_rows, lanes, line, widens, exponentials),
            "SINGLE": single if may_be_single else None,
        }
        grid, cycles = (ceil_div(queries, block), heads), heads * queries * keys * (depth + width) // target.lanes
        return flow.call(attention, arguments, grid, node.dtype, (heads, queries, width), cycles).reshape(node.shape)

    def _in_memory(self, flow: Dataflow, x: Expr, shape: Shape) -> Expr:
        """Keys or values as [head, key, depth].

        Rows that lie far apart, as in one matmul's QKV, crowd a few sets of the CPU's cache. So they are copied if
        many queries are known to read them, which is not so for a named length.
        """
        x = flow.in_memory(x, shape)
        axes = x.leaves[0].layout.split(shape)
        is_spread = axes and any(mode.stride != shape[2] for mode in axes[1])
        is_often_read = at_most(_QUERIES_PER_COPY, self.node.query.shape[-2]) and self.node.key_lengths is None
        return flow.row_major(x) if is_spread and is_often_read else x

    def _is_narrow_cache(self, x: Expr) -> bool:
        """Whether keys or values are a caller's cache of 16-bit floats.

        That is widened as it is loaded, since a copy would cover all of its room, however few keys it holds.
        """
        match x.leaves:
            case [Leaf(Storage("input"), dtype)]:
                return nodes.is_16_bit_float(dtype) and x.is_cheap and self.node.key_lengths is not None
        return False


def _by_key(flow: Dataflow, x: Expr, scores: Shape) -> Expr:
    """Lay a bias or mask out as [head, key, query], since the kernel's vectors run along the queries."""
    *batch, queries, keys = scores
    stored = flow.row_major(flow.transpose(x, [*range(len(batch)), len(batch) + 1, len(batch)]))
    return flow.readable(flow.broadcast(stored, (*batch, keys, queries)), (product(batch), keys, queries))
