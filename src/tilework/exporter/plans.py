"""Finds every plan that an export needs, since it cannot compile later, and refuses those that need Python."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from tilework.api.compile import ReportingModel
from tilework.compiler.pipeline import Compilation
from tilework.compiler.untuned import untuned_choices
from tilework.core import dtypes, symbolic
from tilework.core.errors import InputError, ModelError
from tilework.executor.dispatch import Dispatcher
from tilework.executor.executable import BlockExecutable, Executable
from tilework.executor.feeds import ordered_arrays
from tilework.executor.loaded_block import LoadedBlock
from tilework.executor.signature import TensorInfo, disagreement
from tilework.graph.graph import ShapeGuard
from tilework.runtime.plan import HostCall, Op, Plan
from tilework.system.stored_types import dtype_named

Feeds = Mapping[str, Any]
_MOST_PASSES = 16  # over the samples; only a model whose cases depend on random numbers can need more
_TYPICAL_SIZES = (128, 224, 16, 1024)
_JUMPS = (Op.JUMP, Op.JUMP_IF_OUTSIDE, Op.JUMP_IF_AT_LEAST, Op.CALL, Op.COMPARE)


@dataclass(frozen=True)
class ExportedPlan:
    """A plan, with each block's graph, options and code for the processor that has run the samples."""

    plan: Plan
    blocks: Sequence[Compilation]
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]

    def conditions(self, blocks: Iterable[int]) -> list[str]:
        """The shape guards of some blocks, as text."""
        return list(dict.fromkeys(_condition(guard) for at in blocks for guard in self.blocks[at].graph.guards))


class _Block(LoadedBlock):
    """A block that keeps its compilation."""

    def __init__(self, compilation: Compilation, threads: int | None) -> None:
        super().__init__(compilation.compiled, compilation.backend, threads)
        self.compilation = compilation


def find_plans(
    compile_model: Callable[..., ReportingModel], samples: Callable[[Sequence[TensorInfo]], Iterable[Feeds]]
) -> tuple[list[ExportedPlan], list[Any] | None]:
    """Compile a model, and whatever else its samples need. Returns the plans, and the arrays of the first sample.

    `compile_model` takes an observer. With one, it ignores the cache's plans, which have the cases of earlier runs.
    """
    dispatcher = compile_model(observer=_Block)._open()[0]
    _check_ports(dispatcher)
    requests = [_arrays(dispatcher, feeds, number) for number, feeds in enumerate(samples(dispatcher.inputs))]
    plans = _plans_for(dispatcher, requests)
    if requests and any(untuned_choices(x, x.options.tunings) for plan in plans for x in plan.blocks):
        model = compile_model()  # its first runs tune, and leave their records for the next compile
        for arrays in requests:
            model.run({info.name: x for info, x in zip(model.inputs, arrays, strict=True)})
        plans = _plans_for(compile_model(observer=_Block)._open()[0], requests)
    _check_plans(plans)
    return plans, requests[0] if requests else None


def common_outputs(plans: Sequence[ExportedPlan]) -> list[TensorInfo]:
    """Describe the outputs by what is true in every plan, since a variant may give one another size or rank."""
    first, *others = (each for each in plans if each.plan.results or not each.plan.outputs)
    outputs = list(first.outputs)
    for other in others:
        # A variant has numbers, or other names, for some of the named dimensions.
        axes = [
            zip(a.shape or (), b.shape or (), strict=False) for a, b in zip(first.inputs, other.inputs, strict=True)
        ]
        sizes = dict(reversed([pair for each in axes for pair in each]))
        for at, (ours, theirs) in enumerate(zip(outputs, other.outputs, strict=True)):
            shape = None
            if ours.shape is not None and theirs.shape is not None and len(ours.shape) == len(theirs.shape):
                shape = tuple(a if sizes.get(a, a) == b else "?" for a, b in zip(ours.shape, theirs.shape, strict=True))
            outputs[at] = replace(ours, shape=shape)
    return outputs


def _arrays(dispatcher: Dispatcher, feeds: Feeds, number: int) -> list[Any]:
    with _in_sample(number):
        return [x.copy() for x in ordered_arrays(dispatcher.inputs, feeds, lambda _: None)]  # the caller may reuse them


@contextlib.contextmanager
def _in_sample(number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"sample {number}: {error}") from None


def _plans_for(dispatcher: Dispatcher, requests: Sequence[list[Any]]) -> list[ExportedPlan]:
    """Run the requests until none compiles anything more. One pass is not enough, as a case replaces a prediction."""
    served = []
    for number, arrays in enumerate(requests):
        with _in_sample(number):
            executable, bound = dispatcher.plan_for(arrays)
            # Where Python would drop a scalar's needless axes, the library would refuse this very sample.
            if difference := disagreement(executable.inputs, [x.shape for x in arrays]):
                raise InputError(f"{difference}, and an export of this model can take it only so, with no axes")
            served.append((executable, bound, arrays))
    # The dispatcher keeps only its latest variants, so they are collected as they are made.
    executables = list(
        dict.fromkeys([dispatcher.general, *(each for each, *_ in served), *_typical_variants(dispatcher)])
    )
    for _ in range(_MOST_PASSES):
        before = [each.loaded for each in executables]
        for number, (executable, bound, arrays) in enumerate(served):
            with _in_sample(number):
                executable.run(bound, arrays)
        if before == [each.loaded for each in executables]:
            break
    return list(map(_exported, executables))


