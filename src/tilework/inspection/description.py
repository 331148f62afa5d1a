"""Describes a plan, for `tilework inspect`. It only reads the compiler's records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.compiler.bindings import ELEMENTWISE
from tilework.compiler.expressions import Expr
from tilework.compiler.pipeline import Compilation
from tilework.compiler.scheduling import Launch
from tilework.compiler.work import multiplies_int8, work_of
from tilework.core import symbolic
from tilework.core.symbolic import Size
from tilework.core.target import CpuTarget, Target
from tilework.executor.signature import shape_text
from tilework.graph.graph import Refusal
from tilework.kernels import movement

_INT8_RULES = ("integer_matmul", "integer_bias", "byte_matmul")
# A GPU's kernels have no cost model, so their cost is a roofline: so many operations take as long as moving a byte.
_GPU_OPERATIONS_PER_BYTE = 16


@dataclass(frozen=True)
class StepDescription:
    """One launch, as `tilework inspect` shows it. The names of the fields are the keys of `tilework inspect --json`."""

    kernel: str
    computes_in: str
    stores: str
    layout: str
    nodes: list[str]
    method: str
    config: dict[str, Any]
    from_plugin: bool  # a plugin chose its configuration or supplies its kernel
    kernel_from_plugin: bool
    operations: int
    bytes: int
    cost: int  # cycles of one core on a CPU, and only relative on a GPU


@dataclass(frozen=True)
class PlanDescription:
    """A plan's steps, and the optimizations that were refused, by their kind."""

    steps: list[StepDescription]
    not_fused: list[Refusal]
    not_int8: list[Refusal]
    not_winograd: list[Refusal]
    precision: list[Refusal]  # what a 16-bit precision kept in float32, or saturated


def describe(compilation: Compilation, dimensions: Mapping[str, int] | None = None) -> PlanDescription:
    """Describe a plan, with its costs at these sizes, or else at typical ones."""
    refusals = [each for each in dict.fromkeys(compilation.refusals) if each.origin]
    launches = zip(compilation.launches, compilation.compiled.block.launches, strict=True)
    return PlanDescription(
        [_step(each, planned.origin, compilation.backend.target, dimensions) for each, planned in launches],
        [each for each in refusals if each.rule not in (*_INT8_RULES, "winograd", "precision")],
        [each for each in refusals if each.rule in _INT8_RULES],
        [each for each in refusals if each.rule == "winograd"],
        [each for each in refusals if each.rule == "precision"],
    )


def _step(launch: Launch, own: Sequence[str], target: Target, dimensions: Mapping[str, int] | None) -> StepDescription:
    """Describe a launch. `own` is the nodes that the profiler lists for it, without those that other steps compute."""

    def number(size: Size) -> int:
        return symbolic.typical(size) if dimensions is None else symbolic.evaluate(size, dimensions)

    choice, work = launch.choice, work_of(launch)
    operations, moved = number(work.operations), number(work.bytes_moved)
    is_arithmetic = launch.kernel is movement.copy and any(x.operations for x in launch.expressions)
    return StepDescription(
        kernel=ELEMENTWISE if is_arithmetic else launch.name,
        computes_in="int8" if multiplies_int8(launch) else launch.dtype.name,
        stores=" and ".join(x.dtype.name for x in launch.written),
        layout=" and ".join(map(_layout, launch.written)),
        nodes=[name for name in launch.origin if name in own],
        method=choice.method if choice else ELEMENTWISE,
        config=dict(choice.config) if choice else {},
        from_plugin=launch.is_replaced or bool(choice and choice.binding),
        kernel_from_plugin=launch.is_replaced,
        operations=operations,
        bytes=moved,
        cost=number(launch.cycles)
        if isinstance(target, CpuTarget)
        else max(operations // _GPU_OPERATIONS_PER_BYTE, moved),
    )


def _layout(destination: Expr) -> str:
    """The stored sizes, as the kernel walks them. Unless strides are given, the last is innermost in memory."""
    layout = destination.leaves[0].layout
    if layout.is_row_major(destination.shape):
        return shape_text([str(size) for size in destination.shape if size != 1])
    sizes, strides = ([str(mode[side]) for mode in layout.modes] for side in (0, 1))
    return f"{shape_text(sizes)} by strides {shape_text(strides)}"
