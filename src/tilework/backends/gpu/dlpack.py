"""Arrays on a GPU, passed in and out through DLPack without a copy. The structures are those of dlpack.h."""

import ctypes
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import InputError
from tilework.runtime import Buffer, Device, Queue
from tilework.system.capsules import capsule_pointer
from tilework.system.stored_types import dtype_named

DEVICE_TYPES = {"cuda": 2, "hip": 10}
_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_BFLOAT = 4


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule: object) -> _Tensor:
    return _Tensor.from_address(capsule_pointer(capsule, b"dltensor"))


def dense_tensor(capsule: object) -> tuple[tuple[int, int], int, tuple[int, ...], DType]:
    """The device, address, shape and type of the dense tensor in a capsule. The capsule keeps its memory alive."""
    try:
        tensor = _tensor_in(capsule)
    except ValueError:
        raise TypeError(f"a {type(capsule).__name__} has no __dlpack__, and is not an unused DLPack capsule") from None
    shape, _, is_dense = _layout(tensor)
    if not is_dense:
        raise InputError("a shared tensor must be contiguous\nhint: in PyTorch, pass x.contiguous()")
    if (dtype := _element_type(tensor)) is None:
        raise InputError(f"DLPack's type {tensor.code} of {tensor.bits} bits is not supported")
    return (tensor.device_type, tensor.device_id), tensor.data + tensor.byte_offset, shape, dtype


def _layout(tensor: _Tensor) -> tuple[tuple[int, ...], list[int], bool]:
    """A tensor's shape, its strides in elements, and whether it is dense."""
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    steps = tensor.strides[: tensor.ndim] if tensor.strides and 0 not in shape else dense
    return shape, steps, all(size <= 1 or a == b for size, a, b in zip(shape, steps, dense, strict=True))


def _element_type(tensor: _Tensor) -> DType | None:
    if (tensor.code, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1):
        return dtype_named("bfloat16")
    wanted = _KINDS.get(tensor.code), tensor.bits, tensor.lanes
    return next((each for each in dtypes.SUPPORTED if (each.kind, 8 * each.itemsize, 1) == wanted), None)


def _bytes_of(x: np.ndarray) -> np.ndarray:
    """View a dense array as bytes, since the buffer protocol does not take types such as bfloat16."""
    return x.reshape(-1).view(np.uint8)


def _place(device: Device) -> tuple[int | None, int]:
    """Return a device's DLPack type and index. The type is None if DLPack cannot share its memory."""
    return DEVICE_TYPES.get(device.kind), device._adapter.index


