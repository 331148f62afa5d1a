"""A back end that compiles for aarch64 and runs each launch under QEMU, on memory that it shares through a file."""

import itertools
import subprocess
from pathlib import Path

import numpy as np

import toolchains
from tilework.backends.cpu.backend import CpuBackend
from tilework.backends.cpu.targets import level_target
from tilework.runtime.backend import LAUNCH_HEADER, WEIGHTS, Context, FailedCheck, LaunchTable

_BASE, _SIZE, _SCRATCH = 1 << 32, 1 << 26, 1 << 25
# Maps standard input at _BASE. There lie two words of status, the number of programs, then the launch's words.
_START = f"""
    .global _start
_start:
    mov x0, #{_BASE}
    mov x1, #{_SIZE}
    mov x2, #3      // read and write
    mov x3, #0x11   // shared and fixed
    mov x4, #0
    mov x5, #0
    mov x8, #222    // mmap
    svc #0
    mov x4, x0
    mov x1, #0
    ldr x2, [x4, #16]
    mov x3, #{_SCRATCH}
    add x3, x3, x4
    add x0, x4, #24
    bl kernel
    mov x0, #0
    mov x8, #93     // exit
    svc #0
"""


class EmulatedBackend(CpuBackend):
    """There is no C library, so a kernel that calls one of its functions fails to link."""

    in_place = False

    def __init__(self, level: str, folder: Path) -> None:
        super().__init__(level_target(level))
        self._folder, self._numbers = folder, itertools.count()
        # The processor of the lesser level lacks the dot product, so a stray one would trap.
        self.emulator = [toolchains.require("qemu-aarch64"), "-cpu", "max" if level == "neon-dot" else "cortex-a53"]
        assembler = toolchains.require("aarch64-linux-gnu-as")
        subprocess.run([assembler, "-o", folder / "start.o"], input=_START.encode(), check=True)
        self.path = folder / "memory"
        self.memory = np.memmap(self.path, np.uint8, "w+", shape=_SIZE)

    def load(self, binaries, launches, bases, weights, threads):
        programs = [self._link(binary) for binary in binaries]
        return _Table(self, [(programs[binary], count) for binary, count in launches], list(bases), weights)

    def driver(self, plan, blocks):
        return None

    def _link(self, binary: bytes) -> Path:
        program = self._folder / f"kernel{next(self._numbers)}"
        program.with_suffix(".o").write_bytes(binary[binary.index(b"\x7fELF") :])
        linker = toolchains.require("aarch64-linux-gnu-ld")
        subprocess.run([linker, "-o", program, self._folder / "start.o", program.with_suffix(".o")], check=True)
        return program


class _Table(LaunchTable, Context):
    def __init__(self, backend, launches, bases, weights):
        self._backend, self._launches, self._bases = backend, launches, bases
        chunks = {id(each.memory): each.memory for each in weights}
        starts = dict(zip(chunks, np.cumsum([0, *map(len, chunks.values())]), strict=False))
        self._weights = np.concatenate([np.zeros(0, np.uint8), *chunks.values()])
        self._shifts = np.zeros(len(bases), np.int64)
        self._shifts[np.equal(bases, WEIGHTS)] = [starts[id(each.memory)] + each.shift for each in weights]

    def context(self):
        return self

    def run(self, setup, inputs, written=(), into=None):
        memory, arena = self._backend.memory, np.zeros(setup.arena_size, np.uint8)
        for offset, contents in setup.arena_contents:
            arena[offset : offset + contents.nbytes] = contents.view(np.uint8)
        outputs = [np.zeros(shape, dtype) for shape, dtype in setup.outputs]
        parts = [x.reshape(-1).view(np.uint8) for x in (self._weights, arena, *inputs, *outputs)]
        starts = 4096 + np.cumsum([0] + [-(-len(part) // 64) * 64 for part in parts])
        for part, start in zip(parts, starts, strict=False):
            memory[start : start + len(part)] = part
        words = setup.arguments + self._shifts + np.array([0, *(_BASE + starts)])[self._bases]
        for number, (program, count) in enumerate(self._launches):
            own, words = np.split(words, [LAUNCH_HEADER + count])
            header = memory[: 8 * (3 + len(own))].view(np.int64)
            header[:] = [0, 0, own[:3].prod(), *own]
            with self._backend.path.open("r+b") as file:
                subprocess.run([*self._backend.emulator, program], stdin=file, check=True)
            if header[0]:
                raise FailedCheck(number, int(header[1]))
        for at in [*(2 + at for at in written), *range(2 + len(inputs), len(parts))]:
            parts[at][:] = memory[starts[at] : starts[at] + len(parts[at])]
        return outputs
