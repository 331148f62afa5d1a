"""`OrtValue`: a tensor on the host or on a GPU, or any other value that a model takes or gives."""

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from tilework.backends.gpu import dlpack
from tilework.backends.gpu.dlpack import DeviceArray
from tilework.compat.onnxruntime import element_types
from tilework.compat.onnxruntime.devices import device_named
from tilework.compat.onnxruntime.errors import BindingError
from tilework.core.dtypes import DType
from tilework.core.errors import DeviceError, InputError
from tilework.runtime import Buffer, Device, device
from tilework.system.bounded_cache import BoundedCache

_DLPACK_HOST = 1
# A GPU replays a recorded run only for the same buffer objects, and clients bind the same addresses anew for each run.
_wrapped: BoundedCache[tuple[Device, int, int], Buffer] = BoundedCache(1024)


class Extent(NamedTuple):
    """The bytes that a tensor takes. Extents sort by device, and then by address."""

    device: str
    start: int
    end: int


class OrtValue:
    """A model's input or output. A tensor is dense, and shares the memory that it was made from wherever it can."""

    __slots__ = ("__weakref__", "_address", "_type", "_value")

    def __init__(self, value: Any, type_string: str = "", address: int | None = None) -> None:
        """Wrap what a model takes or gives. Users call the class methods instead."""
        self._value, self._type, self._address = value, type_string, address

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """Share an array's memory. It is copied if it is not dense and in this machine's byte order, or for a GPU."""
        if not isinstance(numpy_obj, np.ndarray):
            raise BindingError(f"an OrtValue is made from a NumPy array, not from a {type(numpy_obj).__name__}")
        dense = np.asarray(numpy_obj, element_types.buffer_type(numpy_obj.dtype), order="C")
        return cls(placed(dense, device_named(device_type, device_id, vendor_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> Self:
        """Share an array's memory, and read its bits as another type of the same size, such as bfloat16."""
        dtype, array = element_types.buffer_type(onnx_element_type), cls.ortvalue_from_numpy(data)._value
        if dtype.itemsize != array.itemsize:
            raise BindingError(f"the bits of {array.dtype} cannot be read as {dtype}, which has another size")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        """Allocate a tensor of zeros. `element_type` is a NumPy type or ONNX's code."""
        zeros = np.zeros(_checked_shape(shape), element_types.buffer_type(element_type))
        return cls(placed(zeros, device_named(device_type, device_id, vendor_id)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Share the memory of another library's dense tensor, or of a DLPack capsule."""
        if isinstance(data, np.ndarray) and data.flags.c_contiguous:
            return cls.ortvalue_from_numpy(data)
        capsule = data.__dlpack__() if hasattr(data, "__dlpack__") else data
        try:
            (kind, number), address, shape, dtype = dlpack.dense_tensor(capsule)
        except InputError as error:
            raise BindingError(str(error)) from None
        gpus = {code: name for name, code in dlpack.DEVICE_TYPES.items()}
        if kind != _DLPACK_HOST and kind not in gpus:
            raise BindingError(f"a tensor on DLPack's device type {kind} cannot be shared")
        where = None if kind == _DLPACK_HOST else device(f"{gpus[kind]}:{number}")
        return cls._at(address, shape, dtype, where, (capsule, data))

    @classmethod
    def _at(cls, address: int, shape: Sequence[int], dtype: DType, where: Device | None, owner: object = None) -> Self:
        """View memory that someone else has allocated. `owner` lives as long as the view."""
        sizes, address = _checked_shape(shape), operator.index(address)
        if not (size := math.prod(sizes) * dtype.itemsize):
            return cls(placed(np.empty(sizes, dtype), where))
        if address <= 0:
            raise BindingError(f"a tensor of shape {sizes} cannot lie at the address {address}")
        if where is None:
            interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
            array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
            return cls(array.view(dtype).reshape(sizes), address=address)
        if owner is not None:
            buffer = where.wrap(address, size, owner)
        elif (known := _wrapped.get((where, address, size))) is None:
            _wrapped.put((where, address, size), buffer := where.wrap(address, size))
        else:
            buffer = known
        return cls(DeviceArray(buffer, sizes, dtype, is_foreign=True), address=address)

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | DeviceArray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not self._type.startswith("seq(map")

    def data_type(self) -> str:
        """The type in ONNX's spelling, as in "tensor(float)"."""
        return element_types.type_string(self._value.dtype) if self.is_tensor() else self._type

    def element_type(self) -> int:
        """ONNX's code for the type of a tensor's elements."""
        return element_types.code_of(self._tensor.dtype)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def device_name(self) -> str:
        return self._value.device.kind if isinstance(self._value, DeviceArray) else "cpu"

    def data_ptr(self) -> int:
        """The address of a tensor's first element. The caller may then work on it with another library."""
        element_types.buffer_type(self._tensor.dtype)
        if isinstance(self._value, DeviceArray):
            self._value.is_shared = True
        return self._extent.start

    def numpy(self) -> np.ndarray:
        """The tensor as an array: its own memory on the host, and a copy from a GPU."""
        self._synchronize()
        return np.asarray(self._tensor)

    def update_inplace(self, data: "np.ndarray | OrtValue") -> None:
        """Overwrite the tensor with as many elements of the same type. Its address stays the same."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"update_inplace takes a NumPy array or an OrtValue, not a {type(data).__name__}")
        source = data if isinstance(data, OrtValue) else OrtValue.ortvalue_from_numpy(data)
        if (source._tensor.dtype, source._tensor.nbytes) != (self._tensor.dtype, self._tensor.nbytes):
            raise BindingError(f"{self!r} cannot take the elements of {source!r}")
        self._check_writable()
        source._synchronize()
        self._synchronize()
        self._assign(source._tensor)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        self._synchronize()
        return np.asarray(self._tensor, dtype, copy=copy)

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        return self._tensor.__dlpack__(stream=stream, **options)

    def __dlpack_device__(self) -> tuple[int | None, int]:
        return self._tensor.__dlpack_device__()

    def __repr__(self) -> str:
        if not self.is_tensor():
            return f"<OrtValue {self._type if self.has_value() else 'with no value'}>"
        return f"<OrtValue {self.data_type()} of shape {self.shape()} on {self.device_name()}>"

    @property
    def _tensor(self) -> np.ndarray | DeviceArray:
        if not isinstance(self._value, np.ndarray | DeviceArray):
            raise BindingError(f"{self!r} is not a tensor")
        return self._value

    @property
    def _extent(self) -> Extent:
        x = self._tensor
        if self._address is None:  # asking NumPy takes a microsecond
            self._address = (x.address or 0) if isinstance(x, DeviceArray) else x.ctypes.data
        return Extent(x.device.name if isinstance(x, DeviceArray) else "cpu", self._address, self._address + x.nbytes)

    def _check_writable(self) -> None:
        if isinstance(x := self._tensor, np.ndarray) and not x.flags.writeable:
            raise BindingError(f"{self!r} was made from a read-only array, so it cannot be written")

    def _assign(self, source: np.ndarray | DeviceArray) -> None:
        """Copy in a dense tensor of the same type and size."""
        if isinstance(x := self._tensor, DeviceArray):
            x.assign(source)
        else:
            np.copyto(x, np.asarray(source).reshape(x.shape), "no")

    def _synchronize(self) -> None:
        synchronize([self])


def synchronize(values: Sequence[OrtValue]) -> None:
    """Wait for the work of other libraries on the GPUs where they can reach any of these values."""
    shared = {x.device for each in values if isinstance(x := each._value, DeviceArray) and x.is_shared}
    for each in shared:
        each._adapter.synchronize()


def placed(x: np.ndarray | DeviceArray, where: Device | None) -> np.ndarray | DeviceArray:
    """A dense tensor on a GPU, or for None on the host. It is copied only if it lies elsewhere."""
    if isinstance(x, DeviceArray) and x.device is where:
        return x
    try:
        return np.asarray(x) if where is None else dlpack.joined(where, [np.asarray(x)], x.shape)
    except DeviceError as error:
        raise BindingError(str(error)) from None


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    """Copy each tensor into its counterpart, between any devices. The copies have ended when this returns."""
    if len(src) != len(dst):
        raise BindingError(f"{len(src)} tensors cannot be copied into {len(dst)}")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    if min(sizes, default=0) < 0:
        raise BindingError(f"the shape {sizes} has a negative size")
    return sizes
