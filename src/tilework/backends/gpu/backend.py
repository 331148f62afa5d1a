"""The GPU back end's entry points. They go through the runtime, so they are the same on all four adapters."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tilework.backends.gpu import dlpack
from tilework.backends.gpu.source import GpuSource
from tilework.backends.gpu.table import GpuTable, LoadedKernel
from tilework.core.dtypes import DType
from tilework.core.errors import DeviceError
from tilework.core.target import GpuTarget
from tilework.runtime import Buffer, Device, Limits, Program, cache
from tilework.runtime.backend import Backend, LaunchTable, WeightPlace
from tilework.runtime.dump import write as write_dump
from tilework.system.forks import lazy_imports
from tilework.tile import ir
from tilework.tile.printer import to_text

_MOST_THREADS = 256
_PLAIN_WARP = 32  # where a device has no shuffles, a warp is only a unit of work
_SUFFIXES = {"cuda": "cu", "hip": "hip", "opencl": "cl"}


def describe(limits: Limits, warp: int | None = None, is_gpu: bool = True, options: str = "") -> GpuTarget:
    """Build a device's `GpuTarget` from its limits.

    `warp` picks one of the device's warp widths. On OpenCL, 0 picks none, so that no shuffle is used.
    """
    threads = 1 << (min(limits.max_threads, _MOST_THREADS).bit_length() - 1)
    widths = [width for width in limits.warp_widths if width <= threads]
    if warp and warp not in widths:
        raise DeviceError(f"TILEWORK_WARP is {warp}, but {limits.architecture} has the widths {widths}")
    shuffles = bool(widths) and (warp != 0 or limits.dialect != "opencl")
    return GpuTarget(
        dialect=limits.dialect,
        architecture=limits.architecture,
        compiler=limits.compiler,
        build_options=options,
        features=tuple(sorted(limits.features)),
        threads=threads,
        warp=(warp or widths[0]) if shuffles else min(_PLAIN_WARP, threads),
        shuffles=shuffles,
        shared_bytes=limits.shared_bytes,
        compute_units=max(1, limits.compute_units),
        unrolls=is_gpu,
    )


class GpuBackend(Backend):
    """Compiles and loads kernels for one device."""

    target: GpuTarget

    def __init__(self, device: Device, warp: int | None, options: str) -> None:
        self.device, self._options = device, options
        self.target = describe(device.limits, warp, device.is_gpu, options)
        self.description = f"{device.description} ({device.name})"

    def compile(self, function: ir.Function, dump: Path | None = None) -> bytes:
        """Compile a function or fetch it from the cache."""
        with lazy_imports():
            from tilework.backends.gpu.lower import lower  # a start from the cache never needs it

        text = to_text(function)
        key = cache.key("kernel", text, self.target)
        binary = None if dump else cache.load(key)
        if binary is None:
            source, stem = lower(function, self.target), f"{function.name}-{key[:8]}"
            write_dump(dump, f"{stem}.tile", lambda: text)
            write_dump(dump, f"{stem}.{_SUFFIXES[self.target.dialect]}", lambda: source.text)
            cache.store(key, [binary := self._build(source)])
        return binary

    def _build(self, source: GpuSource) -> bytes:
        """Build a binary: a line of JSON, then the driver's code. The general kernel is seldom run, so stays text."""
        program = Program.from_source(self.device, source.text).build(self._options)
        return b"\n".join([json.dumps(asdict(source) | {"text": ""}).encode(), program.binary or b""])

    def stages(self, function: ir.Function) -> dict[str, str]:
        with lazy_imports():
            from tilework.backends.gpu.lower import lower

        stages = {"c": lower(function, self.target).text}
        if self.target.dialect == "cuda":
            with lazy_imports():
                from tilework.backends.cuda.compiler import translate

            ptx = translate(stages["c"].encode(), self.target.architecture.replace("sm", "compute"))
            stages["assembly"] = ptx.code.decode()
        return stages

    def load(
        self,
        binaries: Sequence[bytes],
        launches: Sequence[tuple[int, int]],
        bases: Sequence[int],
        weights: Sequence[WeightPlace],
        threads: int | None,
    ) -> LaunchTable:
        kernels = list(map(self._load_kernel, binaries))
        return GpuTable(self.device, [(kernels[binary], count) for binary, count in launches], bases, weights)

    def upload(self, data: np.ndarray) -> Buffer:
        buffer = self.device.allocate(max(len(data), 1))
        if len(data):
            self.device.queue().write(buffer, data).wait()
        return buffer

    def download(self, memory: Buffer, offset: int, size: int) -> np.ndarray:
        self.device.queue().read(memory, data := np.empty(size, np.uint8), offset).wait()
        return data

    def zeros(self, shape: Sequence[int], dtype: DType) -> dlpack.DeviceArray:
        return self.join([np.zeros(shape, dtype)], shape)

    def resident(self, value: object, strided: bool = False) -> dlpack.BorrowedArray | None:
        return dlpack.borrow(value, self.device, strided)

    def is_resident(self, x: object) -> bool:
        return isinstance(x, dlpack.BorrowedArray | dlpack.DeviceArray)

    def holds(self, x: object) -> bool:
        return isinstance(x, dlpack.DeviceArray) and x.device is self.device

    def join(self, parts: Sequence[Any], shape: Sequence[int]) -> dlpack.DeviceArray:
        return dlpack.joined(self.device, parts, tuple(shape))

    def _load_kernel(self, binary: bytes) -> LoadedKernel:
        header, _, code = binary.partition(b"\n")
        source = GpuSource(**json.loads(header))
        kernel = Program.from_binary(self.device, code).build().kernel(source.name)
        if source.dynamic_bytes:
            kernel._reserve_shared(source.dynamic_bytes)
        general = functools.cache(lambda: self._load_general(GpuSource(**json.loads(header)["general"])))
        return LoadedKernel(kernel, source.threads, source.checks, code, source.multiples, general)

    def _load_general(self, source: GpuSource) -> LoadedKernel:
        key = cache.key("kernel", "general", source.text, self.target)
        if (binary := cache.load(key)) is None:
            cache.store(key, [binary := self._build(source)])
        return self._load_kernel(binary)


_backend_for = functools.cache(GpuBackend)


def open_backend(device: Device) -> GpuBackend:
    """Return a device's back end, under the settings of TILEWORK_WARP and TILEWORK_BUILD_OPTIONS."""
    warp = os.environ.get("TILEWORK_WARP", "")
    if warp and not warp.isdecimal():
        raise DeviceError(f"TILEWORK_WARP must be a number, not {warp!r}")
    return _backend_for(device, int(warp) if warp else None, os.environ.get("TILEWORK_BUILD_OPTIONS", ""))
