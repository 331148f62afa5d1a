"""`tilework.export`: from a model's source to a C library, with its header, weights, example and Python loader."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilework.api.compile import compile_model
from tilework.api.plugins import read_plugins
from tilework.api.sources import model_source
from tilework.backends.cpu import llvm
from tilework.backends.cpu.backend import ENTRY, CpuBackend
from tilework.backends.cpu.native.loading import object_code
from tilework.backends.cpu.targets import LEVELS, baseline_of, host_target, level_target, levels_within
from tilework.compiler import driver
from tilework.compiler.pipeline import Compilation
from tilework.compiler.untuned import portable
from tilework.core.errors import InputError
from tilework.core.target import CpuTarget
from tilework.executor.model_source import ModelSource
from tilework.executor.signature import TensorInfo
from tilework.exporter import folders, sources
from tilework.exporter.native import interface, linux
from tilework.exporter.objects import renamed
from tilework.exporter.plans import ExportedPlan, Feeds, common_outputs, find_plans
from tilework.exporter.tables import Tables
from tilework.exporter.toolchain import Toolchain
from tilework.exporter.weights import WeightsFile
from tilework.runtime.block import CompiledBlock
from tilework.runtime.tuning_records import TuningRecords
from tilework.system.progress import Progress, silent
from tilework.system.shortage import memory_errors

_DEFAULT_LEVELS = {"x86_64": ("avx2", "avx512", "avx512-vnni"), "aarch64": ("neon", "neon-dot")}
_LONGEST_NAME = 200  # characters, so that the files' names fit


def export(
    source: Any,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    cpu: str | Sequence[str] | None = None,
    samples: Iterable[Feeds] = (),
    precision: str | None = None,
    shapes: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    keep_float32: Sequence[str] = (),
    winograd: bool = True,
    plugins: Sequence[str | os.PathLike[str]] = (),
    example: Any = None,
) -> None:
    """Compile a model to a C library for Linux, which needs no Python, and write it in `folder`.

    The files are `NAME.h`, `libNAME.so`, `libNAME.a`, `NAME.weights`, `example.c` and the loader `NAME.py`. `name` also
    starts the library's symbols, and is by default the model file's. `cpu` lists the levels of TILEWORK_CPU to compile
    for, of which the library takes the best that its processor has. `samples` are dicts of inputs, as `Model.run` takes
    them. Whatever a first run on one would compile, such as code for a special size, is compiled now. The other
    arguments are those of `compile`.
    """
    if isinstance(samples, Mapping | str | bytes) or not isinstance(samples, Iterable):
        raise InputError("samples must be a list of dicts of inputs, as in [{'x': array}]")
    options = {"shapes": shapes, "outputs": outputs, "keep_float32": keep_float32, "winograd": winograd}
    export_model(source, folder, name, cpu, lambda _: samples, silent, precision, plugins, example, **options)


@dataclass(frozen=True)
class Report:
    """What the command line says of an export."""

    name: str
    levels: list[str]
    conditions: list[str]  # on the sizes, for the model's general code
    has_variants: bool  # for other sizes


@memory_errors()
def export_model(
    model: Any,
    destination: str | os.PathLike[str],
    name: str | None,
    cpu: str | Sequence[str] | None,
    samples: Callable[[Sequence[TensorInfo]], Iterable[Feeds]],
    progress: Progress,
    precision: str | None,
    plugins: Any,
    example: Any = None,
    **options: Any,
) -> Report:
    """Export a model as `export` does. `samples` takes the model's inputs, and `options` go to `compile_model`."""
    if not isinstance(destination, str | os.PathLike):
        raise InputError(f"folder must be a path, not {destination!r}")
    folder, name, levels = Path(destination), _checked_name(name, model), _checked_levels(cpu)
    folders.check_folder(folder, name)
    targets = {level: level_target(level, "linux") for level in reversed(levels)}
    baseline, host = baseline_of(targets[levels[0]]), host_target()
    toolchain = Toolchain.find(baseline.architecture, sys.platform == "linux" and baseline.triple == host.triple)
    # The samples run on one of the export's own levels if they can, which then needs no second compile.
    backend = CpuBackend(next((level_target(each) for each in targets if each in levels_within(host)), host))
    source, files = model_source(model, example), read_plugins(plugins)
    given = {"precision": precision, "plugins": files, "backend": backend, "progress": progress, **options}
    plans, sample = find_plans(functools.partial(compile_model, source, **given), samples)
    general = plans[0]
    inputs, outputs = general.inputs, common_outputs(plans)
    conditions = general.conditions(range(len(general.blocks)))
    with folders.staging(folder, folders.file_names(name)) as stage:
        with (stage / f"{name}.weights").open("wb") as file:
            tables = Tables(plans, WeightsFile(file, source.digest))
            for level, target in targets.items():
                tables.add_level(level, _level_compiler(source, precision, target, general, progress))
            module = tables.finish(inputs, outputs, baseline.triple)
        progress("linking", 0, 1)
        toolchain.link(name, _objects(name, tables.kernels, module, baseline, toolchain, stage), stage)
        header = sources.header(name, levels, inputs, outputs, conditions, len(plans) > 1)
        (stage / f"{name}.h").write_bytes(header.encode())
        (stage / "example.c").write_bytes(sources.example(name, inputs, general, sample).encode())
        (stage / f"{name}.py").write_bytes(sources.loader(name, baseline.architecture).encode())
    return Report(name, levels, conditions, len(plans) > 1)


