"""Everything that native code needs from the operating system: threads, wait and wake, a clock, memory and variables.

A `@_per_system` function stands for the one of its name in `linux`, `macos` or `windows`. The target chooses which.
"""

# mypy: disable-error-code="empty-body"

from typing import Any

from tilework.backends.cpu.native import libc, linux, macos, windows
from tilework.backends.cpu.native.libc import ThreadMain as ThreadMain
from tilework.backends.cpu.native.types import Int32, Ptr, native, per_system

_per_system = per_system(linux=linux, macos=macos, windows=windows)

malloc, calloc, free = libc.malloc, libc.calloc, libc.free
memcpy, memset, memcmp = libc.memcpy, libc.memset, libc.memcmp
strcpy, strcmp = libc.strcpy, libc.strcmp


@_per_system
def start_thread(main: ThreadMain, argument: Ptr[Any]) -> bool:
    """Start a thread that Python does not know of. Returns False if the system allows no more."""


@_per_system
def thread_id() -> int:
    """Return the number that Python's `threading.get_native_id` would."""


@_per_system
def current_core() -> int:
    """Return the number of the core that this thread is on, or -1 if the system cannot say. It takes nanoseconds."""


@_per_system
def yield_core() -> None:
    """Let another thread that is waiting for this core run."""


@_per_system
def wait(word: Ptr[Int32], expected: int) -> None:
    """Sleep until `wake`, unless the word is no longer as expected. It may also return for no reason."""


@_per_system
def wake(word: Ptr[Int32]) -> None:
    """Wake a thread that waits on this word."""


@_per_system
def nanoseconds() -> int:
    """Read the clock of Python's `time.perf_counter_ns`."""


@_per_system
def allocate_lines(size: int) -> Ptr[Any]:
    """Allocate whole cache lines from the heap, or return null."""


@_per_system
def free_lines(block: Ptr[Any]) -> None:
    """Free what `allocate_lines` returned, which on Windows `free` cannot. Null is ignored."""


@_per_system
def map_block(size: int) -> Ptr[Any]:
    """Allocate zeroed, page-aligned bytes, or return null. A large block gets huge pages, where there are any."""


@_per_system
def prefer_huge_pages(block: Ptr[Any], size: int) -> None:
    """Ask for huge pages wherever a whole one fits in this memory."""


@_per_system
def unmap_block(block: Ptr[Any], size: int) -> None:
    """Free what `map_block` returned for this size. Null is ignored."""


@native
def environment_has(name: bytes, value: bytes) -> bool:
    """Whether an environment variable has this value. Null stands for one that is unset."""
    found = libc.getenv(name)
    return strcmp(found, value) == 0 if found and value else not found and not value
