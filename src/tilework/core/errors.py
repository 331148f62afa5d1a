"""The errors that Tilework raises on purpose."""

from enum import IntEnum

from tilework.core.location import Location


class TileworkError(Exception):
    """The base of every error that Tilework raises on purpose."""


class ModelError(TileworkError):
    """A model is damaged or invalid, or uses something that Tilework does not support."""


def require(condition: bool, message: str) -> None:
    """Raise `ModelError` with this message unless the condition holds."""
    if not condition:
        raise ModelError(message)


def supported(name: str, value: object, *choices: object) -> None:
    """Raise `ModelError` unless an attribute has one of the supported values."""
    require(value in choices, f"{name}={value!r} is not supported")


class InputError(TileworkError, ValueError):
    """An input or argument does not fit the model or kernel that it was given to."""


class CompileError(TileworkError):
    """A kernel cannot be compiled."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return f"{self.message}\n{self.location.excerpt()}" if self.location else self.message


class ErrorCode(IntEnum):
    """Why a device call failed. The names and numbers are those of oneAPI Unified Runtime's `ur_result_t`."""

    INVALID_OPERATION = 1
    INVALID_VALUE = 4
    INVALID_BINARY = 7
    INVALID_PROGRAM = 8
    INVALID_WORK_GROUP_SIZE = 15
    COMPILER_NOT_AVAILABLE = 16
    PROFILING_INFO_NOT_AVAILABLE = 17
    DEVICE_NOT_FOUND = 18
    INVALID_DEVICE = 19
    DEVICE_LOST = 20
    INVALID_WORK_DIMENSION = 26
    INVALID_KERNEL_NAME = 29
    INVALID_KERNEL_ARGUMENT_INDEX = 30
    INVALID_KERNEL_ARGUMENT_SIZE = 31
    INVALID_PROGRAM_EXECUTABLE = 36
    UNINITIALIZED = 37
    OUT_OF_HOST_MEMORY = 38
    OUT_OF_DEVICE_MEMORY = 39
    OUT_OF_RESOURCES = 40
    PROGRAM_BUILD_FAILURE = 41
    PROGRAM_LINK_FAILURE = 42
    UNSUPPORTED_FEATURE = 44
    INVALID_ARGUMENT = 45
    INVALID_NULL_HANDLE = 46
    INVALID_NULL_POINTER = 48
    INVALID_SIZE = 49
    INVALID_ENUMERATION = 53
    OVERLAPPING_REGIONS = 62
    UNKNOWN = 0x7FFFFFFE


class DeviceError(TileworkError):
    """A device is absent, or failed to do what was asked."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.UNKNOWN) -> None:
        super().__init__(message)
        self.code = code