class BorrowedArray:
    """Another library's array on our device. It lies in the `nbytes` from `address` on, and `strides` are in bytes."""

    def __init__(self, source: Any, strided: bool) -> None:
        self._source, self.strided = source, strided
        try:
            capsule = source.__dlpack__()  # `tensor` lies inside it
            tensor = _tensor_in(capsule)
        except (BufferError, RuntimeError) as error:
            raise InputError(f"a device array cannot be shared: {error}") from None
        self.shape, steps, is_dense = _layout(tensor)
        if (dtype := _element_type(tensor)) is None:
            raise InputError(f"a device array of type {getattr(source, 'dtype', tensor.code)} is not supported")
        self.dtype = dtype
        if not (strided or is_dense):
            raise InputError("a device array must be contiguous\nhint: in PyTorch, pass x.contiguous()")
        self.strides = tuple(step * self.dtype.itemsize for step in steps)
        reaches = [max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        self._lowest: int = sum(min(reach, 0) for reach in reaches)
        self.address: int = tensor.data + tensor.byte_offset + self._lowest
        self.nbytes: int = (sum(map(abs, reaches)) + self.dtype.itemsize) * all(self.shape)

    def acquire(self, queue: Queue) -> tuple[int, object]:
        """Return the array's address, and an object that must live while the address is in use.

        The queue is made to wait for whatever work fills the array.
        """
        capsule = self._source.__dlpack__(stream=queue.handle)
        tensor = _tensor_in(capsule)
        return tensor.data + tensor.byte_offset + self._lowest, capsule


def borrow(value: object, device: Device, strided: bool = False) -> BorrowedArray | None:
    """Wrap `value` if it is another library's array on this device, and otherwise return None.

    An array on another GPU raises `InputError`.
    """
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    kind, index = value.__dlpack_device__()
    if (kind, index) == _place(device):
        return BorrowedArray(value, strided)
    if kind in DEVICE_TYPES.values() and not isinstance(value, DeviceArray):
        raise InputError(f"an array is on another GPU; move it to {device.name}, or to the host")
    return None


class DeviceArray:
    """A model's output on a GPU. Take it with `from_dlpack`, or copy it to the host with `np.asarray`."""

    def __init__(
        self,
        buffer: Buffer,
        shape: tuple[int, ...],
        dtype: DType,
        recycle: Callable[[Buffer, bool], None] = lambda freed, was_shared: None,
        is_foreign: bool = False,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._buffer, self._recycle = buffer, recycle
        self.is_shared = is_foreign  # whether another library may have queued work on it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def device(self) -> Device:
        return self._buffer.device

    @property
    def address(self) -> int | None:
        return self._buffer.address

    def __del__(self) -> None:
        self._recycle(self._buffer, self.is_shared)

    def __dlpack_device__(self) -> tuple[int | None, int]:
        return _place(self._buffer.device)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """Export the array as a DLPack capsule. The run has finished, so `stream` has nothing to wait for."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("this array can only be shared, on its own device")
        self.is_shared = True
        is_bfloat16 = dtypes.is_bfloat16(self.dtype)
        # NumPy makes the capsule, so that its native deleter keeps this object alive. It never reads the elements.
        interface = {
            "data": (self._buffer.address, False),
            "shape": self.shape,
            "typestr": (dtypes.uint16 if is_bfloat16 else self.dtype).str,
            "version": 3,
        }
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _BFLOAT if is_bfloat16 else tensor.code
        return capsule

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("this array is on a GPU, so it cannot be read without a copy")
        host = np.empty(self.shape, self.dtype)
        if host.size:
            self._buffer.device.queue().read(self._buffer, _bytes_of(host)).wait()
        return host if dtype is None else host.astype(dtype)

    def assign(self, source: "np.ndarray | DeviceArray") -> None:
        """Overwrite the array with a dense one of as many bytes, from anywhere."""
        if not self.nbytes:
            return
        queue = self.device.queue()
        if isinstance(source, DeviceArray) and source.device is self.device:
            ours, theirs = self.address, source.address
            if ours is not None and theirs is not None and abs(ours - theirs) < self.nbytes:
                source = joined(self.device, [source], source.shape)  # a driver's copy must not overlap itself
            queue.copy(self._buffer, source._buffer, self.nbytes).wait()
        else:
            queue.write(self._buffer, _bytes_of(np.asarray(source))).wait()

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self._buffer.device.name}>"


def joined(device: Device, parts: Sequence[Any], shape: tuple[int, ...]) -> DeviceArray:
    """Copy dense arrays of one size, from the host or the device, one after another into a new array of `shape`."""
    size, queue, loans = parts[0].nbytes, device.queue(), []
    buffer = device.allocate(max(size * len(parts), 1))
    try:
        for number, part in enumerate(parts if size else ()):
            if isinstance(part, np.ndarray):
                queue.write(buffer, _bytes_of(part), number * size)
            elif isinstance(part, DeviceArray):
                queue.copy(buffer, part._buffer, size, number * size)
            else:
                address, loan = part.acquire(queue)
                loans.append(loan)
                queue.copy(buffer, device.wrap(address, size), size, number * size)
    finally:
        queue.finish()
    return DeviceArray(buffer, shape, parts[0].dtype)
