"""`tilework eject`: saves or prints the kernels of one node as a plugin."""

from collections.abc import Sequence
from pathlib import Path

import typer

from tilework.api.compile import compile_model, options_from_environment
from tilework.api.plugins import read_plugins
from tilework.cli.tensors.feeds import InputRequest
from tilework.cli.terminal import note, progress_bar, say
from tilework.compiler.driver import check_nodes_exist
from tilework.compiler.plugins import operators_of
from tilework.core.errors import InputError
from tilework.core.options import CompileOptions
from tilework.executor.model_source import ModelSource
from tilework.importer.loading import ModelFile
from tilework.importer.node_names import every_graph, node_name
from tilework.inspection.eject import LISTING_HINT, eject, plugin_source
from tilework.inspection.observed import Observer
from tilework.system.files import check_destination, save_text

_UNSAVED = "FILE.py"  # stands for the file's name in a plugin that is printed


def eject_node(
    path: Path,
    node: str,
    request: InputRequest,
    destination: Path | None,
    device: str,
    precision: str | None,
    plugins: Sequence[Path],
) -> None:
    if destination:
        check_destination(destination, [path, *(file.path for file in request.files)])
        if destination.suffix != ".py":
            raise InputError(f"a plugin is a Python file, so --save takes a name that ends in .py, not {destination}")
    source, files, seen = ModelSource.of(path), read_plugins(plugins), Observer()
    check_nodes_exist(source, options_from_environment(plugins=files), [node], LISTING_HINT)
    with progress_bar() as progress:
        model = compile_model(
            source, device=device, precision=precision, plugins=files, progress=progress, observer=seen
        )
    if model.is_one_plan:
        if request.files or request.dimensions:
            note("The kernel comes from the model's general plan, so the inputs play no part.")
    elif request.files or request.dimensions or not _computes(seen, node):  # some blocks are compiled only for a run
        with request.explaining_failure():
            model.run(request.feeds(model.inputs))
    plans = [each.compilation for each in sorted(seen.plans, key=lambda each: not each.runs)]
    ejected = eject(node, plans, model.host_nodes, not model.is_one_plan)
    if ejected.anchor != node:
        note(f"{node} is fused into the kernel of {ejected.anchor}, so the plugin binds that node.")
    if (count := _nodes_named(ejected.anchor, source, plans[0].options)) > 1:
        note(f"{count} nodes are named {ejected.anchor}, and the plugin binds them all. Rename one to edit it alone.")

    options = ["--device", device] * (device != "cpu") + (["--precision", precision] if precision else [])
    options += [word for each in plugins for word in ("--plugin", str(each))]
    text = plugin_source(ejected, str(path), str(destination or _UNSAVED), model.device_name, options)
    if destination is None:
        typer.echo(text.encode(), nl=False)  # as bytes, since Python source is UTF-8 whatever the terminal takes
        return
    if not destination.exists():
        save_text(destination, text)
    elif not destination.is_file() or destination.read_bytes() != text.encode():
        raise InputError(f"{destination} exists, and may hold your edits\nhint: remove it, or choose another name")
    say(f"Saved {' and '.join(ejected.kernel_names)} of {ejected.anchor} to {destination}")


def _nodes_named(name: str, source: ModelSource, options: CompileOptions) -> int:
    graph = ModelFile(source.content, operators=operators_of(options)).model.graph
    return sum(node_name(node) == name for each in every_graph(graph) for node in each.node)


def _computes(seen: Observer, node: str) -> bool:
    return any(node in launch.origin for plan in seen.plans for launch in plan.compilation.launches)
