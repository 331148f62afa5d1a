"""Chooses the kernel, tile sizes and packing for each node that is not a view or element-wise."""

from collections.abc import Callable

from tilework.core.target import GpuTarget
from tilework.engine.formulas import Formula
from tilework.engine.selection import custom, movement, packed, reductions
from tilework.engine.selection import serial as serial_selection
from tilework.engine.selection.cpu import attention as cpu_attention
from tilework.engine.selection.cpu import products as cpu_products
from tilework.engine.selection.cpu import windows as cpu_windows
from tilework.engine.selection.gpu import attention as gpu_attention
from tilework.engine.selection.gpu import products as gpu_products
from tilework.engine.selection.gpu import windows as gpu_windows
from tilework.engine.steps import Steps
from tilework.engine.tuning.choices import enter_layer
from tilework.graph import nodes, serial

Selectors = dict[type[nodes.Node], Callable[..., Formula]]

_SHARED: Selectors = {
    nodes.Concat: movement.select_concat,
    nodes.Custom: custom.select_custom,
    nodes.Gather: movement.select_gather,
    nodes.Normalize: reductions.select_normalize,
    nodes.PackedMatMul: packed.select_packed_matmul,
    nodes.Pad: movement.select_pad,
    nodes.Reduce: reductions.select_reduce,
    nodes.Softmax: reductions.select_softmax,
    serial.Recurrence: serial_selection.select_recurrence,
    serial.Scan: serial_selection.select_scan,
    serial.Scatter: serial_selection.select_scatter,
    serial.Top: serial_selection.select_top,
}
_CPU: Selectors = _SHARED | {
    nodes.Attention: cpu_attention.select_attention,
    nodes.Conv: cpu_windows.select_conv,
    nodes.MatMul: cpu_products.select_matmul,
    nodes.Pool: cpu_windows.select_pool,
}
_GPU: Selectors = _SHARED | {
    nodes.Attention: gpu_attention.select_attention,
    nodes.Conv: gpu_windows.select_conv,
    nodes.MatMul: gpu_products.select_matmul,
    nodes.Pool: gpu_windows.select_pool,
}


def select_kernel(steps: Steps, node: nodes.Node, *operands: Formula) -> Formula:
    enter_layer(node)
    selectors = _GPU if isinstance(steps.target, GpuTarget) else _CPU
    return selectors[type(node)](steps, node, *operands)
