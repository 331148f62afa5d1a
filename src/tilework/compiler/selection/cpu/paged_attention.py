"""The specification of attention over a paged key-value cache on a CPU."""

import math

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr
from tilework.compiler.selection.paged_cache import attention_arguments
from tilework.compiler.selection.spec import KernelSpec
from tilework.core.options import Configuration
from tilework.core.symbolic import ceil_div, maximum, minimum
from tilework.core.target import CpuTarget
from tilework.graph import paged
from tilework.graph.rewrite import Declined
from tilework.kernels.cpu.paged_attention import PagedTile, PagedTiling, merge_partials, paged_attention

_PROGRAM_ROWS = 96
_MOST_TOKEN_ROWS = 6
_SPLIT = 256  # keys. It repays a merge, and still gives a few threads work in a context of a thousand
_MERGE_CYCLES = 40  # for each partial


class PagedAttention(KernelSpec[paged.PagedAttention, CpuTarget]):
    """Attention in splits of keys, as in flash-decoding, and then a launch that merges them."""

    method = "cpu.paged_attention"

    def applies(self) -> bool | Declined:
        return self.node.slots % self.target.lanes == 0 or Declined("a page is not a whole number of vectors")

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        node, tiling, lanes = self.node, self._tiling(), self.target.lanes
        (sequences, tokens, heads, depth), keys = node.shape, node.tables.shape[1] * node.slots
        # Each split gets a program only where all the rows fit in one. Otherwise the rows give threads enough work.
        has_few_rows = minimum(tiling.program_rows // maximum(tokens * node.group, 1), 1)
        parts, width = maximum(has_few_rows * ceil_div(keys, tiling.split), 1), depth + 2 * lanes
        grid = parts, ceil_div(tokens * node.group, tiling.program_rows), sequences * node.cache.shape[2]
        seen = keys if node.window is None else minimum(keys, node.window)
        rows, shape = sequences * tokens, (sequences, tokens, heads, parts, width)
        arguments = attention_arguments(flow, node, *self.operands) | {"T": tiling}
        partials = flow.call(
            paged_attention, arguments, grid, node.dtype, shape, 2 * rows * heads * seen * depth // lanes
        )
        arguments = {"partials": flow.row_major(partials).reshape((rows, heads, parts, width)), "LANES": lanes}
        cycles = _MERGE_CYCLES * rows * heads * parts
        result = flow.call(merge_partials, arguments, (heads, rows), node.dtype, (rows, heads, depth), cycles)
        return result.reshape(node.shape)

    def _tiling(self) -> PagedTiling:
        """Choose register tiles whose sums take up to three quarters of the registers.

        A prompt's is tall, so that each key is converted for many rows. A token has few rows, so its tile is wide.
        """
        node, registers, lanes = self.node, self.target.registers, self.target.lanes
        token_rows = math.ceil(node.group / math.ceil(node.group / _MOST_TOKEN_ROWS))
        return PagedTiling(
            prompt=PagedTile(3 * registers // 8, math.gcd(node.slots, 2 * lanes), prefetches=False),
            token=PagedTile(token_rows, math.gcd(node.slots, registers // 8 * lanes), prefetches=True),
            program_rows=_PROGRAM_ROWS,
            unroll=math.gcd(node.depth, 2),
            split=max(_SPLIT // node.slots, 1) * node.slots,
            lanes=lanes,
        )
