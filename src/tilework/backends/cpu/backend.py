"""The CPU as the compiler sees it. A run is one native call over a table of words."""

import contextlib
import functools
import os
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilework.backends.cpu import linux, llvm
from tilework.backends.cpu.pool import NativeKernel, StepList, pool
from tilework.backends.cpu.targets import host_target
from tilework.core.errors import DeviceError
from tilework.core.target import Target
from tilework.runtime import cache, dump
from tilework.runtime.backend import ARENA, Backend, Binding, Context, Processor, Table
from tilework.tile import ir
from tilework.tile.printer import to_text

ENTRY = "kernel"
_KERNELS_PER_PROCESS = 8  # so many repay starting it
_MOST_PROCESSES = 3  # they then keep up with the tracing
_HEADER = struct.Struct("<Q")  # a binary is the size of its scratch, then an ELF object


@dataclass(eq=False)
class CpuTable(Table):
    processor: Processor
    launches: Sequence[tuple[NativeKernel, int]]
    bases: np.ndarray
    weights: np.ndarray
    workers: int

    def context(self) -> Context:
        return _Context(self)


class _Context(Context):
    def __init__(self, table: CpuTable) -> None:
        self._table, self._steps = table, StepList(table.launches, table.workers, table)
        self._arena, self._words = np.empty(0, np.uint8), np.zeros(len(table.bases), np.int64)
        # Asking an array for its address takes microseconds, so those that stay the same are kept.
        self._own_addresses, self._words_address = [0, table.weights.ctypes.data, 0], self._words.ctypes.data

    def run(self, binding: Binding, inputs: Sequence[Any], written: Sequence[int] = ()) -> list[Any]:
        if len(self._arena) < binding.arena_size:
            # Pages that are never touched cost nothing, and room to spare keeps the ones that were.
            size = max(binding.arena_size, 2 * len(self._arena))
            self._arena = np.empty(0, np.uint8)  # the old one goes first, since the two may not fit together
            self._arena = linux.allocate(size)
            self._own_addresses[ARENA] = self._arena.ctypes.data
        for offset, contents in binding.arena_contents:
            self._arena[offset : offset + contents.nbytes] = contents.view(np.uint8)
        outputs = [np.empty(shape, dtype) for shape, dtype in binding.outputs]
        addresses = np.array(self._own_addresses + [x.ctypes.data for x in (*inputs, *outputs)], np.int64)
        np.add(binding.words, addresses[self._table.bases], self._words)
        self._steps.run_at(self._words_address, binding)
        return outputs

    def direct(self) -> tuple[memoryview, Callable[[], None]]:
        return self._words.data, functools.partial(self._steps.run_at, self._words_address)


class CpuBackend(Backend):
    in_place = True

    def __init__(self, target: Target) -> None:
        self.target = target
        self.description = f"{linux.processor_name()} ({target.cpu})"

    def compile(self, function: ir.Function) -> bytes:
        return self.compile_all([function], 1)[0]

    def compile_all(self, functions: Iterable[ir.Function], count: int) -> list[bytes]:
        # A start from the cache needs neither of these.
        from tilework.backends.cpu.lower import lower
        from tilework.backends.cpu.workshop import Workshop

        keys, binaries, headers = [], {}, {}
        processes = min(pool().size - 1, count // _KERNELS_PER_PROCESS, _MOST_PROCESSES)
        with contextlib.closing(Workshop(self.target, processes)) as workshop:
            for function in functions:
                text = to_text(function)
                keys.append(key := cache.key("kernel", text, self.target))
                if not dump.enabled() and (binary := cache.load(key)):
                    binaries[key] = binary
                elif key not in headers:
                    module = lower(function, self.target)
                    self._dump(f"{function.name}-{key[:8]}", text, module.text)
                    headers[key] = _HEADER.pack(module.scratch_bytes)
                    workshop.add(module.text)
            for (key, header), code in zip(headers.items(), workshop.finish(), strict=True):
                binaries[key] = header + code
                cache.store(key, [binaries[key]])
        return [binaries[key] for key in keys]

    def _dump(self, stem: str, tile_text: str, llvm_text: str) -> None:
        dump.write(f"{stem}.tile", lambda: tile_text)
        dump.write(f"{stem}.ll", lambda: llvm_text)
        dump.write(f"{stem}.s", lambda: llvm.assembly(llvm_text, self.target))

    def stages(self, function: ir.Function) -> dict[str, str]:
        from tilework.backends.cpu.lower import lower

        text = lower(function, self.target).text
        return {"llvm": text, "assembly": llvm.assembly(text, self.target)}

    def load(
        self,
        binaries: Sequence[bytes],
        launches: Sequence[tuple[int, int]],
        bases: Sequence[int],
        weights: np.ndarray,
        threads: int | None,
    ) -> Table:
        kernels = list(map(_link, binaries))
        steps = [(kernels[binary], count) for binary, count in launches]
        processor = Processor("cpu", 0, self.description, self.target.architecture)
        return CpuTable(processor, steps, np.array(bases, np.intp), weights, self.workers(threads))

    def host_memory(self, size: int) -> np.ndarray:
        return linux.allocate(size)

    def workers(self, threads: int | None) -> int:
        return min(threads or pool().size, pool().size)


def _link(binary: bytes) -> NativeKernel:
    library = llvm.Library(code := binary[_HEADER.size :], ENTRY)
    return NativeKernel(library, library.addresses[ENTRY], _HEADER.unpack_from(binary)[0], code)


@functools.cache
def _backend_for(level: str, winograd: bool) -> CpuBackend:
    return CpuBackend(replace(host_target(level), winograd=winograd))


def open_backend() -> CpuBackend:
    winograd = os.environ.get("TILEWORK_WINOGRAD") or "1"
    if winograd not in ("0", "1"):
        raise DeviceError(f"TILEWORK_WINOGRAD must be 0 or 1, not {winograd!r}")
    return _backend_for(os.environ.get("TILEWORK_CPU", ""), winograd == "1")
