"""The standard `onnx.backend` interface. This module is itself a back end, as `onnx.backend.test` expects.

import tilework.compat.onnx_backend as backend
outputs = backend.prepare(model).run([x])
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tilework.api.compile import compile
from tilework.core.errors import DeviceError, InputError
from tilework.executor.model import Model
from tilework.runtime.backend import find_backend

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A compiled model, from `prepare`."""

    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        self._model, self._outputs = model, list(outputs)
        self._results = base.namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model. `inputs` is a dict by name, a list in the model's order, or the model's only array."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) > len(self._model.inputs):
                raise InputError(f"{len(given)} inputs were given, but the model takes {len(self._model.inputs)}")
            inputs = {info.name: x for info, x in zip(self._model.inputs, given, strict=False)}
        results = self._model.run(inputs)
        outputs: tuple[Any, ...] = self._results(*(results[name] for name in self._outputs))
        return outputs


class Backend(base.Backend):
    """Tilework as an ONNX back end. A `device` is ONNX's "CPU" or "CUDA:1", or one of Tilework's, such as "opencl"."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Compile a model. Of the keyword arguments, `threads` and `shapes` are as for `tilework.compile`."""
        options = {name: kwargs[name] for name in ("threads", "shapes") if name in kwargs}
        return BackendRep(compile(model, device.lower(), **options), [each.name for each in model.graph.output])

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run a single node, by wrapping it in a model."""
        names = list(filter(None, node.input))
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise InputError(f"{len(inputs)} inputs were given, but the node takes {len(names)}")
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], "node", [_declared(*each) for each in feeds.items()], results)
        version = kwargs.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            find_backend(device.lower())
        except (DeviceError, InputError):
            return False
        return True


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = np.asarray(value[0]).dtype if value else np.dtype(np.float32)
        return onnx.helper.make_tensor_sequence_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), None)
    array = np.asarray(value)
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
