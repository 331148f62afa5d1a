"""Assembles a plan from a graph's steps: compiles each distinct kernel once, and lays out the weights and arena."""

from collections.abc import Hashable, Iterator

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.dtypes import DType
from tilework.core.progress import Progress, silent
from tilework.core.symbolic import Shape, Symbolic
from tilework.core.target import Target
from tilework.engine.arithmetic import Arithmetic
from tilework.engine.formulas import Storage
from tilework.engine.fusion import fuse
from tilework.engine.memory import ALIGNMENT, plan_memory
from tilework.engine.operands import Call, Parameters
from tilework.engine.plan import Compiled, Plan
from tilework.engine.steps import Step
from tilework.engine.work import work
from tilework.graph.graph import Graph
from tilework.graph.nodes import DRAW, Node
from tilework.graph.passes import optimize
from tilework.language.jit import trace
from tilework.runtime import dump
from tilework.runtime.backend import ARENA, FIRST_TENSOR, NO_BASE, WEIGHTS, Backend
from tilework.tile import ir


def activation_type(target: Target) -> DType:
    return dtypes.int8 if target.byte_dot == "sdot" else dtypes.uint8


def compile_graph(graph: Graph, backend: Backend, progress: Progress = silent) -> Compiled:
    progress("optimizing the graph", 0, 1)
    return assemble(optimize(graph, activations=activation_type(backend.target)), backend, progress)


def assemble(graph: Graph, backend: Backend, progress: Progress = silent) -> Compiled:
    steps, inputs, outputs, _ = fuse(graph, backend.target)
    dump.write("steps.txt", lambda: "".join(f"{s.kernel!r} {s.grid} {', '.join(s.origin)}\n" for s in steps))
    calls = [Call(step.arguments) for step in steps]
    binaries, kernels = _compile_kernels(steps, calls, backend, progress)

    arithmetic = Arithmetic()
    uses = [[storage for storage, _ in call.pointers] for call in calls]
    in_arena, arena_size = plan_memory(uses, arithmetic)
    weights, in_weights = _place_weights(uses, backend)
    homes = {storage: (ARENA, offset) for storage, offset in in_arena.items()}
    homes |= {storage: (WEIGHTS, arithmetic.size(offset)) for storage, offset in in_weights.items()}
    homes |= {storage: (base, arithmetic.size(0)) for base, storage in enumerate(inputs + outputs, FIRST_TENSOR)}

    words: list[tuple[int, int]] = []
    for step, call, (_, sizes) in zip(steps, calls, kernels, strict=True):
        words += [(NO_BASE, arithmetic.size(size)) for size in (*_full_grid(step), step.cost)]
        for storage, offset in call.pointers:
            base, start = homes[storage]
            words.append((base, arithmetic.apply("add", start, arithmetic.size(offset))))
        words += [(NO_BASE, arithmetic.size(size)) for size in sizes]

    plan = Plan(
        inputs=[_declaration(graph, x.name, x) for x in graph.inputs if x.name != DRAW],
        outputs=[_declaration(graph, name, x) for name, x in graph.outputs.items()],
        draws=any(x.name == DRAW for x in graph.inputs),
        dimensions=arithmetic.dimensions,
        arithmetic=arithmetic.instructions,
        assumptions=[(arithmetic.size(each.value), each.exact, each.guessed) for each in graph.assumptions],
        output_shapes=[list(map(arithmetic.size, x.shape)) for x in graph.outputs.values()],
        arena_size=arena_size,
        size_tensors=[
            (at, list(map(arithmetic.size, x.data.flat))) for x, at in in_arena.items() if x.data is not None
        ],
        launches=[
            (binary, len(call.pointers) + len(sizes)) for call, (binary, sizes) in zip(calls, kernels, strict=True)
        ],
        origins=[list(step.origin) for step in steps],
        kernels=[step.name for step in steps],
        work=[list(map(arithmetic.size, work(step))) for step in steps],
        index_limits=[None if step.index_limit is None else arithmetic.size(step.index_limit) for step in steps],
        index_names=[step.index_name for step in steps],
        words=[word for _, word in words],
        bases=[base for base, _ in words],
    )
    return Compiled(plan, binaries, weights)


def _full_grid(step: Step) -> Shape:
    return (*step.grid, *[1] * (ir.GRID_AXES - len(step.grid)))


def _declaration(graph: Graph, name: str, x: Node) -> tuple[str, str, list[int | str]]:
    return name, graph.types.get(name, x.dtype).name, [size if isinstance(size, int) else str(size) for size in x.shape]


def _compile_kernels(
    steps: list[Step], calls: list[Call], backend: Backend, progress: Progress
) -> tuple[list[bytes], list[tuple[int, list[Symbolic]]]]:
    """The distinct binaries, and for each step its binary and the sizes that follow its pointers."""
    keys: list[Hashable] = [(step.kernel, call.key, step.grid) for step, call in zip(steps, calls, strict=True)]
    distinct = dict(zip(keys, zip(steps, calls, strict=True), strict=True))
    sizes: list[list[Symbolic]] = []

    def traced() -> Iterator[ir.Function]:
        for step, call in distinct.values():
            progress("compiling kernels", len(sizes), len(distinct))
            parameters = Parameters(call)
            yield trace(step.kernel, parameters.declare, [n if isinstance(n, int) else None for n in _full_grid(step)])
            sizes.append(list(parameters.sizes))

    binaries: dict[bytes, int] = {}
    numbers = [binaries.setdefault(binary, len(binaries)) for binary in backend.compile_all(traced(), len(distinct))]
    kernels = dict(zip(distinct, zip(numbers, sizes, strict=True), strict=True))
    progress("compiling kernels", len(distinct), len(distinct))
    return list(binaries), [kernels[key] for key in keys]


def _place_weights(uses: list[list[Storage]], backend: Backend) -> tuple[np.ndarray, dict[Storage, int]]:
    """In the order of first use, so that a run reads them as one stream."""
    offsets, end = {}, 0
    for storage in dict.fromkeys(storage for touched in uses for storage in touched if storage.kind == "constant"):
        offsets[storage] = end
        end += symbolic.evaluate(symbolic.round_up(storage.size, ALIGNMENT), {})
    weights = backend.host_memory(end)
    for storage, offset in offsets.items():
        data = np.asarray(storage.data)
        weights[offset : offset + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
    return weights, offsets
