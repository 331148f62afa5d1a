"""Finds the launches of `@autotune` kernels that a plan has yet to tune, and compiles a graph that has such."""

from dataclasses import replace

from tilework.compiler.pipeline import Compilation, OnPacked, compile_graph
from tilework.compiler.selection import Choice, layer_key
from tilework.compiler.selection.custom import is_autotuned_method
from tilework.core.errors import CompileError, DeviceError
from tilework.core.options import CompileOptions, Tunings
from tilework.graph.graph import Graph
from tilework.graph.nodes import Custom
from tilework.runtime.backend import Backend
from tilework.system.forks import lazy_imports
from tilework.system.progress import Progress


def compile_what_fits(
    graph: Graph, backend: Backend, options: CompileOptions, progress: Progress, on_packed: OnPacked | None = None
) -> Compilation:
    """Compile a graph, passing over the configurations of untuned kernels that the back end refuses."""
    try:
        return compile_graph(graph, backend, options, progress, on_packed=on_packed)
    except (CompileError, DeviceError):
        launches = [x for x in graph.nodes() if isinstance(x, Custom) and len(x.launch.traces) > 1]
        if not (launches := [x for x in launches if layer_key(x) not in options.tunings]):
            raise
    with lazy_imports():
        from tilework.compiler.tuning.first_run import first_that_compile

    tunings = {**options.tunings, **first_that_compile(launches, backend)}
    return compile_graph(graph, backend, replace(options, tunings=tunings), progress, on_packed=on_packed)


def untuned_choices(compilation: Compilation, records: Tunings) -> list[Choice]:
    """The launches of `@autotune` kernels whose configuration neither a tuning record nor a binding has chosen."""
    return [each for each in _autotuned_choices(compilation) if _awaits_tuning(each, records)]


def _autotuned_choices(compilation: Compilation) -> list[Choice]:
    launches = compilation.launches if compilation.graph.uses_custom_operators else ()
    return [each.choice for each in launches if each.choice and is_autotuned_method(each.choice.method)]


def _awaits_tuning(choice: Choice, records: Tunings) -> bool:
    return len(choice.candidates) > 1 and not choice.binding and layer_key(choice.node) not in records


def portable(options: CompileOptions) -> CompileOptions:
    """Adapt the options to another CPU level, by dropping the tuning records of the library's kernels.

    Users' kernels keep theirs, since they have no cost model.
    """
    return replace(options, tunings={key: x for key, x in options.tunings.items() if is_autotuned_method(x.method)})


def report_best_configs(compilation: Compilation, records: Tunings) -> None:
    """Set `best_config` on each `@autotune` kernel whose configuration is decided."""
    for choice in _autotuned_choices(compilation):
        assert isinstance(choice.node, Custom)
        launch = choice.node.launch
        if not _awaits_tuning(choice, records):
            launch.autotuner.best_config = launch.user_config(choice.config)
