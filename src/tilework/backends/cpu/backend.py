"""The CPU back end's entry points: compiling tile functions to object code, and running a table of launches."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilework.backends.cpu import llvm
from tilework.backends.cpu.native.loading import start_building
from tilework.backends.cpu.pool import POOL_ENTRIES, NativeKernel, StepList, pool
from tilework.backends.cpu.targets import host_target
from tilework.core.target import CpuTarget
from tilework.runtime import cache
from tilework.runtime.backend import (
    ARENA,
    WEIGHTS,
    Backend,
    Context,
    Destinations,
    LaunchTable,
    Processor,
    RunSetup,
    UntracedKernel,
    WeightPlace,
    fitting,
)
from tilework.runtime.driver import DrivenBlock, Driver
from tilework.runtime.dump import write as write_dump
from tilework.runtime.plan import Plan
from tilework.system import host
from tilework.system.forks import cached_property, lazy_imports

if TYPE_CHECKING:  # a start from the cache needs none of these
    from tilework.runtime.guards import LaunchGuards
    from tilework.tile import ir

ENTRY = "kernel"
_DRIVER_KERNELS, _POOL_KERNELS = 16, 4  # their native code takes as long to build as so many kernels
_HEADER = struct.Struct("<Q")  # a binary is the size of its scratch, then an object file


@dataclass(eq=False)
class CpuTable(LaunchTable):
    """A plan's launches, with their kernels linked into this process."""

    processor: Processor
    launches: Sequence[tuple[NativeKernel, int]]
    bases: np.ndarray
    weights: Sequence[WeightPlace]
    workers: int

    @cached_property
    def weight_addresses(self) -> np.ndarray:
        """For each argument whose base is `WEIGHTS`, the address that its offset counts from. The others have 0."""
        starts = {id(memory): memory for memory, _ in self.weights}
        starts = {key: memory.ctypes.data for key, memory in starts.items()}
        addresses = np.zeros(len(self.bases), np.int64)
        addresses[self.bases == WEIGHTS] = [starts[id(memory)] + shift for memory, shift in self.weights]
        return addresses

    def context(self) -> Context:
        return _Context(self)

    def guarded(self, guards: LaunchGuards) -> Callable[..., Any]:
        with lazy_imports():  # a model does not need it
            from tilework.backends.cpu.guarded import guarded_function

        return guarded_function(guards, lambda: StepList(self.launches, self.workers, self))


class _Context(Context):
    """The arena and scratch for one run at a time. A run is one native call over an array of arguments."""

    def __init__(self, table: CpuTable) -> None:
        self._table, self._steps = table, StepList(table.launches, table.workers, table)
        self._arena, self._arguments = np.empty(0, np.uint8), np.zeros(len(table.bases), np.int64)
        # Asking an array for its address takes microseconds, so those that stay the same are kept.
        self._own_addresses, self._arguments_address = [0, 0, 0], self._arguments.ctypes.data

    def run(
        self, setup: RunSetup, inputs: Sequence[Any], written: Sequence[int] = (), into: Destinations | None = None
    ) -> list[Any]:
        if len(self._arena) < setup.arena_size:
            # Pages that are never touched cost nothing, and room to spare keeps the ones that were.
            size = max(setup.arena_size, 2 * len(self._arena))
            self._arena = np.empty(0, np.uint8)  # the old one goes first, since the two may not fit together
            self._arena = host.allocate(size)
            self._own_addresses[ARENA] = self._arena.ctypes.data
        for offset, contents in setup.arena_contents:
            self._arena[offset : offset + contents.nbytes] = contents.view(np.uint8)
        outputs = []
        for at, (shape, dtype) in enumerate(setup.outputs):
            given = fitting(into.get(at), shape, dtype) if into else None
            outputs.append(np.empty(shape, dtype) if given is None or given.dtype != dtype else given)
        addresses = np.array(self._own_addresses + [x.ctypes.data for x in (*inputs, *outputs)], np.int64)
        np.add(setup.arguments, addresses[self._table.bases], self._arguments)
        self._arguments += self._table.weight_addresses
        self._steps.run_at(self._arguments_address, setup)
        return outputs


