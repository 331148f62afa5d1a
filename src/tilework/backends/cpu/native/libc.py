"""The functions of standard C that native code calls, which are the same on every system."""

# mypy: disable-error-code="empty-body"

from typing import Any

from tilework.backends.cpu.native.types import FunctionPtr, Int32, Ptr, external

ThreadMain = FunctionPtr[[Ptr[Any]], Ptr[Any]]
CACHE_LINE = 64
LARGEST_BLOCK = 1 << 62  # rounding this up cannot overflow
THREAD_STACK = 8 << 20  # bytes, as is usual on Linux


@external
def malloc(size: int) -> Ptr[Any]: ...
@external
def calloc(count: int, size: int) -> Ptr[Any]: ...
@external
def free(block: Ptr[Any]) -> None: ...
@external
def memcpy(destination: Ptr[Any], source: Ptr[Any], size: int) -> Ptr[Any]: ...
@external
def memset(destination: Ptr[Any], byte: Int32, size: int) -> Ptr[Any]: ...
@external
def memcmp(a: Ptr[Any], b: Ptr[Any], size: int) -> Int32: ...
@external
def strcpy(destination: Ptr[Any], source: bytes) -> Ptr[Any]: ...
@external
def strcmp(a: bytes, b: bytes) -> Int32: ...
@external
def getenv(name: bytes) -> bytes: ...
