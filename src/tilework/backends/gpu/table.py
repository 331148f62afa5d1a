"""Runs a table of launches on a GPU. Weights and intermediates stay there, and a run replays one command list."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.backends.gpu.dlpack import BorrowedArray, DeviceArray
from tilework.core.target import GRID_AXES
from tilework.runtime import Buffer, CommandList, Device, Kernel
from tilework.runtime.backend import (
    ARENA,
    LAUNCH_HEADER,
    NO_BASE,
    WEIGHTS,
    Context,
    Destinations,
    FailedCheck,
    LaunchTable,
    Processor,
    RunSetup,
    Watch,
    WeightPlace,
    fitting,
    hook,
)
from tilework.system.bounded_cache import BoundedCache

Place = tuple[Buffer, int]  # with an offset in bytes
Launch = tuple[Kernel, int, list[Any], int]  # with its work groups, arguments and threads
_SMALLEST_BUFFER = 256
_WORD_BYTES, _WIDE_BYTES = 4, 16
_REMEMBERED_LISTS = 64
_SPARE_OUTPUTS = 4


@dataclass(frozen=True)
class LoadedKernel:
    """A kernel that is loaded on a device, with its threads in a block and whether it takes a status buffer."""

    kernel: Kernel
    threads: int
    checks: bool
    code: bytes  # what the driver built, for a sampler
    multiples: Sequence[tuple[int, int]]  # what it assumes of its arguments, as in `GpuSource`
    general: Callable[[], "LoadedKernel"]  # loads the kernel that assumes nothing, compiling it the first time

    def suiting(self, arguments: Sequence[Any]) -> "LoadedKernel":
        """This kernel if the arguments are as it assumes, and otherwise the general one."""

        def number(position: int) -> int:
            before = arguments[position - 1]  # a buffer that has no address is the driver's own, and so is aligned
            return int(arguments[position]) + ((before.address or 0) if isinstance(before, Buffer) else 0)

        return self if all(number(position) % factor == 0 for position, factor in self.multiples) else self.general()


class GpuTable(LaunchTable):
    """A plan's launches, with their kernels and weights on the device."""

    def __init__(
        self,
        device: Device,
        launches: list[tuple[LoadedKernel, int]],
        bases: Sequence[int],
        weights: Sequence[WeightPlace],
    ) -> None:
        self.device, self.launches, self.bases = device, launches, list(bases)
        self.processor = Processor(device.kind, device._adapter.index, device.description, device.limits.architecture)
        self.weights = weights

    def context(self) -> Context:
        return _Context(self)


