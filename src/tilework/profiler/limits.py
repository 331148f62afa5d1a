"""Measures a device's roofline with three small kernels: peak float32 rate, peak int8 rate and memory bandwidth."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tilework.language as tl
from tilework.core.target import CpuTarget, GpuTarget
from tilework.language import Array, constexpr
from tilework.language.compiled import CompiledKernel
from tilework.language.jit import Kernel, jit
from tilework.language.launch import Launch
from tilework.profiler.analysis import PEAK_BYTE_FLOPS, PEAK_BYTES, PEAK_FLOPS
from tilework.profiler.frames import TIME
from tilework.profiler.scopes import scope
from tilework.profiler.sessions import private_tree
from tilework.runtime.backend import Backend

_ITERATIONS, _DEPTH = 4096, 64
_READ_BYTES = 256 << 20  # well beyond most caches
_PROGRAM_BYTES = 256 << 10
_PROGRAMS_PER_CORE = 64  # on a CPU, so that waking the workers and waiting for the last are a small part of a launch
# A core takes a while to reach its full clock, and a shared machine has slow spells. So each kernel runs back to back
# for a while, in several rounds that lie apart, and its best launch counts.
_ROUNDS, _BURST_SECONDS = 4, 0.15


class _Probe(NamedTuple):
    """A launch that does nothing but so many operations, or reads so many bytes."""

    amount: int
    run: Callable[[], None]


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


_KERNELS = {each._name for each in (multiply_add, multiply_bytes, read_memory)}


@functools.cache
def measure_limits(backend: Backend) -> dict[str, float]:
    """Measure a device's peak rates per second, on all of its cores. This takes about two seconds, once a process."""
    probes = _probes(backend)
    rounds = [{name: x.amount / _least_seconds(x.run) for name, x in probes.items()} for _ in range(_ROUNDS)]
    return {name: max(rates[name] for rates in rounds) for name in probes}


def _probes(backend: Backend) -> dict[str, _Probe]:
    target = backend.target
    programs = (
        16 * target.compute_units if isinstance(target, GpuTarget) else _PROGRAMS_PER_CORE * backend.workers(None)
    )
    width = target.parallel_width * (12 if isinstance(target, GpuTarget) or target.registers <= 16 else 24)
    x, out = np.full(width, 0.5, np.float32), np.empty(programs * width, np.float32)
    probes = {PEAK_FLOPS: _Probe(2 * _ITERATIONS * out.size, _launch(backend, multiply_add, programs, x, out, width))}
    if not isinstance(target, GpuTarget):
        probes[PEAK_BYTE_FLOPS] = _int8_probe(backend, target, programs)
    programs, width = _READ_BYTES // _PROGRAM_BYTES, 4 * target.parallel_width
    x, out = backend.host_memory(_READ_BYTES).view(np.float32), np.empty(programs * width, np.float32)
    x[:] = 1  # pages that were never written are all one page
    probes[PEAK_BYTES] = _Probe(x.nbytes, _launch(backend, read_memory, programs, x, out, width, _PROGRAM_BYTES // 4))
    return probes


def _int8_probe(backend: Backend, target: CpuTarget, programs: int) -> _Probe:
    rows, columns = 4, target.lanes * (2 if target.registers <= 16 else 4)
    a, b = (
        np.ones((rows, _DEPTH), np.int32 if target.activation_type == np.int8 else np.uint32),
        np.ones((_DEPTH, columns), np.int32),
    )
    instruction = target.dot_instruction(target.activation_type, "int8")
    out, fit = np.empty((programs * rows, columns), np.int32), 2 if instruction and instruction.saturates else 0
    return _Probe(8 * _ITERATIONS * out.size, _launch(backend, multiply_bytes, programs, a, b, out, rows, columns, fit))


def _launch(backend: Backend, kernel: Kernel[..., None], programs: int, *arguments: Any) -> Callable[[], None]:
    launch: Launch = kernel._prepare((programs,), arguments, {})
    compiled = CompiledKernel(launch.specialisation.function, backend)._loaded()
    return lambda: compiled._run(launch.grid, launch.arguments.values)


def _least_seconds(run: Callable[[], None]) -> float:
    """Time the fastest of a burst of launches. It uses the profiler's clock, which on a GPU leaves out the copies."""
    end = time.monotonic() + _BURST_SECONDS
    with private_tree() as tree:
        for number in itertools.count():
            with scope(str(number)):
                run()
            if time.monotonic() >= end:
                break
    steps = [x for x in tree.profile().root.walk() if x.is_step and x.name in _KERNELS]  # not another thread's
    return max(min(float(step.metrics[TIME]) for step in steps), 1) / 1e9
