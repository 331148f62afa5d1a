"""Measures a device's roofline with three small kernels: peak float32 rate, peak int8 rate and memory bandwidth."""

from collections.abc import Callable
from typing import Any

import numpy as np

import tilework.language as tl
from tilework.core.target import CpuTarget, GpuTarget
from tilework.language import Array, constexpr
from tilework.language.compiled import CompiledKernel
from tilework.language.jit import Kernel, jit
from tilework.language.launch import Launch
from tilework.profiler.analysis import PEAK_BYTE_FLOPS, PEAK_BYTES, PEAK_FLOPS
from tilework.profiler.frames import TIME
from tilework.profiler.sessions import private_tree
from tilework.runtime.backend import Backend

_ITERATIONS, _DEPTH = 4096, 64
_READ_BYTES = 256 << 20  # well beyond most caches
_PROGRAM_BYTES = 256 << 10
_ATTEMPTS = 8


@jit
def multiply_add(x: Array, out: Array, WIDTH: constexpr) -> None:
    acc, factor = x.load([0], [WIDTH]), x.load([1])
    for _ in range(_ITERATIONS):
        acc = tl.fma(acc, factor, factor)
    out.store([tl.program_id(0) * WIDTH], acc)


@jit
def multiply_bytes(a: Array, b: Array, out: Array, ROWS: constexpr, COLUMNS: constexpr, FIT: constexpr) -> None:
    acc = tl.zeros((ROWS, COLUMNS), tl.int32)
    for iteration in range(_ITERATIONS // 2):
        k = 2 * iteration % _DEPTH
        left = a.load([0, k], [ROWS, 2], inside=True)
        acc = tl.dot(left, b.load([k, 0], [2, COLUMNS], inside=True), acc, packed=True, pairs_fit=FIT)
    out.store([tl.program_id(0) * ROWS, 0], acc)


@jit
def read_memory(x: Array, out: Array, WIDTH: constexpr, SPAN: constexpr) -> None:
    total = tl.zeros((WIDTH,), tl.float32)
    for at in range(0, SPAN, WIDTH):
        total += x.load([tl.program_id(0) * SPAN + at], [WIDTH], inside=True)
    out.store([tl.program_id(0) * WIDTH], total)


def measure_limits(backend: Backend) -> dict[str, float]:
    """Measure a device's peak rates per second, on all of its cores. This takes about a second."""
    target = backend.target
    programs = 16 * (target.compute_units if isinstance(target, GpuTarget) else backend.workers(None))
    width = target.parallel_width * (12 if isinstance(target, GpuTarget) or target.registers <= 16 else 24)
    x, out = np.full(width, 0.5, np.float32), np.empty(programs * width, np.float32)
    limits = {PEAK_FLOPS: 2 * _ITERATIONS * out.size / _least_seconds(backend, multiply_add, programs, x, out, width)}
    if not isinstance(target, GpuTarget):
        limits[PEAK_BYTE_FLOPS] = _byte_rate(backend, target, programs)
    programs, width = _READ_BYTES // _PROGRAM_BYTES, 4 * target.parallel_width
    x, out = backend.host_memory(_READ_BYTES).view(np.float32), np.empty(programs * width, np.float32)
    x[:] = 1  # pages that were never written are all one page
    limits[PEAK_BYTES] = x.nbytes / _least_seconds(backend, read_memory, programs, x, out, width, _PROGRAM_BYTES // 4)
    return limits


def _byte_rate(backend: Backend, target: CpuTarget, programs: int) -> float:
    """Measure the peak rate of int8 operations."""
    rows, columns = 4, target.lanes * (2 if target.registers <= 16 else 4)
    a, b = (
        np.ones((rows, _DEPTH), np.int32 if target.activation_type == np.int8 else np.uint32),
        np.ones((_DEPTH, columns), np.int32),
    )
    instruction = target.dot_instruction(target.activation_type, "int8")
    out, fit = np.empty((programs * rows, columns), np.int32), 2 if instruction and instruction.saturates else 0
    return 8 * _ITERATIONS * out.size / _least_seconds(backend, multiply_bytes, programs, a, b, out, rows, columns, fit)


def _least_seconds(backend: Backend, kernel: Kernel[..., None], programs: int, *arguments: Any) -> float:
    """Time the fastest of several launches. It uses the profiler's own clock, which on a GPU leaves out the copies."""
    launch: Launch = kernel._prepare((programs,), arguments, {})
    compiled = CompiledKernel(launch.specialisation.function, backend)
    return min(_seconds(lambda: compiled._run(launch.grid, launch.arguments.values)) for _ in range(_ATTEMPTS))


def _seconds(run: Callable[[], None]) -> float:
    with private_tree() as tree:
        run()
    return max(sum(float(frame.metrics.get(TIME, 0)) for frame in tree.profile().root.walk()), 1) / 1e9
