"""Recognizes lack of memory, which libraries report in many ways."""

from tilework.core.errors import DeviceError, ErrorCode


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, DeviceError):
        return error.code in (ErrorCode.OUT_OF_HOST_MEMORY, ErrorCode.OUT_OF_DEVICE_MEMORY)
    return isinstance(error, MemoryError)
