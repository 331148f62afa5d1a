"""`IOBinding`: the buffers that a session reads its inputs from and writes its outputs in."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilework.backends.gpu import dlpack
from tilework.backends.gpu.dlpack import DeviceArray
from tilework.compat.onnxruntime import element_types
from tilework.compat.onnxruntime.aliasing import Placement, is_usable, place_outputs
from tilework.compat.onnxruntime.devices import device_named
from tilework.compat.onnxruntime.errors import BindingError
from tilework.compat.onnxruntime.values import OrtValue, placed, synchronize
from tilework.core import dtypes
from tilework.executor.model import Model
from tilework.executor.signature import nearest_hint
from tilework.runtime import Device
from tilework.runtime.backend import Backend

if TYPE_CHECKING:
    from tilework.compat.onnxruntime.session import InferenceSession


class _Output(NamedTuple):
    value: OrtValue  # it is empty until a run has made one
    device: Device | None = None  # where a run makes it; None is the host
    is_given: bool = False  # the buffer is the caller's, so a run cannot replace it with one of another shape


class IOBinding:
    """Inputs and outputs for `InferenceSession.run_with_iobinding`. It serves one run at a time.

    Memory that is bound by its address must stay valid for as long as it is bound.
    """

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, _Output] = {}
        self._placement: tuple[Backend, Placement] | None = None  # until a binding changes

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Bind an input to the dense tensor at an address. `element_type` is a NumPy type or ONNX's code."""
        dtype, device = element_types.buffer_type(element_type), device_named(device_type, device_id)
        self.bind_ortvalue_input(name, OrtValue._at(buffer_ptr, shape, dtype, device))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in (names := self._session._input_names):
            raise BindingError(f"the model has no input {name!r}{nearest_hint(name, list(names))}")
        self._inputs[name], self._placement = _checked(ortvalue), None

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind an output to the dense tensor at an address, or with no address, to a device.

        A run then allocates it there, and later runs write in the same memory while its shape stays the same.
        """
        device = device_named(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name], self._placement = _Output(OrtValue(None), device), None
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer for the output {name!r} needs an element_type and a shape")
        else:
            dtype = element_types.buffer_type(element_type)
            self.bind_ortvalue_output(name, OrtValue._at(buffer_ptr, shape, dtype, device))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if is_given := _checked(ortvalue).is_tensor():
            ortvalue._check_writable()
        self._outputs[name], self._placement = _Output(ortvalue, is_given=is_given), None

    def synchronize_inputs(self) -> None:
        synchronize(list(self._inputs.values()))

    def synchronize_outputs(self) -> None:
        """Do nothing, since the outputs are complete when a run returns."""

    def get_outputs(self) -> list[OrtValue]:
        """The outputs, in the order in which they were first bound."""
        return [each.value for each in self._outputs.values()]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(each) if each.is_tensor() else each._value for each in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs, self._placement = {}, None

    def clear_binding_outputs(self) -> None:
        self._outputs, self._placement = {}, None

    def _run(self, model: Model, caches: Mapping[str, str], types: Mapping[str, str]) -> None:
        """Run a model on these bindings. `caches` is as in `place_outputs`, and `types` has each output's."""
        backend = model._backend
        buffers = {name: x for name, (x, _, _) in self._outputs.items() if x.is_tensor() and _has_numbers(x._value)}
        if self._placement is None or self._placement[0] is not backend:
            # A buffer that a run has allocated is no cache, even once it is an input too, since it may have to grow.
            given = {name: past for name, past in caches.items() if name in buffers and self._outputs[name].is_given}
            self._placement = backend, place_outputs(self._inputs, buffers, given, backend)
        direct, states = self._placement[1]
        into: dict[str, Any] = {name: buffers[name]._value for name in direct}
        feeds = {name: x._value for name, x in self._inputs.items()}
        synchronize([*self._inputs.values(), *buffers.values()])
        if not backend.in_place:
            into = dict.fromkeys(self._staying_on_device(model)) | into
            misaligned = [
                name for name, x in feeds.items() if backend.holds(x) and not is_usable(self._inputs[name], backend)
            ]
            feeds |= {name: dlpack.joined(feeds[name].device, [feeds[name]], feeds[name].shape) for name in misaligned}
        results = model._run_into(feeds, into, states)
        for info in () if backend.in_place else model.outputs:
            if (
                isinstance(x := results.get(info.name), DeviceArray)
                and info.dtype
                and x.dtype == dtypes.storage(info.dtype)
            ):
                x.dtype = info.dtype  # kernels see bfloat16 and the like as their bits
        updated = {name for name, _ in states if results.get(name) is None}
        self._deliver({name: results[name] for name in self._outputs if name not in updated}, types)

    def _staying_on_device(self, model: Model) -> list[str]:
        """The outputs that a GPU need not send to the host: those that are bound to a GPU, or not at all."""
        on_host = {
            name
            for name, (value, device, _) in self._outputs.items()
            if device is None and not isinstance(value._value, DeviceArray)
        }
        return [x.name for x in model.outputs if x.name not in on_host and x.dtype != dtypes.string]

    def _deliver(self, results: Mapping[str, Any], types: Mapping[str, str]) -> None:
        """Put the results that a run has not written in their buffers there."""
        for name, x in results.items():
            value, _, is_given = self._outputs[name]
            if is_given and not _fits(value, x):
                raise BindingError(f"the output {name!r} is {OrtValue(x, types[name])!r}, but it is bound to {value!r}")
        for name, x in results.items():
            value, device, _ = self._outputs[name]
            if x is value._value and x is not None:
                continue
            if _fits(value, x):
                value._assign(x)
            else:
                made = OrtValue(placed(x, device) if _has_numbers(x) else x, types[name])
                self._outputs[name], self._placement = _Output(made, device), None


def _checked(value: object) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise TypeError(f"an OrtValue is needed, not a {type(value).__name__}\nhint: use OrtValue.ortvalue_from_numpy")
    return value


def _has_numbers(x: object) -> bool:
    return isinstance(x, np.ndarray | DeviceArray) and x.dtype != dtypes.string


def _fits(value: OrtValue, x: Any) -> bool:
    is_tensor = isinstance(x, np.ndarray | DeviceArray)
    return is_tensor and value.is_tensor() and (value._tensor.shape, value._tensor.dtype) == (x.shape, x.dtype)
