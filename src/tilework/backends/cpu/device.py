"""The CPU as a `Device`."""

import functools
import os
import struct
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tilework.backends.cpu import linux, llvm
from tilework.backends.cpu.lower import ENTRY, lower
from tilework.backends.cpu.pool import CpuCommandList, CpuProgram, pool
from tilework.backends.cpu.targets import host_target
from tilework.core.target import Target
from tilework.runtime import Buffer, CommandList, Device, Program, cache, dump
from tilework.tile import ir
from tilework.tile.printer import to_text

_HEADER = struct.Struct("<Q")  # a binary is the size of its scratch, then an ELF object
_UNKNOWN_COST = 1 << 40


class CpuBuffer(Buffer):
    def __init__(self, size: int) -> None:
        self._bytes = linux.allocate(size)
        self.address, self.size = self._bytes.ctypes.data, size

    def write(self, offset: int, data: np.ndarray) -> None:
        self._bytes[offset : offset + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data

    def read(self) -> np.ndarray:
        return self._bytes


class CpuDevice(Device):
    def __init__(self, target: Target) -> None:
        self.target = target
        self.name = f"{linux.processor_name()} ({target.cpu})"

    def compile(self, function: ir.Function) -> bytes:
        text = to_text(function)
        key = cache.key("kernel", text, self.target)
        binary = None if dump.enabled() else cache.load(key)
        if binary is None:
            module, stem = lower(function, self.target), f"{function.name}-{key[:8]}"
            dump.write(f"{stem}.tile", lambda: text)
            dump.write(f"{stem}.ll", lambda: module.text)
            dump.write(f"{stem}.s", lambda: llvm.assembly(module.text, self.target))
            binary = _HEADER.pack(module.scratch_bytes) + llvm.object_code(module.text, self.target)
            cache.store(key, [binary])
        return binary

    def load(self, binary: bytes) -> CpuProgram:
        library = llvm.Library(binary[_HEADER.size :], ENTRY)
        return CpuProgram(library, library.addresses[ENTRY], *_HEADER.unpack_from(binary))

    def allocate(self, size: int) -> CpuBuffer:
        return CpuBuffer(size)

    def command_list(self, launches: Sequence[tuple[Program, int]], threads: int | None) -> CommandList:
        return CpuCommandList(cast(Sequence[tuple[CpuProgram, int]], launches), self.workers(threads))

    def launch(self, program: Program, grid: Sequence[int], arguments: Sequence[Any]) -> int | None:
        words = np.array([*grid, _UNKNOWN_COST, *map(_word, arguments)], np.uint64)
        failure = self.command_list([(program, len(arguments))], None).run(words)
        return failure.detail if failure else None

    def workers(self, threads: int | None) -> int:
        return min(threads or pool().size, pool().size)


def _word(argument: np.ndarray | np.generic) -> int:
    return argument.ctypes.data if isinstance(argument, np.ndarray) else int.from_bytes(argument.tobytes(), "little")


_device_for = functools.cache(CpuDevice)


def open_device() -> CpuDevice:
    return _device_for(host_target(os.environ.get("TILEWORK_CPU", "")))
