"""Gets each block of a model from the cache, or else from the compiler, which is imported only then."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tilework.backends.cpu.backend import CpuBackend
from tilework.backends.cpu.targets import level_target, levels_within
from tilework.core.options import CompileOptions, Tunings
from tilework.core.target import GpuTarget
from tilework.executor import plan_cache
from tilework.executor.contexts import Trimmer
from tilework.executor.loaded_block import LoadedBlock
from tilework.executor.model_source import ModelSource
from tilework.executor.weights import WeightStore
from tilework.runtime import cache
from tilework.runtime.backend import Backend
from tilework.runtime.block import CompiledBlock
from tilework.runtime.seeds import SeedSeries
from tilework.runtime.tuning_records import TuningRecords
from tilework.system.forks import lazy_imports
from tilework.system.logs import logged_compile
from tilework.system.progress import Progress, silent

if TYPE_CHECKING:
    from tilework.compiler.pipeline import Compilation
    from tilework.graph.graph import Graph

# Loads a block from its compilation and a cap on threads, for a tool that reads the compiler's records.
Observer = Callable[["Compilation", int | None], LoadedBlock]


@dataclass(frozen=True)
class BlockProvider:
    """Supplies the blocks of one model under one set of options."""

    source: ModelSource
    options: CompileOptions
    backend: Backend
    threads: int | None
    tuning_records: TuningRecords
    observer: Observer | None = None  # with one, every block is compiled anew and none is cached
    warm: tuple[str, ...] = ()  # CPU levels; every block is compiled anew, and for each of these too
    is_first: bool = True  # it makes the model's first plan, and not one that a request has asked for
    made_at: int = field(default_factory=time.time_ns)
    trimmer: Trimmer = field(default_factory=Trimmer)
    weights: WeightStore = field(default_factory=WeightStore)
    seeds: SeedSeries = field(default_factory=SeedSeries)

    def key(self, part: str | None, level: str | None = None) -> str:
        """A block's name in the cache. `part` tells it from the others of its plan, and is None for a whole model.

        A level's key leaves out the cache sizes and the tuning of the machine that it was warmed on.
        """
        machine = level or (self.backend.target, sorted(self.options.tunings.items()))
        return cache.key("plan", self.source.digest, self.options.fingerprint, part, machine)

    def load(self, part: str | None) -> LoadedBlock | None:
        """Load a block from the cache: this machine's own, or else one prebuilt for a CPU level that it can run."""
        if self.options.dump or self.observer or self.warm:
            return None
        for level in (None, *self._usable_cpu_levels()):
            if compiled := plan_cache.load_block(self.key(part, level), self.source, self.backend):
                return self._loaded(compiled)
        return None

    def _usable_cpu_levels(self) -> list[str]:
        """The CPU levels whose prebuilt plans this machine may load, best first. Empty once the model is tuned here."""
        target = self.backend.target
        return [] if self.options.tunings or isinstance(target, GpuTarget) else levels_within(target)[::-1]

    def is_cacheable(self, uses_custom_operators: bool) -> bool:
        """Whether code may be cached: its key must change whenever the user's code in it does.

        The key holds the text of the plugins, and no other code of the user's.
        """
        may_use_process_operators = uses_custom_operators and self.options.operators
        return not may_use_process_operators and all(each.is_self_contained for each in self.options.plugins)

    def compile(self, graph: "Graph", part: str | None, progress: Progress) -> LoadedBlock:
        """Compile a graph into the cache. A block that has yet to tune a user's kernel is left out until it has."""
        with lazy_imports():
            from tilework.compiler import driver
            from tilework.compiler.untuned import portable, untuned_choices

        options, is_whole_model = self.options, self.is_first and part is None and self.options.outputs is None
        if options.dump and not (self.is_first and part is None):
            name = f"block-{part}"[:14] if part else f"plan-{self.key(None)[:8]}"
            options = replace(options, dump=options.dump / name)
        provenance = plan_cache.Provenance(self.source, graph.files, self.made_at)
        is_stored = self.is_cacheable(graph.uses_custom_operators) and not self.observer
        for level in (*self.warm, None):
            backend = CpuBackend(level_target(level)) if level else self.backend
            own = portable(options) if level else options
            with contextlib.closing(plan_cache.BlockWriter(self.key(part, level), provenance)) as writer:
                on_packed = writer.begin if is_stored else None
                compilation = driver.compile_plan(graph, backend, own, progress, is_whole_model, on_packed)
                if not (untuned := untuned_choices(compilation, own.tunings)):
                    writer.finish(compilation.compiled)
        if self.observer:
            return self.observer(compilation, self.threads)
        if not untuned:
            return self._loaded(compilation.compiled)
        with lazy_imports():
            from tilework.compiler.tuning.first_run import SelfTuningBlock, Untuned

        def recompile(found: Tunings) -> LoadedBlock:
            tuned = replace(self.options, tunings={**self.options.tunings, **found})
            with logged_compile(self.source.label, "its first run has tuned an @autotune kernel"):
                return replace(self, options=tuned).compile(graph, part, silent)

        work = Untuned(compilation, untuned, self.threads, self.tuning_records, recompile)
        return SelfTuningBlock(self._loaded(compilation.compiled), work)

    def _loaded(self, compiled: CompiledBlock) -> LoadedBlock:
        return LoadedBlock(compiled, self.backend, self.threads, self.trimmer, self.weights)
