"""Everything that native code needs from the operating system: threads, wait and wake, a clock, memory and variables.

This is the version for Linux. A port replaces this module.
"""

# mypy: disable-error-code="empty-body"

import ctypes
from typing import Any

from tilework.backends.cpu.linux import HUGE_PAGE
from tilework.backends.cpu.native.intrinsics import address_of, architecture_is
from tilework.backends.cpu.native.types import NULL, FunctionPtr, Int32, Ptr, external, native, structure

ThreadMain = FunctionPtr[[Ptr[Any]], Ptr[Any]]
_CLOCK_MONOTONIC = 1
_FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 128, 129
_PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS, _MAP_FAILED, _MADV_HUGEPAGE = 0x3, 0x22, -1, 14
_CACHE_LINE = 64
_LARGEST_BLOCK = 1 << 62  # rounding this up cannot overflow


@structure
class _Timespec(ctypes.Structure):
    seconds: int
    nanoseconds: int


@external
def malloc(size: int) -> Ptr[Any]: ...
@external
def calloc(count: int, size: int) -> Ptr[Any]: ...
@external
def free(block: Ptr[Any]) -> None: ...
@external
def memcpy(destination: Ptr[Any], source: Ptr[Any], size: int) -> Ptr[Any]: ...
@external
def memmove(destination: Ptr[Any], source: Ptr[Any], size: int) -> Ptr[Any]: ...
@external
def memset(destination: Ptr[Any], byte: Int32, size: int) -> Ptr[Any]: ...
@external
def memcmp(a: Ptr[Any], b: Ptr[Any], size: int) -> Int32: ...
@external
def strcpy(destination: Ptr[Any], source: bytes) -> Ptr[Any]: ...
@external
def strcmp(a: bytes, b: bytes) -> Int32: ...


# Only this module calls these.
@external
def aligned_alloc(alignment: int, size: int) -> Ptr[Any]: ...
@external
def clock_gettime(clock: Int32, time: _Timespec) -> Int32: ...
@external
def getenv(name: bytes) -> bytes: ...
@external
def madvise(address: Ptr[Any], length: int, advice: Int32) -> Int32: ...
@external
def mmap(address: Ptr[Any], length: int, protection: Int32, flags: Int32, file: Int32, offset: int) -> Ptr[Any]: ...
@external
def munmap(address: Ptr[Any], length: int) -> Int32: ...
@external
def pthread_create(thread: Ptr[int], attributes: Ptr[Any], main: ThreadMain, argument: Ptr[Any]) -> Int32: ...
@external
def sched_getcpu() -> Int32: ...
@external
def sched_yield() -> Int32: ...
@external
def syscall(number: int, *arguments: object) -> int: ...


@native
def start_thread(main: ThreadMain, argument: Ptr[Any]) -> bool:
    """Start a thread that Python does not know of. Returns False if the system allows no more."""
    thread = 0
    return pthread_create(address_of(thread), NULL, main, argument) == 0


@native
def thread_id() -> int:
    return syscall(178 if architecture_is("aarch64") else 186)  # gettid


@native
def current_core() -> int:
    """Return the number of the core that this thread is on, or -1 if the system cannot say. It takes nanoseconds."""
    return sched_getcpu()


@native
def yield_core() -> None:
    """Let another thread that is waiting for this core run."""
    sched_yield()


@native
def wait(word: Ptr[Int32], expected: int) -> None:
    """Sleep until `wake`, unless the word is no longer as expected. It may also return for no reason."""
    _futex(word, _FUTEX_WAIT_PRIVATE, expected)


@native
def wake(word: Ptr[Int32]) -> None:
    """Wake a thread that waits on this word."""
    _futex(word, _FUTEX_WAKE_PRIVATE, 1)


@native
def _futex(word: Ptr[Int32], operation: int, value: int) -> None:
    syscall(98 if architecture_is("aarch64") else 202, word, operation, value, NULL)


@native
def nanoseconds() -> int:
    """Read the clock of Python's `time.monotonic_ns`."""
    time = _Timespec()
    clock_gettime(_CLOCK_MONOTONIC, time)
    return time.seconds * 1_000_000_000 + time.nanoseconds


@native
def environment_has(name: bytes, value: bytes) -> bool:
    """Whether an environment variable has this value. Null stands for one that is unset."""
    found = getenv(name)
    return strcmp(found, value) == 0 if found and value else not found and not value


@native
def allocate_lines(size: int) -> Ptr[Any]:
    """Allocate whole cache lines from the heap, for `free`, or return null."""
    return aligned_alloc(_CACHE_LINE, -(-size // _CACHE_LINE) * _CACHE_LINE)


@native
def map_block(size: int) -> Ptr[Any]:
    """Allocate zeroed, page-aligned bytes, or return null. A large block gets huge pages."""
    if not 0 <= size <= _LARGEST_BLOCK:
        return NULL
    length = _mapped_length(size)
    slack = HUGE_PAGE if length >= HUGE_PAGE else 0
    mapping = mmap(NULL, length + slack, _PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS, -1, 0)
    if int(mapping) == _MAP_FAILED:
        return NULL
    if not slack:
        return mapping
    # A huge page must be aligned to its size, so more was mapped, and the two ends go back.
    skipped = -int(mapping) % HUGE_PAGE
    block = mapping + skipped
    if skipped:
        munmap(mapping, skipped)
    munmap(block + length, slack - skipped)
    prefer_huge_pages(block, length)
    return block


@native
def prefer_huge_pages(block: Ptr[Any], size: int) -> None:
    """Ask for huge pages wherever a whole one fits in this memory."""
    skipped = -int(block) % HUGE_PAGE
    if size >= skipped + HUGE_PAGE:
        madvise(block + skipped, (size - skipped) // HUGE_PAGE * HUGE_PAGE, _MADV_HUGEPAGE)


@native
def unmap_block(block: Ptr[Any], size: int) -> None:
    """Free what `map_block` returned for this size. Null is ignored."""
    if block:
        munmap(block, _mapped_length(size))


@native
def _mapped_length(size: int) -> int:
    return -(-size // HUGE_PAGE) * HUGE_PAGE if size >= HUGE_PAGE // 4 else max(size, 1)