def _exported(executable: Executable) -> ExportedPlan:
    plan, blocks = executable.loaded.plan, [cast(_Block, each).compilation for each in executable.loaded.blocks]
    # The model may leave an output's type open. A plan that cannot end has no results.
    types = {
        info.name: dtype_named(x.dtype) for info, x in zip(executable.outputs, plan.results, strict=False) if x.dtype
    }
    outputs = [replace(info, dtype=types.get(info.name, info.dtype)) for info in executable.outputs]
    return ExportedPlan(plan, blocks, executable.inputs, outputs)


def _typical_variants(dispatcher: Dispatcher) -> Iterator[Executable]:
    """Compile the variants for typical sizes and sizes of 1, where the model takes those and its general plan does not.

    Broadcasting between two dimensions is left to the samples, since there may be a variant for every pair.
    """
    if not isinstance(general := dispatcher.general, BlockExecutable):
        return
    names, guards = general.loaded.plan.dimensions, cast(_Block, general.loaded.blocks[0]).compilation.graph.guards
    choices, required = (
        [dict.fromkeys(names, size) for size in _TYPICAL_SIZES],
        [x for x in guards if not x.speculative],
    )
    typical = first_that_passes(required, choices)
    for sizes in (typical, *(typical | {name: 1} for name in names), dict.fromkeys(names, 1)):
        failed = [each for each in guards if not each.holds(sizes)]
        if failed and all(each.speculative or len(symbolic.symbols(each.value)) == 1 for each in failed):
            with contextlib.suppress(ModelError):
                yield dispatcher.variants.bind(sizes)[0]


def first_that_passes(guards: Sequence[ShapeGuard], choices: Sequence[dict[str, int]]) -> dict[str, int]:
    """The first sizes that pass these guards, or else the very first."""
    return next((sizes for sizes in choices if all(each.holds(sizes) for each in guards)), choices[0])


def _check_ports(dispatcher: Dispatcher) -> None:
    """Refuse an input or output that is not a tensor of numbers."""
    problems = []
    for side, infos in (("input", dispatcher.inputs), ("output", dispatcher.outputs)):
        for info in infos:
            if info.optional or info.kind != "tensor":
                problems.append(f"{side} {info.name!r} is {'optional' if info.optional else f'a {info.kind}'}")
            elif info.dtype is not None and info.dtype == dtypes.string:
                problems.append(f"{side} {info.name!r} holds strings")
            elif side == "input" and info.shape is None:
                problems.append(f"input {info.name!r} has no declared rank")
    if problems:
        _refuse(problems + _host_nodes(dispatcher.general.loaded.plan))


def _check_plans(plans: Sequence[ExportedPlan]) -> None:
    if problems := [problem for each in plans for problem in _host_nodes(each.plan)]:
        _refuse(problems)
    # What is left moves a host value, or makes one of a tensor.
    if nodes := [x.plan.nodes[call.node] for x in plans for call in x.plan.host_calls if not _is_failure(call)]:
        _refuse(f"{node} passes on a value whose type or rank may vary" for node in nodes)
    if not any(_can_end(each.plan) for each in plans):
        raise ModelError(
            "the model's code depends on values that only a run shows, so an export of it needs samples\n"
            "hint: give inputs of each kind that it will get"
        )


def _host_nodes(plan: Plan) -> list[str]:
    return [f"{plan.nodes[each.node]} runs in NumPy" for each in plan.host_calls if each.name and not _is_failure(each)]


def _is_failure(call: HostCall) -> bool:
    """Whether a host call only stops a run that has reached an invalid part of the model."""
    return call.operator == "Fail"


def _refuse(problems: Iterable[str]) -> None:
    listed = "".join(f"\n  {each}" for each in dict.fromkeys(problems))
    hint = "hint: to export the part before them, choose other outputs"
    raise ModelError(f"the model cannot be exported, since these need Python:{listed}\n{hint}")


def _can_end(plan: Plan) -> bool:
    """Whether some path through a plan's instructions misses nowhere."""
    seen, waiting = set[int](), [0]
    while waiting and (position := waiting.pop()) < len(plan.code):
        op, target, *_ = plan.code[position]
        if position not in seen and op not in (Op.MISS, Op.HOST):
            seen.add(position)
            waiting += [target] * (op in _JUMPS) + [position + 1] * (op != Op.JUMP)
    return position >= len(plan.code)


def _condition(guard: ShapeGuard) -> str:
    """Spell a guard without minus signs, as in `512 >= length`."""
    terms = symbolic.terms_of(guard.value).items()
    sides = (tuple((part, sign * factor) for part, factor in terms if sign * factor > 0) for sign in (1, -1))
    return (" == " if guard.exact else " >= ").join(repr(symbolic.Symbolic(side)) or "0" for side in sides)
