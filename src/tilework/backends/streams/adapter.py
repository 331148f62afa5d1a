"""The adapter for any driver with streams, events and graphs. CUDA and HIP each add a compiler."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from tilework.backends.streams import elf
from tilework.backends.streams.clock import Clock
from tilework.backends.streams.driver import Arguments, Driver
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import Adapter, BuildFailure, Built, Command, Copy, Form, Handle, Launch


@dataclass(frozen=True)
class CompilerOutput:
    """A compiler's or linker's output, with its log."""

    code: bytes
    log: str


@dataclass(frozen=True)
class Module:
    """A binary that is loaded on the device."""

    handle: Handle
    binary: bytes  # HIP goes on reading it after the load


@dataclass
class Span:
    """The two driver events that mark a command's start and end."""

    start: Handle
    end: Handle
    times: tuple[int, int] | None = None


@dataclass(frozen=True)
class Recording:
    """A command list, as an instantiated graph."""

    executable: Handle
    lock: threading.Lock = field(default_factory=threading.Lock)  # neither driver's graphs are safe across threads


class StreamAdapter(Adapter):
    """A runtime device on a `Driver`. A queue is a stream, and a buffer is its address."""

    is_gpu = True
    elf_machine: int

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._clock: Clock | None = None
        self._clock_lock = threading.Lock()

    @abstractmethod
    def translate(self, form: Form, code: bytes, options: Sequence[str], *, relocatable: bool) -> CompilerOutput:
        """Compile source or IL to a binary, or if `relocatable`, to an object for `combine`."""

    @abstractmethod
    def combine(self, objects: Sequence[bytes], options: Sequence[str]) -> CompilerOutput:
        """Link relocatable objects into a binary."""

    # Memory

    def allocate(self, size: int) -> int:
        with self._driver.current():
            return self._driver.allocate(size)

    def free(self, buffer: int) -> None:
        with self._driver.current():
            self._driver.free(buffer)

    def wrap(self, address: int, size: int) -> int:
        return address

    def address(self, buffer: int) -> int:
        return buffer

    # Programs

    def build(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        if form == "binary":
            return self._load(CompilerOutput(code, ""))
        return self._load(self.translate(form, code, options, relocatable=False))

    def compile(self, form: Form, code: bytes, options: Sequence[str]) -> Built:
        compiled = self.translate(form, code, options, relocatable=True)
        return Built(compiled.code, compiled.log)

    def link(self, objects: Sequence[bytes], options: Sequence[str]) -> Built:
        return self._load(self.combine(objects, options))

    def _load(self, compiled: CompilerOutput) -> Built:
        elf.sections(compiled.code, self.elf_machine)
        with self._driver.current():
            try:
                return Built(Module(self._driver.load_module(compiled.code), compiled.code), compiled.log)
            except DeviceError as error:
                if error.code != ErrorCode.INVALID_BINARY:
                    raise
                raise BuildFailure(f"the binary does not load on {self.limits.architecture}: {error}") from None

    def binary(self, program: Module) -> bytes:
        return program.binary

    def destroy_program(self, program: Module | bytes) -> None:
        if isinstance(program, Module):
            with self._driver.current():
                self._driver.unload_module(program.handle)

    # Queues

    def create_queue(self) -> Handle:
        with self._driver.current():
            with self._clock_lock:
                self._clock = self._clock or Clock(self._driver)
            return self._driver.create_stream()

    def destroy_queue(self, queue: Handle) -> None:
        with self._driver.current():
            self._driver.destroy_stream(queue)

    def synchronize(self) -> None:
        with self._driver.current():
            self._driver.synchronize()

    def stream(self, queue: Handle) -> int:
        return int(queue)

    def write(self, queue: Handle, buffer: int, offset: int, host: np.ndarray) -> Span:
        return self._timed(queue, lambda: self._driver.upload(queue, buffer + offset, host.ctypes.data, host.size))

    def read(self, queue: Handle, buffer: int, offset: int, host: np.ndarray) -> Span:
        return self._timed(queue, lambda: self._driver.download(queue, host.ctypes.data, buffer + offset, host.size))

    def enqueue(self, queue: Handle, commands: Sequence[Command]) -> Span:
        def submit() -> None:
            for command in commands:
                if isinstance(command, Launch):
                    self._driver.launch(queue, command, Arguments(command.arguments))
                else:
                    self._driver.copy(queue, *_addresses(command), command.size)

        return self._timed(queue, submit)

    def record(self, commands: Sequence[Command]) -> Recording:
        """Build a graph that runs the commands in order.

        Its nodes are added one by one, since stream capture is spoiled by what other threads do meanwhile.
        """
        driver = self._driver
        with driver.current():
            graph = driver.create_graph()
            try:
                last: list[Handle] = []
                for command in commands:
                    if isinstance(command, Launch):
                        last = [driver.add_launch(graph, last, command, Arguments(command.arguments))]
                    else:
                        last = [driver.add_copy(graph, last, *_addresses(command), command.size)]
                return Recording(driver.instantiate(graph))
            finally:
                driver.destroy_graph(graph)

    def replay(self, queue: Handle, recording: Recording) -> Span:
        with recording.lock:
            return self._timed(queue, lambda: self._driver.launch_executable(queue, recording.executable))

    def destroy_recording(self, recording: Recording) -> None:
        with self._driver.current():
            self._driver.destroy_executable(recording.executable)

    # Events

    def _timed(self, queue: Handle, submit: Callable[[], None]) -> Span:
        """Call `submit` between two events on the stream."""
        driver = self._driver
        with driver.current(), ExitStack() as on_failure:
            start = driver.create_event()
            on_failure.callback(driver.destroy_event, start)
            end = driver.create_event()
            on_failure.callback(driver.destroy_event, end)
            driver.record_event(start, queue)
            submit()
            driver.record_event(end, queue)
            on_failure.pop_all()
        return Span(start, end)

    def wait(self, event: Span) -> None:
        with self._driver.current():
            self._driver.wait(event.end)

    def is_done(self, event: Span) -> bool:
        with self._driver.current():
            return self._driver.is_done(event.end)

    def times(self, event: Span) -> tuple[int, int]:
        assert self._clock, "the event's queue made the clock"
        if event.times is None:
            with self._driver.current():
                event.times = self._clock.times(event.start, event.end)
        return event.times

    def destroy_event(self, event: Span) -> None:
        with self._driver.current():
            self._driver.destroy_event(event.start)
            self._driver.destroy_event(event.end)


def _addresses(copy: Copy) -> tuple[int, int]:
    return copy.destination + copy.destination_offset, copy.source + copy.source_offset
