"""The specification of matrix multiplication on a GPU, and the tiles that convolution shares with it."""

from collections.abc import Container, Mapping

from tilework.compiler.dataflow import Dataflow, natural_order
from tilework.compiler.expressions import Expr
from tilework.compiler.packing import WORD
from tilework.compiler.selection.gpu.operands import along_last_axis, in_one_type
from tilework.compiler.selection.operands import constant_value, matmul_sizes
from tilework.compiler.selection.spec import Candidate, KernelSpec
from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.options import Configuration
from tilework.core.symbolic import Size, ceil_div, typical
from tilework.core.target import GpuTarget
from tilework.graph import nodes
from tilework.kernels.gpu.matmul import Tiling, matmul

ALLOWED_TILES = {"ROWS": (16, 32, 64, 128), "COLUMNS": (8, 16, 32, 64, 128)}
_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 64), (32, 32), (64, 16), (16, 64), (16, 16))
_CANDIDATE_TILES = 6
_DEPTH_BYTES = 64  # of each row, for one iteration of the inner loop
_NARROW_COLUMNS = 16  # fewer than any matrix instruction takes


class MatMul(KernelSpec[nodes.MatMul, GpuTarget]):
    """A tiled GEMM. Its configuration is the tile of the result that one block of threads computes."""

    method = "gpu.matmul"

    def candidates(self) -> list[Candidate]:
        a, b = in_one_type(*self.operands)
        _, batch, rows = matmul_sizes(a, b)
        return tile_candidates(self.method, self.target, batch, rows, b.shape[-1], a.dtype)

    def allowed(self) -> Mapping[str, Container[int]]:
        return ALLOWED_TILES

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        a, b = self.operands
        return call_matmul(flow, a, b, self.node.dtype, config)


def call_matmul(flow: Dataflow, a: Expr, b: Expr, dtype: DType, config: Configuration) -> Expr:
    """Call the GPU's matmul kernel for `a @ b`, with sums of this type."""
    (result, batch, rows), width, rank = matmul_sizes(a, b), b.shape[-1], len(b.shape)
    is_int8 = a.dtype in nodes.BYTES
    # Run-time floats are read the way that they lie. Anything else is given the summed axis last.
    transposed = is_int8 or constant_value(b) is not None or natural_order(b)[-1] == rank - 2
    if transposed:
        b = along_last_axis(flow, flow.transpose(b, [*range(rank - 2), rank - 1, rank - 2]))
    elif not b.is_cheap:
        b = flow.row_major(b)
    a, b = in_one_type(along_last_axis(flow, a), b)
    b = flow.broadcast(b, (*result[:-2], *b.shape[-2:])) if batch != 1 else b
    arguments = {
        "x": flow.readable(flow.broadcast(a, (*result[:-1], a.shape[-1])), (batch, rows, a.shape[-1])),
        "weights": flow.readable(b, (batch, *b.shape[-2:])),
        "T": tiling(config, a.dtype, is_int8, transposed),
    }
    grid = ceil_div(width, config["COLUMNS"]), ceil_div(rows, config["ROWS"]), batch
    return flow.call(matmul, arguments, grid, dtype, (batch, rows, width)).reshape(result)


def tiling(config: Configuration, element: DType, is_int8: bool, transposed: bool) -> Tiling:
    return Tiling(config["ROWS"], config["COLUMNS"], _DEPTH_BYTES // element.itemsize, is_int8, transposed)


def tile_candidates(
    method: str, target: GpuTarget, batch: Size, rows: Size, columns: Size, operand: DType
) -> list[Candidate]:
    """The tiles that fit in a block, best first. A larger one reuses more, but there must be enough to fill the GPU."""

    def cost(tile: tuple[int, int]) -> int:
        height, width = tile
        programs = typical(batch) * -(-typical(rows) // height) * -(-typical(columns) // width)
        return -(-programs // target.compute_units) * (height * width + 32 * (height + width))

    def fits(tile: tuple[int, int]) -> bool:
        # Two buffers; or, where halves are widened for want of a matrix instruction, one of each width.
        copies = 3 if operand == dtypes.float16 and not target.dot_instruction(operand, operand, kind="matrix") else 2
        accumulator_bytes = tile[0] * tile[1] * max(WORD, operand.itemsize)
        return accumulator_bytes <= 256 * target.threads and copies * sum(tile) * _DEPTH_BYTES <= target.shared_bytes

    is_narrow = operand in nodes.BYTES and typical(columns) < _NARROW_COLUMNS  # so it goes by the four-way dot
    best: dict[tuple[int, int], int] = {}
    for tile in sorted(filter(fits, _TILES), key=cost)[:_CANDIDATE_TILES]:
        best.setdefault((tile[0], 8 if is_narrow else tile[1]), cost(tile))
    return [Candidate(method, {"ROWS": height, "COLUMNS": width}, each) for (height, width), each in best.items()]
