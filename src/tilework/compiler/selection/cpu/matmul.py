"""The specification of matrix multiplication on a CPU."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr
from tilework.compiler.selection.cpu.gemm import ALLOWED_TILES, Gemm, Microkernel, holds_pairs
from tilework.compiler.selection.operands import as_words, matmul_sizes, widened
from tilework.compiler.selection.spec import Candidate, KernelSpec
from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.options import Configuration
from tilework.core.symbolic import Size, evaluate, product, symbols
from tilework.core.target import CpuTarget
from tilework.graph import nodes
from tilework.kernels.cpu.int8 import matmul_int8
from tilework.kernels.cpu.matmul import matmul

_FEW_ROWS = 64  # with more, the rows that a last tile wastes do not repay the code for a shorter one
_SHARED_DEPTH = 64  # words; so long a loop hides the cost of sizes that are not compiled in
# Reading the weights takes as long as multiplying so many rows by them: from the second-level cache, and from beyond.
_ROWS_PER_CACHED_READ, _ROWS_PER_DISTANT_READ = 4, 8


class MatMul(KernelSpec[nodes.MatMul, CpuTarget]):
    """A GEMM over weights that are packed in panels. Its configuration is the register tile, `ROWS` by `COLUMNS`."""

    method = "cpu.matmul"

    @property
    def takes_pairs(self) -> bool:
        return holds_pairs(self.node, self.operands[0])

    @property
    def gemm(self) -> Gemm:
        a, b = self.operands
        return _gemm(self.target, a, b, self.takes_pairs)

    def candidates(self) -> list[Candidate]:
        return [Candidate(self.method, *each) for each in self.gemm.configurations()]

    def allowed(self) -> Mapping[str, Container[int]]:
        return ALLOWED_TILES

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        a, b = self.operands
        dtype = dtypes.int32 if self.takes_pairs else self.node.dtype
        return call_matmul(flow, self.target, a, b, dtype, config, self.takes_pairs)


def call_matmul(
    flow: Dataflow, target: CpuTarget, a: Expr, b: Expr, dtype: DType, config: Configuration, takes_pairs: bool
) -> Expr:
    """Call the CPU's matmul kernel for `a @ b`, with sums of this type."""
    (result, batch, rows), (depth, width), gemm = matmul_sizes(a, b), b.shape[-2:], _gemm(target, a, b, takes_pairs)
    microkernel = gemm.microkernel(flow, b.reshape((product(b.shape[:-2]), 1, depth, width)), config)
    x = as_words(flow, a) if gemm.is_int8 else flow.in_memory(widened(a), a.shape)
    x = flow.in_memory(flow.broadcast(x, (*result[:-1], x.shape[-1])), (batch, rows, x.shape[-1]))
    panel_shape = microkernel.panels.shape[1:]
    if batch != 1:
        panels = flow.broadcast(microkernel.panels.reshape((*b.shape[:-2], *panel_shape)), (*result[:-2], *panel_shape))
        microkernel = replace(microkernel, panels=panels.reshape((batch, *panel_shape)))
    return launch_matmul(flow, microkernel, microkernel.arguments(x), width, dtype).reshape(result)


def launch_matmul(
    flow: Dataflow, microkernel: Microkernel, arguments: dict[str, Any], width: Size, dtype: DType
) -> Expr:
    """Block the rows, and call the kernel with the microkernel's `arguments`. Returns [batch, rows, width]."""
    x, target, is_int8 = arguments["x"], microkernel.target, microkernel.pairs_fit is not None
    batch, rows, depth = x.shape
    tiles, blocks = microkernel.row_blocks(rows, depth * x.dtype.itemsize)
    arguments = arguments | {"row_blocks": blocks}
    if not is_int8:
        # An unknown size is often small: a batch of 1, a decoder's new token, or a short query.
        may_be_few = not isinstance(rows, int) and evaluate(rows, dict.fromkeys(symbols(rows), 1)) <= _FEW_ROWS
        arguments["ONE_ROW_PANELS"] = microkernel.one_row_panels if may_be_few and dtype == dtypes.float32 else 0
        arguments["wanted"] = None  # see `skip_padded_rows`
    grid = tiles, microkernel.panels.shape[1], blocks * batch
    reading = _ROWS_PER_DISTANT_READ if microkernel.prefetch_lines else _ROWS_PER_CACHED_READ
    cycles = batch * (rows + reading) * depth * width // (target.multipliers * target.lanes)
    if is_int8:  # sharing its code would slow it by up to 4%
        return flow.call(matmul_int8, arguments, grid, dtype, (batch, rows, width), cycles)
    is_deep = isinstance(depth, int) and depth >= _SHARED_DEPTH
    return flow.call(matmul, arguments, grid, dtype, (batch, rows, width), cycles, shares_code=is_deep)


def _gemm(target: CpuTarget, a: Expr, b: Expr, takes_pairs: bool) -> Gemm:
    _, batch, rows = matmul_sizes(a, b)
    return Gemm(target, rows, a.dtype, b, (product(b.shape[:-2]), 1, *b.shape[-2:]), batch != 1, takes_pairs)
