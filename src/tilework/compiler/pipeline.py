"""The compiler's stages, in order. docs/architecture.md follows a convolution and an attention through them."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilework.compiler.bindings import still_fit
from tilework.compiler.codegen import generate_code
from tilework.compiler.fusion import fuse
from tilework.compiler.memory_plan import plan_memory
from tilework.compiler.packing import Packing, pack_weights
from tilework.compiler.plan_builder import build_block
from tilework.compiler.plugins import BindingOutcomes, bindings_of, replace_kernels
from tilework.compiler.printer import StagePrinter
from tilework.compiler.scheduling import Launch, schedule_launches
from tilework.compiler.selection import Registry, select_kernels
from tilework.core.options import CompileOptions
from tilework.graph.graph import Graph, Refusal
from tilework.graph.passes import optimize
from tilework.runtime.backend import Backend
from tilework.runtime.block import CompiledBlock
from tilework.system.background import in_background
from tilework.system.progress import Progress, silent

OnPacked = Callable[[np.ndarray], None]  # is given the packed weights, perhaps in a thread while kernels compile
_PACKED_IN_BACKGROUND = 8 << 20  # bytes; fewer take too little time to repay a thread


@dataclass(frozen=True)
class Compilation:
    """A compiled graph, with the records that `inspect`, `verify`, `tune` and `eject` read."""

    graph: Graph
    optimized: Graph
    backend: Backend
    options: CompileOptions
    launches: list[Launch]
    refusals: list[Refusal]  # of the passes and of every later stage
    bound: BindingOutcomes
    compiled: CompiledBlock


def compile_graph(
    graph: Graph,
    backend: Backend,
    options: CompileOptions,
    progress: Progress = silent,
    *,
    run_passes: bool = True,
    on_packed: OnPacked | None = None,
) -> Compilation:
    """Compile a graph to a plan. With `options.dump`, each stage's result is written there as soon as it is made."""
    target, bindings, dump = backend.target, bindings_of(options, backend.target), StagePrinter(options.dump)
    registry = Registry(target, options, bindings)
    progress("optimizing the graph", 0, 1)
    dump.graph("1-graph", graph)

    may_replace = functools.partial(still_fit, bindings)
    optimized = optimize(graph, activations=target.activation_type, may_replace=may_replace) if run_passes else graph
    dump.graph("2-passes", optimized)

    fusion = fuse(optimized)
    dump.fusion("3-fusion", fusion)

    selection = select_kernels(fusion, registry)
    dump.selection("4-selection", selection)

    schedule = schedule_launches(selection, target)
    schedule, bound = replace_kernels(schedule, bindings, registry.misfits)
    dump.schedule("5-schedule", schedule)

    uses = [launch.storages for launch in schedule.launches]
    weights = list(dict.fromkeys(x.weight for touched in uses for x in touched if x.weight))

    def pack(unwanted: threading.Event) -> Packing:
        packed = pack_weights(weights, backend.host_memory, unwanted)
        dump.packing("6-packing", packed)
        if on_packed:
            on_packed(packed.memory)
        return packed

    with in_background(pack, is_long=sum(x.nbytes for x in weights) > _PACKED_IN_BACKGROUND) as packing:
        memory = plan_memory(uses)
        dump.memory("7-memory", memory)

        code = generate_code(schedule.launches, backend, options.dump, progress)  # stage 8 dumps each kernel

        compiled = build_block(optimized, schedule, packing(), memory, code)
    dump.plan("9-plan", compiled.block)

    refusals = [*optimized.refusals, *fusion.refusals, *selection.refusals, *schedule.refusals]
    return Compilation(graph, optimized, backend, options, schedule.launches, refusals, bound, compiled)
