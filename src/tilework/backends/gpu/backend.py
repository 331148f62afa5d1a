"""Any GPU as the compiler sees it. It goes through the runtime, so it is the same on all four adapters."""

import functools
import json
import os
import re
from collections.abc import Sequence

import numpy as np

from tilework.backends.gpu import dlpack
from tilework.backends.gpu.table import GpuTable, LoadedKernel
from tilework.core.errors import DeviceError
from tilework.core.target import GpuTarget
from tilework.runtime import Device, Limits, Program, cache, dump
from tilework.runtime.backend import Backend, Table
from tilework.tile import ir
from tilework.tile.printer import to_text

_MOST_THREADS = 256
_MOST_SHARED_BYTES = 48 << 10  # what CUDA allows a kernel to declare, and enough to leave room for other blocks
_THREAD_REGISTERS = 255
_PLAIN_WARP = 32  # where a device has no shuffles, a warp is only a unit of work
_MATRIX_ARCHITECTURES = r"sm_([89]\d|\d\d\d)\w*|gfx90a|gfx942|gfx11\d\d"
_SUFFIXES = {"cuda": "cu", "hip": "hip", "opencl": "cl"}


def describe(limits: Limits, warp: int | None = None, is_gpu: bool = True, options: str = "") -> GpuTarget:
    """`warp` picks one of the device's warp widths, or with 0 none, so that no shuffle is used."""
    threads = 1 << (min(limits.max_threads, _MOST_THREADS).bit_length() - 1)
    widths = [width for width in limits.warp_widths if width <= threads]
    if warp and warp not in widths:
        raise DeviceError(f"TILEWORK_WARP is {warp}, but {limits.architecture} has the widths {widths}")
    shuffles = bool(widths) and (warp != 0 or limits.dialect != "opencl")
    return GpuTarget(
        triple=f"{limits.dialect}-{limits.compiler} {options}",
        cpu=limits.architecture,
        features=",".join(f"+{feature}" for feature in sorted(limits.features)),
        vector_bytes=4 * threads,
        registers=_THREAD_REGISTERS if is_gpu else 0,
        byte_dot="sdot",
        l1_bytes=0,
        l2_bytes=0,
        dialect=limits.dialect,
        warp=(warp or widths[0]) if shuffles else min(_PLAIN_WARP, threads),
        shuffles=shuffles,
        matrix=limits.dialect != "opencl" and re.fullmatch(_MATRIX_ARCHITECTURES, limits.architecture) is not None,
        shared_bytes=min(limits.shared_bytes, _MOST_SHARED_BYTES),
        compute_units=max(1, limits.compute_units),
    )


class GpuBackend(Backend):
    target: GpuTarget

    def __init__(self, device: Device, warp: int | None, options: str) -> None:
        self.device, self._options = device, options
        self.target = describe(device.limits, warp, device.is_gpu, options)
        self.description = f"{device.description} ({device.name})"

    def compile(self, function: ir.Function) -> bytes:
        """A binary is a line of JSON, then what the driver built."""
        from tilework.backends.gpu.lower import lower  # a start from the cache never needs it

        text = to_text(function)
        key = cache.key("kernel", text, self.target)
        binary = None if dump.enabled() else cache.load(key)
        if binary is None:
            source, stem = lower(function, self.target), f"{function.name}-{key[:8]}"
            dump.write(f"{stem}.tile", lambda: text)
            dump.write(f"{stem}.{_SUFFIXES[self.target.dialect]}", lambda: source.text)
            header = json.dumps([source.name, source.threads, source.checks]).encode()
            program = Program.from_source(self.device, source.text).build(self._options)
            binary = b"\n".join([header, program.binary or b""])
            cache.store(key, [binary])
        return binary

    def stages(self, function: ir.Function) -> dict[str, str]:
        from tilework.backends.gpu.lower import lower

        stages = {"c": lower(function, self.target).text}
        if self.target.dialect == "cuda":
            from tilework.backends.cuda.compiler import translate

            ptx = translate(stages["c"].encode(), self.target.cpu.replace("sm", "compute"))
            stages["assembly"] = ptx.code.decode()
        return stages

    def load(
        self,
        binaries: Sequence[bytes],
        launches: Sequence[tuple[int, int]],
        bases: Sequence[int],
        weights: np.ndarray,
        threads: int | None,
    ) -> Table:
        kernels = list(map(self._load_kernel, binaries))
        return GpuTable(self.device, [(kernels[binary], count) for binary, count in launches], bases, weights)

    def resident(self, value: object, strided: bool = False) -> dlpack.BorrowedArray | None:
        return dlpack.borrow(value, self.device, strided)

    def _load_kernel(self, binary: bytes) -> LoadedKernel:
        header, _, code = binary.partition(b"\n")
        name, threads, checks = json.loads(header)
        return LoadedKernel(Program.from_binary(self.device, code).build().kernel(name), threads, checks, code)


_backend_for = functools.cache(GpuBackend)


def open_backend(device: Device) -> GpuBackend:
    warp = os.environ.get("TILEWORK_WARP", "")
    if warp and not warp.isdecimal():
        raise DeviceError(f"TILEWORK_WARP must be a number, not {warp!r}")
    return _backend_for(device, int(warp) if warp else None, os.environ.get("TILEWORK_BUILD_OPTIONS", ""))
