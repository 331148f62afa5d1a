"""A plan in words, for `tilework inspect`."""

from dataclasses import dataclass

from tilework.core.target import Target
from tilework.engine.formulas import Formula, Job
from tilework.engine.fusion import fuse
from tilework.engine.signature import shape_text
from tilework.engine.steps import Step
from tilework.engine.tuning.choices import Winners, following
from tilework.graph.graph import Graph, Refusal
from tilework.kernels import movement

_INT8_RULES = ("integer_product", "integer_bias", "raw_product")


@dataclass(frozen=True)
class StepDescription:
    kernel: str
    computes_in: str
    stores: str
    layout: str
    nodes: list[str]


@dataclass(frozen=True)
class PlanDescription:
    steps: list[StepDescription]
    not_fused: list[Refusal]
    not_int8: list[Refusal]
    not_winograd: list[Refusal]
    precision: list[Refusal]  # what a 16-bit precision kept in float32, or saturated


def describe(optimized: Graph, target: Target, winners: Winners) -> PlanDescription:
    with following(winners):
        steps, _, _, unfused = fuse(optimized, target)
    refusals = [each for each in dict.fromkeys([*optimized.refusals, *unfused]) if each.origin]
    return PlanDescription(
        list(map(_step, steps)),
        [each for each in refusals if each.rule not in (*_INT8_RULES, "winograd", "precision")],
        [each for each in refusals if each.rule in _INT8_RULES],
        [each for each in refusals if each.rule == "winograd"],
        [each for each in refusals if each.rule == "precision"],
    )


def _step(step: Step) -> StepDescription:
    epilogue, destination, _ = step.arguments["out"]
    sums = [leaf.dtype for leaf in epilogue.leaves if isinstance(leaf.source, Job)] if epilogue else []
    is_packed = any(getattr(value, "packed", False) for value in step.arguments.values())
    computes_in = "int8" if is_packed else (sums[0] if sums else destination.dtype).name
    kernel = "elementwise" if step.kernel is movement.copy and step.arguments["x"].operations else step.name
    return StepDescription(kernel, computes_in, destination.dtype.name, _layout(destination), list(step.origin))


def _layout(destination: Formula) -> str:
    """The sizes as the kernel walks them. Unless strides are given, the last is innermost in memory."""
    layout = destination.leaves[0].layout
    if layout.is_row_major(destination.shape):
        return shape_text([str(size) for size in destination.shape if size != 1])
    sizes, strides = ([str(mode[side]) for mode in layout.modes] for side in (0, 1))
    return f"{shape_text(sizes)} by strides {shape_text(strides)}"
