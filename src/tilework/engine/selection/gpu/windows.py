"""Convolution and pooling."""

from tilework.core import dtypes, scalar
from tilework.core.symbolic import ceil_div, product
from tilework.engine.formulas import Formula, Job, combine
from tilework.engine.layouts import typical
from tilework.engine.selection.geometry import channels_first, channels_last, geometry, is_pointwise
from tilework.engine.selection.gpu.operands import along_last_axis, as_halves
from tilework.engine.selection.gpu.products import matmul
from tilework.engine.selection.gpu.tiling import gpu, product_tiling
from tilework.engine.selection.operands import laid_out
from tilework.engine.steps import Steps, is_cheap
from tilework.graph import nodes
from tilework.kernels.geometry import Geometry
from tilework.kernels.gpu import products, windows

_MOST_CHANNELS = 128  # in a tile of the depthwise kernel
_BYTE_TO_WORD = 0x01010101


def select_pool(steps: Steps, node: nodes.Pool, x: Formula) -> Formula:
    fill = Formula.number(scalar.identity(node.op, x.dtype), x.dtype)
    return _slide(steps, node, channels_last(steps, x), None, fill, geometry(node), node.op)


def select_conv(steps: Steps, node: nodes.Conv, x: Formula, weight: Formula, fill: Formula) -> Formula:
    if weight.size == 0:
        return Formula.number(0, node.dtype, node.shape)
    window, x, weight = geometry(node), channels_last(steps, x), channels_last(steps, weight)
    filters, channels = node.weight.shape[:2]
    if channels == 1 and filters == node.groups > 1:
        by_tap = steps.transpose(weight, (4, 1, 2, 3, 0))
        return _slide(steps, node, x, laid_out(steps, by_tap).reshape(by_tap.shape[1:]), fill, window, "add")
    if node.groups == 1 and is_pointwise(x, window):
        matrix = steps.transpose(weight.reshape((1, 1, 1, filters, channels)), (0, 1, 2, 4, 3))
        return channels_first(steps, node, matmul(steps, x, matrix, node.dtype, node.origin))
    return _direct(steps, node, x, weight, fill, window)


def _direct(steps: Steps, node: nodes.Conv, x: Formula, weight: Formula, fill: Formula, window: Geometry) -> Formula:
    groups, packed, space = node.groups, x.dtype in nodes.BYTES, x.shape[:-1]
    width, pixels = weight.shape[0] // groups, x.shape[0] * product(window.outputs)
    if fill.equals(0):
        x, weight = as_halves(steps, x, weight)
    x = along_last_axis(steps, x.reshape((*space, groups, weight.shape[-1])))
    weight = along_last_axis(steps, weight)
    if packed:
        fill = combine("mul", fill.cast(dtypes.uint8).cast(x.dtype), Formula.number(_BYTE_TO_WORD, x.dtype))
    tiling = product_tiling(gpu(steps.target), groups, pixels, width, x.dtype, packed, transposed=True)
    arguments = {
        "x": steps.readable(x, (*space, groups * x.shape[-1])),
        "weights": steps.readable(weight, (groups, width, product(weight.shape[1:]))),
        "fill": steps.readable(fill.cast(x.dtype), ()),
        "window": window,
        "T": tiling,
    }
    grid = ceil_div(width, tiling.columns), ceil_div(pixels, tiling.rows), groups
    job = Job(products.conv, arguments, grid, node.dtype, (pixels, groups, width), 0, node.origin)
    return channels_first(steps, node, Formula.of(job, node.dtype, (space[0], *window.outputs, groups * width)))


def _slide(
    steps: Steps, node: nodes.Node, x: Formula, weights: Formula | None, fill: Formula, window: Geometry, op: str
) -> Formula:
    pixels, channels = x.shape[0] * product(window.outputs), x.shape[-1]
    width = next((n for n in (_MOST_CHANNELS, 64, 32) if channels % n == 0), min(typical(channels), _MOST_CHANNELS))
    height = max(1, steps.target.lanes * steps.target.granule // width)
    arguments = {
        "x": steps.readable(x if is_cheap(x) else steps.row_major(x), x.shape),
        "weights": weights,
        "fill": steps.readable(fill, ()),
        "window": window,
        "OP": op,
        "SHAPE": (height, width),
    }
    grid = ceil_div(channels, width), ceil_div(pixels, height)
    job = Job(windows.slide_window, arguments, grid, node.dtype, (pixels, channels), 0, node.origin)
    return channels_first(steps, node, Formula.of(job, node.dtype, (x.shape[0], *window.outputs, channels)))
