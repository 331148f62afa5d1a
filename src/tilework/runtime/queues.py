"""Queues, which run commands in order, and the events that follow each command."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from tilework.core.errors import DeviceError
from tilework.runtime import validation
from tilework.runtime.adapter import Handle
from tilework.runtime.base_device import BaseDevice
from tilework.runtime.buffers import Buffer
from tilework.runtime.commands import Arguments, Checked, CommandList, Grid, checked_copy, checked_launch
from tilework.runtime.lifetimes import Resource
from tilework.runtime.owned import Owned, expect
from tilework.runtime.programs import Kernel
from tilework.system.forks import Lock


class _Unfinished:
    """The commands of a queue that are not known to have ended, each with its number, event and resources."""

    def __init__(self, device: BaseDevice) -> None:
        self.device, self.lock, self.issued = device, Lock(), 0
        self._commands: deque[tuple[int, Resource, object]] = deque()

    def add(self, event: Resource, needs: object) -> int:
        self.issued += 1
        self._commands.append((self.issued, event, needs))
        return self.issued

    def retire(self, last: int) -> None:
        """Let go of the commands up to number `last`."""
        with self.lock:
            while self._commands and self._commands[0][0] <= last:
                self._commands.popleft()

    def check_ended(self, query: Callable[[Handle], bool | None], number: int, event: Resource) -> bool:
        """Wait for a command or poll it, as `query` does, and return whether it has ended.

        A command that failed counts as ended, and raises its error once.
        """
        try:
            ended = query(event.handle) is not False
        except DeviceError:
            self.retire(number)
            raise
        if ended:
            self.retire(number)
        return ended

    def retire_ended(self) -> None:
        with self.lock:
            while self._commands and self.check_ended(self.device._adapter.is_done, *self._commands[0][:2]):
                pass

    def finish(self) -> None:
        with self.lock:
            commands = [command[:2] for command in self._commands]
        for number, event in commands:
            self.check_ended(self.device._adapter.wait, number, event)

    def drain(self) -> None:
        """Wait for every command and ignore errors.

        This is for a dropped queue, whose commands may still use memory.
        """
        while self._commands and self.device._usable():
            with contextlib.suppress(DeviceError):
                self.finish()


class Event:
    """The progress of one command, or of one submitted list."""

    def __init__(self, queue: "Queue", resource: Resource, number: int) -> None:
        self._queue, self._resource, self._number = queue, resource, number

    def wait(self) -> None:
        self._check_ended(self._queue._device._adapter.wait)

    @property
    def done(self) -> bool:
        return self._check_ended(self._queue._device._adapter.is_done)

    @property
    def start_ns(self) -> int:
        """When the command started, in nanoseconds on the device's clock. This waits for it to end."""
        return self._times()[0]

    @property
    def end_ns(self) -> int:
        return self._times()[1]

    def _check_ended(self, query: Callable[[Handle], bool | None]) -> bool:
        self._queue._device._check_process()
        return self._queue._unfinished.check_ended(query, self._number, self._resource)

    def _times(self) -> tuple[int, int]:
        self.wait()
        return self._queue._device._adapter.times(self._resource.handle)


class Queue(Owned):
    """An in-order command queue, from `Device.queue`. It keeps what a command uses alive until the command ends."""

    def __init__(self, device: BaseDevice) -> None:
        self._adapter, self._unfinished = device._adapter, _Unfinished(device)
        super().__init__(device, device._own(self._adapter.create_queue(), self._adapter.destroy_queue))
        weakref.finalize(self, self._unfinished.drain)

    @property
    def handle(self) -> int | None:
        """The driver's own stream, or None where it has nothing to share."""
        queue = self._use()
        return self._adapter.stream(queue.handle)

    def write(self, buffer: Buffer, host_array: Any, offset: int = 0) -> Event:
        """Copy all of an array to `offset` bytes into a buffer. Leave the array unchanged until the event is done."""
        return self._transfer(buffer, host_array, offset, reads=False)

    def read(self, buffer: Buffer, host_array: Any, offset: int = 0) -> Event:
        """Fill a contiguous array from `offset` bytes into a buffer. It holds the result when the event is done."""
        return self._transfer(buffer, host_array, offset, reads=True)

    def copy(
        self,
        destination: Buffer,
        source: Buffer,
        size: int | None = None,
        destination_offset: int = 0,
        source_offset: int = 0,
    ) -> Event:
        """Copy `size` bytes; by default, the rest of `source`."""
        return self._enqueue(checked_copy(self.device, destination, source, size, destination_offset, source_offset))

    def launch(self, kernel: Kernel, grid: Grid, arguments: Arguments, threads: int = 1) -> Event:
        """Run a kernel on a grid of work groups, of one to three axes. Each group has `threads` threads."""
        return self._enqueue(checked_launch(self.device, kernel, grid, arguments, threads))

    def submit(self, command_list: CommandList) -> Event:
        """Run the commands of a list, with one event for them all."""
        self._check()
        recording = expect(command_list, CommandList)._close(self._device)
        if recording is None:
            return self._enqueue(Checked([], []))
        return self._issue(recording, self._adapter.replay, recording.handle)

    def finish(self) -> None:
        """Wait for every command given so far."""
        self._check()
        self._unfinished.finish()

    def release(self) -> None:
        """Release the queue, and wait for its commands."""
        with self._unfinished.lock:
            super().release()
        self._unfinished.drain()

    def _transfer(self, buffer: Buffer, host_array: Any, offset: int, *, reads: bool) -> Event:
        memory = expect(buffer, Buffer)._use(self.device)
        host = validation.host_bytes(host_array, "the host array", written=reads)
        offset = validation.count(offset, "an offset")
        buffer._check_range(offset, len(host))
        if not len(host):
            return self._enqueue(Checked([], []))
        transfer = self._adapter.read if reads else self._adapter.write
        return self._issue((memory, host), transfer, memory.handle, offset, host)

    def _enqueue(self, checked: Checked) -> Event:
        return self._issue(checked.needs, self._adapter.enqueue, checked.commands)

    def _issue(self, needs: object, call: Callable[..., Handle], *arguments: object) -> Event:
        with self._unfinished.lock:
            queue = self._use()
            self._unfinished.retire_ended()
            event = self._device._own(call(queue.handle, *arguments), self._adapter.destroy_event, queue)
            return Event(self, event, self._unfinished.add(event, needs))
