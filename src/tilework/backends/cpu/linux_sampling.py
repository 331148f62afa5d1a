"""Linux's two ways to sample a thread of this process without privilege. A port replaces this module too."""

import ctypes
import fcntl
import functools
import mmap
import os
import platform
import signal
import struct
import time
from abc import ABC, abstractmethod

import numpy as np

from tilework.backends.cpu import linux
from tilework.backends.cpu.pool import permanent_code
from tilework.runtime.lifetimes import keep_for_ever

_CALLS = {
    "x86_64": {"perf_event_open": 298, "timer_create": 222, "timer_settime": 223, "timer_delete": 226},
    "aarch64": {"perf_event_open": 241, "timer_create": 107, "timer_settime": 110, "timer_delete": 111},
}
# A sample holds the top of the stack, where a call into the C library has left the way back to the kernel's line.
_STACK_WORDS = 16
SAMPLE_WORDS = 3 + _STACK_WORDS
RING_SAMPLES = 1024  # at least
_MACHINE = platform.machine()
_libc = ctypes.CDLL(None, use_errno=True)
_syscall = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_void_p] * 6, use_errno=True)(("syscall", _libc))


def _call(name: str, *arguments: object) -> int:
    if (result := _syscall(_CALLS[_MACHINE][name], *arguments, *[None] * (5 - len(arguments)))) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def _from_ring(ring: np.ndarray, start: int, end: int) -> np.ndarray:
    part = ring[start % len(ring) :][: end - start]
    return np.concatenate([part, ring[: end - start - len(part)]])


class ThreadSampler(ABC):
    """Notes where one thread is, every `interval` nanoseconds. It starts paused."""

    name: str
    interrupts: bool  # whether it breaks into the thread's system calls
    lost = 0

    @abstractmethod
    def __init__(self, thread: int, interval: int, asleep: int = 0) -> None:
        """`asleep` is null, or the address of an int32 that is 1 while the thread sleeps. Raises `OSError`."""

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def read(self) -> np.ndarray:
        """The samples since the last call.

        A row is an address, a time on the monotonic clock, and then words that may be return addresses, inmost first.
        """

    @abstractmethod
    def close(self) -> None: ...


# From linux/perf_event.h. The attribute's fields: type, size, config, period, what a sample holds, what `read` gives,
# flags, and further on the registers and the bytes of stack to sample, and the clock.
_ATTRIBUTE = struct.Struct("=IIQQQQQ32xQIi")
_SOFTWARE, _CPU_CLOCK, _READ_LOST = 1, 0, 16
_CONTENTS = 1 | 1 << 2 | 1 << 12 | 1 << 13  # IP, TIME, REGS_USER, STACK_USER
_REGISTER = {"x86_64": 1 << 7, "aarch64": 1 << 30}  # the link register; x86 has none, so its stack pointer fills in
_FLAGS = 1 | 1 << 5 | 1 << 6 | 1 << 25  # disabled, exclude_kernel, exclude_hv, use_clockid
_CLOSE_ON_EXEC, _ENABLE, _DISABLE = 8, 0x2400, 0x2401
_HEAD, _TAIL = 128, 129  # among the words of the first page
_LOST, _THROTTLE, _UNTHROTTLE, _SAMPLE = 2, 5, 6, 9
# A sample's record: header, address, time, ABI, register, the stack's size, the stack, and how much of it is filled.
_RECORD_WORDS = 7 + _STACK_WORDS
_COLUMNS = [1, 2, 4, *range(6, 6 + _STACK_WORDS)]
_RING_BYTES = 256 << 10  # these pages are locked, and by default a user may lock twice as many for each processor