class _Context(Context):
    """The queue, buffers and recorded command lists for one run at a time."""

    def __init__(self, table: GpuTable) -> None:
        self._table, self._queue = table, table.device.queue()
        self._buffers: dict[Hashable, Buffer] = {}
        self._spare: dict[int, list[tuple[Buffer, bool]]] = {}  # each with whether another library has had it
        # A command list holds its grids and addresses, so there is one for each shape and set of buffers.
        self._lists: BoundedCache[Hashable, CommandList] = BoundedCache(_REMEMBERED_LISTS)
        self._borrowed: BoundedCache[tuple[int, int], Buffer] = BoundedCache(_REMEMBERED_LISTS)
        self._status = np.zeros((len(table.launches) * any(kernel.checks for kernel, _ in table.launches), 2), np.int64)
        self._status_is_clear = False

    def run(
        self, setup: RunSetup, inputs: Sequence[Any], written: Sequence[int] = (), into: Destinations | None = None
    ) -> list[Any]:
        arena, status = self._buffer("arena", setup.arena_size), self._buffer("status", self._status.nbytes)
        all_stay = setup.keeps_outputs or any(isinstance(x, BorrowedArray) for x in inputs)
        stays = [all_stay or at in (into or ()) for at in range(len(setup.outputs))]
        given = {at: x for at, x in (into or {}).items() if fitting(x, *setup.outputs[at])}
        loans: list[object] = []
        try:
            sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in setup.outputs]
            results = [
                given[at]._buffer if at in given else self._output(at, size, stays[at]) for at, size in enumerate(sizes)
            ]
            for offset, contents in setup.arena_contents:
                self._write((arena, offset), contents)
            places = self._place_inputs(inputs, loans, keeps_overlaps=bool(written))
            if not self._status_is_clear:
                self._write((status, 0), np.zeros_like(self._status))
            self._status_is_clear = False
            bases = (arena, 0), *places, *((buffer, 0) for buffer in results)
            if (listener := hook.listener) and (watch := listener.watch(self._table, setup)):
                self._run_watched(self._launches(setup, bases, status), watch)
            else:
                self._queue.submit(self._command_list(setup, bases, status))
            outputs = [
                given.get(at) or self._deliver(at, results[at], *kind, stays[at])
                for at, kind in enumerate(setup.outputs)
            ]
            for at in written:
                self._read(places[at], inputs[at])
            self._read((status, 0), self._status)
        finally:
            self._queue.finish()
        # Launches after a failed check still run, within their buffers, so the first failure is the cause.
        if len(failed := self._status[:, 0].nonzero()[0]):
            raise FailedCheck(int(failed[0]), int(self._status[failed[0], 1]))
        self._status_is_clear = True
        return outputs

    def _write(self, place: Place, host: np.ndarray) -> None:
        if host.size:
            self._queue.write(place[0], host, place[1])

    def _read(self, place: Place, host: np.ndarray) -> None:
        if host.size:
            self._queue.read(place[0], host, place[1])

    def _place_inputs(self, inputs: Sequence[Any], loans: list[object], keeps_overlaps: bool) -> list[Place]:
        """Return where each input is on the device, uploading those that are on the host.

        `loans` gets the objects that must live while other libraries' arrays are in use.
        """
        places = self._upload({at: x for at, x in enumerate(inputs) if isinstance(x, np.ndarray)}, keeps_overlaps)
        for at, x in enumerate(inputs):
            if isinstance(x, DeviceArray):
                places[at] = x._buffer, 0
            elif isinstance(x, BorrowedArray):
                address, loan = x.acquire(self._queue)
                loans.append(loan)
                # A kernel's own argument may be written, so it is never copied.
                places[at] = self._wrap(address, x.nbytes) if x.strided else self._aligned(at, address, x.nbytes), 0
        return [places[at] for at in range(len(inputs))]

    def _buffer(self, purpose: Hashable, size: int) -> Buffer:
        """Return the buffer that is kept for a purpose, grown to at least `size` bytes."""
        if purpose not in self._buffers or self._buffers[purpose].size < size:
            # Growing by half at least keeps a run of rising shapes from allocating, and recording, at every one.
            grown = self._buffers.pop(purpose).size * 3 // 2 if purpose in self._buffers else _SMALLEST_BUFFER
            self._lists.clear()
            self._buffers[purpose] = self._table.device.allocate(max(size, grown))
        return self._buffers[purpose]

    def _upload(self, arrays: dict[int, np.ndarray], keeps_overlaps: bool) -> dict[int, Place]:
        """Copy host arrays to the device. With `keeps_overlaps`, those that overlap do so in the same way there.

        That matters only if one is written. Otherwise each starts a buffer, which aligns it as a model's kernels need.
        """
        runs: list[tuple[int, int, list[int]]] = []
        for at in sorted(arrays, key=lambda at: arrays[at].ctypes.data):
            start = arrays[at].ctypes.data
            first, end, members = runs.pop() if keeps_overlaps and runs and start < runs[-1][1] else (start, start, [])
            runs.append((first, max(end, start + arrays[at].nbytes), [*members, at]))
        places = {}
        for first, end, members in runs:
            first -= first % _WIDE_BYTES * (len(members) > 1)  # so that each stays aligned for its type
            buffer = self._buffer(("input", min(members)), end - first)
            for at in members:
                places[at] = buffer, arrays[at].ctypes.data - first
                self._write(places[at], arrays[at])
        return places

    def _aligned(self, number: int, address: int, size: int) -> Buffer:
        """Wrap device memory as a buffer, or copy it if it is not aligned to 4 bytes.

        Kernels read bytes four at a time, and after a misaligned read the process can no longer use the GPU.
        """
        if not size or address % _WORD_BYTES == 0:
            return self._wrap(address, size)
        self._queue.copy(own := self._buffer(("input", number), size), self._wrap(address, size))
        return own

    def _wrap(self, address: int, size: int) -> Buffer:
        if not size:
            return self._buffer("empty", 0)  # any buffer will do, since none of it is read
        if (buffer := self._borrowed.get((address, size))) is None:
            self._borrowed.put((address, size), buffer := self._table.device.wrap(address, size))
        return buffer

    def _output(self, number: int, size: int, stays: bool) -> Buffer:
        """Return a buffer for an output. One that `stays` on the device is handed to the user, so it needs its own."""
        if not stays:
            return self._buffer(("output", number), size)
        spare = self._spare.setdefault(number, [])
        while spare:
            buffer, was_exported = spare.pop()
            if buffer.size >= size:
                if was_exported:  # a library lets go of an array once it has queued its work, on a stream of its own
                    self._table.device._adapter.synchronize()
                return buffer
        return self._table.device.allocate(max(size, _SMALLEST_BUFFER))

    def _deliver(self, number: int, buffer: Buffer, shape: Sequence[int], dtype: np.dtype[Any], stays: bool) -> Any:
        """Return an output: a `DeviceArray` if it `stays` on the device, and otherwise a NumPy array."""
        if not stays:
            self._read((buffer, 0), host := np.empty(shape, dtype))
            return host
        spare = self._spare[number]

        def recycle(freed: Buffer, was_exported: bool) -> None:
            if len(spare) < _SPARE_OUTPUTS:
                spare.append((freed, was_exported))

        return DeviceArray(buffer, tuple(shape), dtype, recycle)

    def _command_list(self, setup: RunSetup, places: tuple[Place, ...], status: Buffer) -> CommandList:
        key = setup.arguments.tobytes(), places
        if (commands := self._lists.get(key)) is None:
            commands = CommandList(self._table.device)
            for launch in self._launches(setup, places, status):
                commands.launch(*launch)
            self._lists.put(key, commands)
        return commands

    def _launches(self, setup: RunSetup, places: tuple[Place, ...], status: Buffer) -> Iterator[Launch]:
        start, weights = 0, iter(self._table.weights)
        for number, (loaded, count) in enumerate(self._table.launches):
            end = start + LAUNCH_HEADER + count
            values, bases = setup.arguments[start:end], self._table.bases[start + LAUNCH_HEADER : end]
            arguments = list(values[:GRID_AXES])
            for value, base in zip(values[LAUNCH_HEADER:], bases, strict=True):
                if base == NO_BASE:
                    arguments.append(value)
                else:
                    buffer, offset = next(weights) if base == WEIGHTS else places[base - ARENA]
                    arguments += [buffer, value + offset]
            if loaded.checks:
                arguments += [status, np.int64(number * self._status.strides[0])]
            suited = loaded.suiting(arguments)
            yield suited.kernel, int(values[:GRID_AXES].prod()), arguments, suited.threads
            start = end

    def _run_watched(self, launches: Iterator[Launch], watch: Watch) -> None:
        """Submit the launches one by one, to time each. A command list has only one event for them all."""
        events, times = [], []
        try:
            for number, launch in enumerate(launches):
                with watch.launching(number):
                    events.append(self._queue.launch(*launch))
            times = [(event.start_ns, event.end_ns, 1) for event in events]
        finally:
            watch.finish(np.array(times, np.int64).reshape(-1, 3))
