"""Tile sizes for a block of threads. They follow from the limits of the device, and have not been tuned on one."""

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.symbolic import Size
from tilework.core.target import GpuTarget, Target
from tilework.engine.layouts import typical
from tilework.engine.tuning.choices import choose
from tilework.kernels.gpu.products import Tiling

_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 64), (32, 32), (64, 16), (16, 64), (16, 16))
_DEPTH_BYTES = 64  # of each row, for one turn of a product's loop
_OFFERED_TILES = 6
MATRIX_SIDE = 16
_ATTENTION_TILES = ((64, 32), (32, 32), (32, 16), (16, 16), (8, 8), (4, 4), (1, 1))


def gpu(target: Target) -> GpuTarget:
    assert isinstance(target, GpuTarget)
    return target


def product_tiling(
    target: GpuTarget, batch: Size, rows: Size, columns: Size, dtype: DType, packed: bool, transposed: bool
) -> Tiling:
    """A larger tile reuses more of what it loads, but there must be tiles enough to fill the device."""

    def time(tile: tuple[int, int]) -> int:
        height, width = tile
        programs = typical(batch) * -(-typical(rows) // height) * -(-typical(columns) // width)
        return -(-programs // target.compute_units) * (height * width + 32 * (height + width))

    def fits(tile: tuple[int, int]) -> bool:
        # Two buffers; or, where halves are widened for want of a matrix instruction, one of each width.
        copies = 3 if dtype == dtypes.float16 and not target.matrix else 2
        accumulator_bytes = tile[0] * tile[1] * max(4, dtype.itemsize)
        return accumulator_bytes <= 256 * target.lanes and copies * sum(tile) * _DEPTH_BYTES <= target.shared_bytes

    height, width = choose("tile", sorted(filter(fits, _TILES), key=time)[:_OFFERED_TILES])
    if packed and typical(columns) < MATRIX_SIDE:
        width = 8  # too narrow for the matrix instruction, so this goes by the four-way dot
    return Tiling(height, width, _DEPTH_BYTES // dtype.itemsize, packed, transposed)


def attention_tile(target: GpuTarget, queries: Size, depth: int, width: int, dtype: DType) -> tuple[int, int]:
    """The queries in a program and the keys in a block: as many as shared memory and registers hold."""

    def fits(height: int, keys: int) -> bool:
        staged = max((keys + 4) * depth, (height + 4) * keys + keys * (width + 4)) + 2 * target.lanes
        return (height * depth + staged) * dtype.itemsize <= target.shared_bytes and height * width <= 32 * target.lanes

    useful = [tile for tile in _ATTENTION_TILES if tile[0] < 2 * max(16, typical(queries))]
    return choose("tile", [tile for tile in useful if fits(*tile)][:3] or useful[-1:])
