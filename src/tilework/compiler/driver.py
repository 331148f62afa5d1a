"""The compiler's driver: imports a model, and compiles its graphs. A start from the cache never imports this."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilework.compiler.control_code import lower_function
from tilework.compiler.pipeline import Compilation, OnPacked
from tilework.compiler.plugins import bindings_of, misfit, operators_of
from tilework.compiler.printer import StagePrinter
from tilework.compiler.untuned import compile_what_fits, report_best_configs
from tilework.core.errors import InputError, ModelError
from tilework.core.options import CompileOptions, States
from tilework.core.target import Target
from tilework.executor.model_source import ModelSource
from tilework.executor.signature import TensorInfo
from tilework.graph.digest import graph_digest
from tilework.graph.graph import Graph
from tilework.graph.regions import Function
from tilework.graph.states import function_with_states, with_states
from tilework.importer import models
from tilework.importer.declared_types import Declaration
from tilework.importer.loading import ModelFile
from tilework.importer.node_names import check_node_names
from tilework.importer.regions.cases import Cases, Observation
from tilework.importer.scopes import Scope
from tilework.runtime.backend import Backend
from tilework.runtime.plan import Declared, Plan
from tilework.system.progress import Progress


@dataclass(frozen=True)
class ImportedFunction:
    """A model with control flow, host operators or sizes from data, in the graph IR."""

    function: Function
    inputs: list[Declared]
    outputs: list[Declared]
    cases: dict[str, list[Any]]
    files: tuple[Path, ...]  # the external data that it was read from
    uses_custom_operators: bool

    @staticmethod
    def of(scope: Scope, inputs: list[Declaration], cases: Cases, states: States = ()) -> "ImportedFunction":
        function, file = function_with_states(models.import_function(scope, inputs, cases), states), scope.file
        declared = (list(map(_declared, side)) for side in (inputs, models.declared_outputs(scope)))
        return ImportedFunction(
            function,
            next(declared),
            next(declared),
            cases.current,
            tuple(file.external.files),
            file.uses_custom_operators,
        )

    def lower(self, dump: Path | None) -> tuple[Plan, dict[str, Graph]]:
        """Make the plan's instructions. Also returns the graph of each block that they call, by the block's name."""
        graphs, printer = dict[str, Graph](), StagePrinter(dump)

        def block_name(graph: Graph) -> str:
            graphs[name := graph_digest(graph)[:24]] = replace(graph, files=self.files)
            return name

        printer.function("0-regions", self.function)
        plan = lower_function(self.function, self.inputs, self.outputs, self.cases, block_name)
        printer.instructions("9-plan", plan)
        return plan, graphs


def _declared(x: Declaration) -> Declared:
    return (
        x.name,
        None if x.dtype is None else x.dtype.name,
        None if x.shape is None else list(x.shape),
        x.kind,
        x.optional,
        None if x.key_dtype is None else x.key_dtype.name,
    )


def declared_inputs(source: ModelSource, options: CompileOptions) -> tuple[TensorInfo, ...]:
    """List a model's inputs as its file declares them, without importing any node."""
    declared = models.declared_inputs(source.content, options.shapes, options.fed, operators=operators_of(options))
    return tuple(TensorInfo(*each) for each in declared)


def check_nodes_exist(source: ModelSource, options: CompileOptions, names: Sequence[str], hint: str = "") -> None:
    """Raise `InputError`, which ends with `hint`, for a name that none of the model's ONNX nodes has."""
    if names:
        graph = ModelFile(source.content, operators=operators_of(options), complete=False).model.graph
        try:
            check_node_names(graph, names)
        except InputError as error:
            raise InputError(f"{error}\n{hint}".rstrip()) from None


def read_model(
    source: ModelSource,
    options: CompileOptions,
    target: Target,
    cases: Mapping[str, list[Any]],
    must_serve: Mapping[str, int] | None = None,
) -> Graph | ImportedFunction:
    """Import a model as one graph, or else as a function, with the `cases` that earlier runs have called for.

    If the graph cannot take the sizes `must_serve`, that is reported before anything is compiled.
    """
    operators = operators_of(options)
    check_nodes_exist(source, options, options.precision.kept)
    bound = [each.node for each in bindings_of(options, target)]
    check_nodes_exist(source, options, bound, "hint: a plugin binds that node, so it may be meant for another model")
    read = functools.partial(
        models.import_model,
        source.content,
        outputs=options.outputs,
        fed=options.fed,
        declared=options.declared,
        operators=operators,
        states=options.states,
    )
    if must_serve:
        with contextlib.suppress(models.NeedsRegions):
            read(shapes={**options.shapes, **must_serve})
    try:
        graph = read(shapes=options.shapes, example=options.example)
    except models.NeedsRegions as needs:
        scope, inputs = needs.scope, needs.inputs
    else:
        if options.example and not all(each.holds(options.example) for each in graph.guards):
            raise ModelError("these sizes fail a shape guard")  # so a plan for them would be compiled in vain
        return with_states(graph, dict(options.states))
    return ImportedFunction.of(scope, inputs, Cases(cases), options.states)


def read_function_again(
    source: ModelSource, options: CompileOptions, cases: Mapping[str, list[Any]], seen: Observation, may_forget: bool
) -> ImportedFunction:
    """Import a model that is not one graph again, with one more case: for what a run has `seen` where it missed."""
    scope, inputs = models.open_model(
        source.content,
        options.shapes,
        options.outputs,
        options.fed,
        options.declared,
        operators_of(options),
        options.states,
    )
    return ImportedFunction.of(scope, inputs, Cases(cases, seen, may_forget), options.states)


def compile_plan(
    graph: Graph,
    backend: Backend,
    options: CompileOptions,
    progress: Progress,
    is_whole_model: bool,
    on_packed: OnPacked | None = None,
) -> Compilation:
    """Compile one of a model's graphs, and refuse a plugin that does not fit it.

    The graph of the whole model must follow every binding. Any other, such as a branch or one for special sizes,
    must use the replaced kernels of the nodes that it computes. It may pass over a tuning, which is only about speed.
    """
    graph = replace(graph, precision=options.precision)
    compilation = compile_what_fits(graph, backend, options, progress, on_packed)
    computed = {name for launch in compilation.launches for name in launch.origin}
    is_whole_model &= 0 not in options.shapes.values()  # an empty tensor needs no kernel
    for binding, reason in compilation.bound.misfits.items():
        if is_whole_model or (binding.kernels and binding.node in computed):
            raise misfit(binding, reason)
    report_best_configs(compilation, options.tunings)
    return compilation