class CpuBackend(Backend):
    """Compiles and loads kernels for one `CpuTarget`."""

    target: CpuTarget

    in_place = True

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.description = f"{host.processor_name()} ({target.cpu})"

    def compile(self, function: ir.Function, dump: Path | None = None) -> bytes:
        return self.compile_all([UntracedKernel(lambda: function)], dump)[0]

    def compile_all(self, kernels: Sequence[UntracedKernel], dump: Path | None = None) -> list[bytes]:
        """Compile kernels or fetch them from the cache. LLVM runs in other processes while more are traced.

        A kernel's name in the cache is its fingerprint, or else the text of its tile IR.
        """
        # A start from the cache needs none of these.
        with lazy_imports():
            from tilework.backends.cpu.compile_pool import Job, compile_pool
            from tilework.backends.cpu.lower import lower
            from tilework.tile.printer import to_text

        def key(name: str) -> str:
            return cache.key("kernel", name, self.target)

        def cached(name: str) -> bytes | None:
            return cache.load(key(name)) if name and not dump else None

        names = [each.fingerprint or "" for each in kernels]
        binaries, started = {name: code for name in names if (code := cached(name))}, dict[str, tuple[bytes, Job]]()
        with compile_pool() as workers:
            workers.expect(len(set(names) - {"", *binaries}))
            for at, (trace, fingerprint) in enumerate(kernels):
                if fingerprint in binaries:
                    continue
                function = trace()
                names[at] = name = fingerprint or to_text(function)
                if name in binaries or name in started:
                    continue
                if not fingerprint:
                    if code := cached(name):
                        binaries[name] = code
                        continue
                    workers.expect(1)
                module = lower(function, self.target)
                self._dump(dump, f"{function.name}-{key(name)[:8]}", functools.partial(to_text, function), module.text)
                workers.add(job := Job(llvm.object_code, (module.text, self.target)))
                started[name] = _HEADER.pack(module.scratch_bytes), job
            for name, (header, job) in started.items():
                binaries[name] = header + workers.result(job)
                cache.store(key(name), [binaries[name]])
        return [binaries[name] for name in names]

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Keep one compile pool open, and have it start on the driver and the thread pool if they are not cached."""
        with lazy_imports():
            from tilework.backends.cpu.compile_pool import compile_pool
            from tilework.backends.cpu.driver import DRIVER_ENTRIES

        with compile_pool():
            start_building(DRIVER_ENTRIES, _DRIVER_KERNELS)
            start_building(POOL_ENTRIES, _POOL_KERNELS)
            yield

    def _dump(self, dump: Path | None, stem: str, tile_text: Callable[[], str], llvm_text: str) -> None:
        write_dump(dump, f"{stem}.tile", tile_text)
        write_dump(dump, f"{stem}.ll", lambda: llvm_text)
        write_dump(dump, f"{stem}.s", lambda: llvm.assembly(llvm_text, self.target))

    def stages(self, function: ir.Function) -> dict[str, str]:
        with lazy_imports():
            from tilework.backends.cpu.lower import lower

        text = lower(function, self.target).text
        return {"llvm": text, "assembly": llvm.assembly(text, self.target)}

    def load(
        self,
        binaries: Sequence[bytes],
        launches: Sequence[tuple[int, int]],
        bases: Sequence[int],
        weights: Sequence[WeightPlace],
        threads: int | None,
    ) -> LaunchTable:
        kernels = list(map(_link, binaries))
        steps = [(kernels[binary], count) for binary, count in launches]
        processor = Processor("cpu", 0, self.description, self.target.architecture)
        return CpuTable(processor, steps, np.array(bases, np.intp), weights, self.workers(threads))

    def driver(self, plan: Plan, blocks: Sequence[DrivenBlock]) -> Driver:
        with lazy_imports():  # a kernel's launch does not need it
            from tilework.backends.cpu.driver import CpuDriver

        return CpuDriver(plan, blocks)

    def host_memory(self, size: int) -> np.ndarray:
        return host.allocate(size)

    def workers(self, threads: int | None) -> int:
        return min(threads or pool().size, pool().size)


def unpack(binary: bytes) -> tuple[bytes, int]:
    """Return a kernel's object file, which defines `ENTRY`, and the bytes of scratch that a worker needs for it."""
    return binary[_HEADER.size :], _HEADER.unpack_from(binary)[0]


def _link(binary: bytes) -> NativeKernel:
    code, scratch_bytes = unpack(binary)
    library = llvm.Library(code, ENTRY)
    return NativeKernel(library, library.addresses[ENTRY], scratch_bytes, code)


@functools.cache
def _backend_for(level: str) -> CpuBackend:
    return CpuBackend(host_target(level))


def open_backend() -> CpuBackend:
    """Return the back end for this processor, or for the level that TILEWORK_CPU names."""
    return _backend_for(os.environ.get("TILEWORK_CPU", ""))