def _checked_name(name: str | None, model: Any) -> str:
    if name is None:
        stem = Path(model).stem if isinstance(model, str | os.PathLike) else "model"
        name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")[: _LONGEST_NAME // 2]
        return name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > _LONGEST_NAME:
        raise InputError(f"a name must be a letter and then letters, digits or underscores, as in C, not {name!r}")
    return name


def _checked_levels(cpu: str | Sequence[str] | None) -> list[str]:
    """The levels that a user has named, the best last."""
    if cpu is None:
        return list(_DEFAULT_LEVELS[host_target().architecture])
    given = [cpu] if isinstance(cpu, str) or not isinstance(cpu, Iterable) else cpu
    names = " ".join(map(str, given)).lower().replace(",", " ").split()
    if not names or not set(names) <= set(LEVELS):
        raise InputError(f"the CPU levels must be some of {', '.join(LEVELS)}, not {cpu!r}")
    if len(families := sorted({LEVELS[each][0] for each in names})) > 1:
        raise InputError(f"one library cannot be for both {' and '.join(families)}\nhint: export to two folders")
    return [each for each in LEVELS if each in names]


def _level_compiler(
    source: ModelSource, precision: str | None, target: CpuTarget, general: ExportedPlan, progress: Progress
) -> Callable[[Compilation], CompiledBlock]:
    """Make the function that compiles a block for a level, as `compile` would with that level in TILEWORK_CPU."""
    backend = CpuBackend(target)

    def compile_block(done: Compilation) -> CompiledBlock:
        if done.backend.target == target:
            return done.compiled
        records = TuningRecords(source.digest, precision, done.options.winograd, target).load()
        options = replace(done.options, tunings={**portable(done.options).tunings, **records}, dump=None)
        is_whole_model = not general.plan.blocks and done is general.blocks[0] and options.outputs is None
        return driver.compile_plan(done.graph, backend, options, progress, is_whole_model).compiled

    return compile_block


def _objects(
    name: str, kernels: Mapping[str, bytes], tables: str, baseline: CpuTarget, toolchain: Toolchain, folder: Path
) -> dict[str, bytes]:
    """Return a library's object files by name. Each symbol that they define starts with the model's name."""
    public = {each.__name__: f"{name}_{suffix}" for suffix, each in interface.FUNCTIONS.items()}

    def prefixed(code: bytes, kernel: str = ENTRY) -> bytes:
        def new_name(symbol: str, is_defined: bool) -> str:
            own = kernel if symbol == ENTRY else symbol
            return public.get(own) or (f"{name}_{own}" if is_defined or own.startswith("tw_") else own)

        return renamed(code, new_name, set(public.values()))

    system = Path(linux.__file__).with_suffix(".c")
    return {
        "runtime.o": prefixed(object_code(list(interface.FUNCTIONS.values()), baseline)),
        "linux.o": prefixed(toolchain.compile(system, {"MESSAGE_BYTES": linux.MESSAGE_BYTES}, folder)),
        "tables.o": prefixed(llvm.object_code(tables, baseline)),
    } | {f"kernel{number}.o": prefixed(code, kernel) for number, (kernel, code) in enumerate(kernels.items())}
