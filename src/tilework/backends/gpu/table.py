"""Runs a table of launches on a GPU. Weights and intermediates stay there, and a run replays one command list."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tilework.backends.gpu.dlpack import BorrowedArray, DeviceArray
from tilework.runtime import Buffer, CommandList, Device, Kernel
from tilework.runtime.backend import (
    LAUNCH_HEADER,
    NO_BASE,
    Binding,
    Context,
    FailedCheck,
    Processor,
    Table,
    Watch,
    hook,
)
from tilework.tile.ir import GRID_AXES

Place = tuple[Buffer, int]  # with an offset in bytes
Launch = tuple[Kernel, int, list[Any], int]  # with its work groups, arguments and threads
Item = TypeVar("Item")
_SMALLEST_BUFFER = 256
_WORD_BYTES, _WIDE_BYTES = 4, 16
_REMEMBERED_LISTS = 64
_SPARE_OUTPUTS = 4


@dataclass(frozen=True)
class LoadedKernel:
    kernel: Kernel
    threads: int
    checks: bool
    code: bytes  # what the driver built, for a sampler


class GpuTable(Table):
    def __init__(
        self, device: Device, launches: list[tuple[LoadedKernel, int]], bases: Sequence[int], weights: np.ndarray
    ) -> None:
        self.device, self.launches, self.bases = device, launches, list(bases)
        self.processor = Processor(device.kind, device._adapter.index, device.description, device.limits.architecture)
        self.weights = device.allocate(max(len(weights), _SMALLEST_BUFFER))
        if len(weights):
            device.queue().write(self.weights, weights).wait()

    def context(self) -> Context:
        return _Context(self)


class _Context(Context):
    def __init__(self, table: GpuTable) -> None:
        self._table, self._queue = table, table.device.queue()
        self._buffers: dict[Hashable, Buffer] = {}
        self._spare: dict[int, list[Buffer]] = {}
        # A command list holds its grids and addresses, so there is one for each shape and set of buffers.
        self._lists: OrderedDict[Hashable, CommandList] = OrderedDict()
        self._borrowed: OrderedDict[tuple[int, int], Buffer] = OrderedDict()
        self._status = np.zeros((len(table.launches) * any(kernel.checks for kernel, _ in table.launches), 2), np.int64)
        self._status_is_clear = False

    def run(self, binding: Binding, inputs: Sequence[Any], written: Sequence[int] = ()) -> list[Any]:
        arena, status = self._buffer("arena", binding.arena_size), self._buffer("status", self._status.nbytes)
        stays = any(isinstance(x, BorrowedArray) for x in inputs)  # the results stay on the device if an input is there
        loans: list[object] = []
        try:
            sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in binding.outputs]
            results = [self._output(at, size, stays) for at, size in enumerate(sizes)]
            for offset, contents in binding.arena_contents:
                self._write((arena, offset), contents)
            places = self._place_inputs(inputs, loans)
            if not self._status_is_clear:
                self._write((status, 0), np.zeros_like(self._status))
            self._status_is_clear = False
            bases = (self._table.weights, 0), (arena, 0), *places, *((buffer, 0) for buffer in results)
            if (listener := hook.listener) and (watch := listener.watch(self._table, binding)):
                self._run_watched(self._launches(binding, bases, status), watch)
            else:
                self._queue.submit(self._command_list(binding, bases, status))
            outputs = [self._deliver(at, results[at], *kind, stays) for at, kind in enumerate(binding.outputs)]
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

    def _place_inputs(self, inputs: Sequence[Any], loans: list[object]) -> list[Place]:
        """`loans` gets what must live while other libraries' arrays are in use."""
        places = self._upload({at: x for at, x in enumerate(inputs) if isinstance(x, np.ndarray)})
        for at, x in enumerate(inputs):
            if isinstance(x, BorrowedArray):
                address, loan = x.acquire(self._queue)
                loans.append(loan)
                # A kernel's own argument may be written, so it is never copied.
                places[at] = self._wrap(address, x.nbytes) if x.strided else self._aligned(at, address, x.nbytes), 0
        return [places[at] for at in range(len(inputs))]

    def _buffer(self, purpose: Hashable, size: int) -> Buffer:
        if purpose not in self._buffers or self._buffers[purpose].size < size:
            # Growing by half at least keeps a run of rising shapes from allocating, and recording, at every one.
            grown = self._buffers.pop(purpose).size * 3 // 2 if purpose in self._buffers else _SMALLEST_BUFFER
            self._lists.clear()
            self._buffers[purpose] = self._table.device.allocate(max(size, grown))
        return self._buffers[purpose]

    def _upload(self, arrays: dict[int, np.ndarray]) -> dict[int, Place]:
        """Arrays that overlap on the host overlap in the same way on the device."""
        runs: list[tuple[int, int, list[int]]] = []
        for at in sorted(arrays, key=lambda at: arrays[at].ctypes.data):
            start = arrays[at].ctypes.data
            first, end, members = runs.pop() if runs and start < runs[-1][1] else (start, start, [])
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
        """Kernels read bytes four at a time, and a misaligned read would cost the process its GPU."""
        if not size or address % _WORD_BYTES == 0:
            return self._wrap(address, size)
        self._queue.copy(own := self._buffer(("input", number), size), self._wrap(address, size))
        return own

    def _wrap(self, address: int, size: int) -> Buffer:
        if not size:
            return self._table.weights  # any buffer will do, since none of it is read
        if (address, size) not in self._borrowed:
            self._borrowed[address, size] = self._table.device.wrap(address, size)
        return _recently_used(self._borrowed, (address, size))

    def _output(self, number: int, size: int, stays: bool) -> Buffer:
        if not stays:
            return self._buffer(("output", number), size)
        spare = self._spare.setdefault(number, [])
        while spare:
            if (buffer := spare.pop()).size >= size:
                # A library lets go of an array as soon as it has queued its work on it, on a stream of its own.
                self._table.device._adapter.synchronize()
                return buffer
        return self._table.device.allocate(max(size, _SMALLEST_BUFFER))

    def _deliver(self, number: int, buffer: Buffer, shape: Sequence[int], dtype: np.dtype[Any], stays: bool) -> Any:
        if not stays:
            self._read((buffer, 0), host := np.empty(shape, dtype))
            return host
        spare = self._spare[number]

        def recycle(freed: Buffer) -> None:
            if len(spare) < _SPARE_OUTPUTS:
                spare.append(freed)

        return DeviceArray(buffer, tuple(shape), dtype, recycle)

    def _command_list(self, binding: Binding, places: tuple[Place, ...], status: Buffer) -> CommandList:
        key = binding.words.tobytes(), places
        if key not in self._lists:
            commands = CommandList(self._table.device)
            for launch in self._launches(binding, places, status):
                commands.launch(*launch)
            self._lists[key] = commands
        return _recently_used(self._lists, key)

    def _launches(self, binding: Binding, places: tuple[Place, ...], status: Buffer) -> Iterator[Launch]:
        start = 0
        for number, (loaded, count) in enumerate(self._table.launches):
            end = start + LAUNCH_HEADER + count
            words, bases = binding.words[start:end], self._table.bases[start + LAUNCH_HEADER : end]
            arguments = list(words[:GRID_AXES])
            for word, base in zip(words[LAUNCH_HEADER:], bases, strict=True):
                arguments += [word] if base == NO_BASE else [places[base - 1][0], word + places[base - 1][1]]
            if loaded.checks:
                arguments += [status, np.int64(number * self._status.strides[0])]
            yield loaded.kernel, int(words[:GRID_AXES].prod()), arguments, loaded.threads
            start = end

    def _run_watched(self, launches: Iterator[Launch], watch: Watch) -> None:
        """A command list has one event for all its launches, so here each goes to the queue by itself."""
        events, times = [], []
        try:
            for number, launch in enumerate(launches):
                with watch.launching(number):
                    events.append(self._queue.launch(*launch))
            times = [(event.start_ns, event.end_ns, 1) for event in events]
        finally:
            watch.finish(np.array(times, np.int64).reshape(-1, 3))


def _recently_used(cache: OrderedDict[Any, Item], key: Hashable) -> Item:
    cache.move_to_end(key)
    if len(cache) > _REMEMBERED_LISTS:
        cache.popitem(last=False)
    return cache[key]