class PerfSampler(ThreadSampler):
    """The kernel's software clock, which runs while the thread does."""

    name, interrupts = "perf", False

    def __init__(self, thread: int, interval: int, asleep: int = 0) -> None:
        self._interval, self._throttled_at, self._lost_to_throttling, self._lost_to_room = interval, 0, 0, 0
        try:
            self._file = self._open(thread, _READ_LOST)
        except OSError:  # before Linux 6.0, only the ring tells of losses
            self._file = self._open(thread, 0)
        try:
            self._mapping = mmap.mmap(self._file, mmap.PAGESIZE + _RING_BYTES)
        except OSError:
            os.close(self._file)
            raise
        self._words = np.frombuffer(self._mapping, np.int64)

    def _open(self, thread: int, read_format: int) -> int:
        first = _SOFTWARE, _ATTRIBUTE.size, _CPU_CLOCK, self._interval, _CONTENTS, read_format, _FLAGS
        last = _REGISTER[_MACHINE], 8 * _STACK_WORDS, time.CLOCK_MONOTONIC
        attribute = ctypes.create_string_buffer(_ATTRIBUTE.pack(*first, *last))
        return _call("perf_event_open", attribute, thread, -1, -1, _CLOSE_ON_EXEC)

    def resume(self) -> None:
        fcntl.ioctl(self._file, _ENABLE, 0)

    def pause(self) -> None:
        fcntl.ioctl(self._file, _DISABLE, 0)

    def read(self) -> np.ndarray:
        head, tail = self._words[_HEAD], self._words[_TAIL]
        counts = np.frombuffer(os.read(self._file, 16), np.int64)  # the call also orders the reads around it
        records = _from_ring(self._words[mmap.PAGESIZE // 8 :], tail // 8, head // 8)
        self._words[_TAIL] = head
        samples = self._samples_in(records)
        self.lost = self._lost_to_throttling + int(counts[1] if len(counts) > 1 else self._lost_to_room)
        return samples

    def _samples_in(self, records: np.ndarray) -> np.ndarray:
        """A record starts with a word that has its kind at the bottom, and its size in bytes at the top."""
        parts = [records[:0]]
        while len(records):
            headers = records[::_RECORD_WORDS]
            others = np.flatnonzero((headers & 0xFFFF != _SAMPLE) | (headers >> 48 != 8 * _RECORD_WORDS))
            end = others[0] * _RECORD_WORDS if len(others) else len(records)
            parts.append(records[:end])
            if len(records := records[end:]):
                self._note(int(records[0] & 0xFFFF), records[1:3].tolist())
                records = records[(records[0] >> 48) // 8 :]
        return np.concatenate(parts).reshape(-1, _RECORD_WORDS)[:, _COLUMNS]

    def _note(self, kind: int, fields: list[int]) -> None:
        if kind == _LOST:
            self._lost_to_room += fields[1]
        elif kind == _THROTTLE:
            self._throttled_at = fields[0]
        elif kind == _UNTHROTTLE and self._throttled_at:
            self._lost_to_throttling += (fields[0] - self._throttled_at) // self._interval

    def close(self) -> None:
        del self._words
        self._mapping.close()
        os.close(self._file)


_WRITTEN, _TAKEN, _DROPPED, _ASLEEP, _RING_HEADER = range(5)
# In ucontext_t, the offsets of the program counter, the stack pointer and the same register as above.
_SAVED = {"x86_64": (168, 160, 160), "aarch64": (440, 432, 424)}
_ACTION = struct.Struct("=Q128xi12x")  # struct sigaction: the handler and flags
_EVENT = struct.Struct("=Qiii44x")  # struct sigevent: the value, signal, manner and thread
_TIMES = struct.Struct("=4q")  # struct itimerspec
_WITH_INFO_AND_RESTART, _TO_THREAD = 0x10000004, 4
_spare_rings: list[np.ndarray] = []  # never freed, since a deleted timer's last signal may still be on its way


def handler_module(triple: str) -> str:
    architecture = triple.partition("-")[0]
    counter, stack, link = _SAVED[architecture]
    return f"""target triple = "{triple}"
{linux.thread_primitives(architecture)}
define void @on_signal(i32 %signal, ptr %info, ptr %context) {{
entry:
  %cause.at = getelementptr i8, ptr %info, i64 8
  %cause = load i32, ptr %cause.at
  %from.timer = icmp eq i32 %cause, -2  ; SI_TIMER
  br i1 %from.timer, label %look, label %done
look:
  %ring.at = getelementptr i8, ptr %info, i64 24  ; si_value
  %ring = load ptr, ptr %ring.at
  %asleep.at.at = getelementptr i64, ptr %ring, i64 {_ASLEEP}
  %asleep.at = load ptr, ptr %asleep.at.at
  %never.sleeps = icmp eq ptr %asleep.at, null
  br i1 %never.sleeps, label %measure, label %ask
ask:
  %asleep = load atomic i32, ptr %asleep.at monotonic, align 4
  %awake = icmp eq i32 %asleep, 0
  br i1 %awake, label %measure, label %done
measure:
  %written = load i64, ptr %ring
  %taken.at = getelementptr i64, ptr %ring, i64 {_TAKEN}
  %taken = load atomic i64, ptr %taken.at acquire, align 8
  %held = sub i64 %written, %taken
  %full = icmp uge i64 %held, {RING_SAMPLES}
  br i1 %full, label %drop, label %write
drop:
  %dropped.at = getelementptr i64, ptr %ring, i64 {_DROPPED}
  atomicrmw add ptr %dropped.at, i64 1 monotonic
  br label %done
write:
  %counter.at = getelementptr i8, ptr %context, i64 {counter}
  %counter = load i64, ptr %counter.at
  %now = call i64 @nanoseconds()
  %rows = getelementptr i64, ptr %ring, i64 {_RING_HEADER}
  %row = urem i64 %written, {RING_SAMPLES}
  %address.at = getelementptr [{SAMPLE_WORDS} x i64], ptr %rows, i64 %row
  store i64 %counter, ptr %address.at
  %time.at = getelementptr i64, ptr %address.at, i64 1
  store i64 %now, ptr %time.at
  %saved.link.at = getelementptr i8, ptr %context, i64 {link}
  %link = load i64, ptr %saved.link.at
  %link.at = getelementptr i64, ptr %address.at, i64 2
  store i64 %link, ptr %link.at
  %stack.at = getelementptr i8, ptr %context, i64 {stack}
  %stack = load ptr, ptr %stack.at
  %top = load <{_STACK_WORDS} x i64>, ptr %stack, align 1
  %top.at = getelementptr i64, ptr %address.at, i64 3
  store <{_STACK_WORDS} x i64> %top, ptr %top.at, align 8
  %more = add i64 %written, 1
  store atomic i64 %more, ptr %ring release, align 8
  br label %done
done:
  ret void
}}
"""


@functools.cache
def _install_handler() -> int:
    """On a real-time signal that nobody uses, so that SIGPROF stays free for other profilers. It is never removed."""
    action = _ACTION.pack(permanent_code(handler_module, "on_signal")["on_signal"], _WITH_INFO_AND_RESTART)
    present, blocked = ctypes.create_string_buffer(_ACTION.size), signal.pthread_sigmask(signal.SIG_BLOCK, ())
    for number in reversed(range(signal.SIGRTMIN, signal.SIGRTMAX)):
        free = number not in blocked and _libc.sigaction(number, None, present) == 0 and not _ACTION.unpack(present)[0]
        if free and _libc.sigaction(number, action, None) == 0:
            return number
    raise OSError("every real-time signal is in use")


class TimerSampler(ThreadSampler):
    """A timer signal. It follows the monotonic clock, since timers on a thread's own clock fire only at ticks."""

    name, interrupts = "timer", True

    def __init__(self, thread: int, interval: int, asleep: int = 0) -> None:
        number, self._interval, timer = _install_handler(), interval, ctypes.c_int()
        self._ring = _spare_rings.pop() if _spare_rings else self._new_ring()
        self._ring[:_RING_HEADER] = 0, 0, 0, asleep
        event = _EVENT.pack(self._ring.ctypes.data, number, _TO_THREAD, thread)
        try:
            _call("timer_create", time.CLOCK_MONOTONIC, event, ctypes.byref(timer))
        except OSError:
            _spare_rings.append(self._ring)
            raise
        self._timer = timer.value

    @staticmethod
    def _new_ring() -> np.ndarray:
        keep_for_ever(ring := np.zeros(_RING_HEADER + SAMPLE_WORDS * RING_SAMPLES, np.int64))
        return ring

    def resume(self) -> None:
        # It keeps to one beat, so that runs shorter than the interval get their share of samples.
        first = self._interval - time.monotonic_ns() % self._interval
        _call("timer_settime", self._timer, 0, _TIMES.pack(*divmod(self._interval, 10**9), *divmod(first, 10**9)), None)

    def pause(self) -> None:
        _call("timer_settime", self._timer, 0, bytes(_TIMES.size), None)

    def read(self) -> np.ndarray:
        written, taken, self.lost = self._ring[:_ASLEEP].tolist()
        samples = _from_ring(self._ring[_RING_HEADER:].reshape(-1, SAMPLE_WORDS), taken, written)
        self._ring[_TAKEN] = written
        return samples

    def close(self) -> None:
        _call("timer_delete", self._timer)
        _spare_rings.append(self._ring)
