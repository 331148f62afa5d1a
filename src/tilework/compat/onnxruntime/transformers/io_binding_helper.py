"""Conversions between the names that ONNX Runtime, NumPy and PyTorch have for element types."""

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from tilework.compat.onnxruntime import element_types
from tilework.compat.onnxruntime.arguments import NodeArg
from tilework.core import dtypes
from tilework.system.stored_types import dtype_named

if TYPE_CHECKING:
    from tilework.compat.onnxruntime.session import InferenceSession


class TypeHelper:
    """Each method raises `ValueError` for a name that it does not know, or a type that the other library lacks."""

    @staticmethod
    def get_input_type(ort_session: "InferenceSession", name: str) -> str:
        return _type_of(name, ort_session.get_inputs(), "input")

    @staticmethod
    def get_output_type(ort_session: "InferenceSession", name: str) -> str:
        return _type_of(name, ort_session.get_outputs(), "output")

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in element_types.CODES_BY_TYPE_STRING:
            raise ValueError(f"{ort_type!r} is not the type of a tensor")
        return element_types.CODES_BY_TYPE_STRING[ort_type]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _numpy_type(element_types.dtype_of(TypeHelper.ort_type_to_onnx_type(ort_type)))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _torch_type(element_types.dtype_of(TypeHelper.ort_type_to_onnx_type(ort_type)))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return _torch_type(np.dtype(numpy_type))

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        try:
            return _numpy_type(dtype_named(str(torch_type).removeprefix("torch.")))
        except AttributeError:
            raise ValueError(f"NumPy has no type for {torch_type}") from None

    @staticmethod
    def get_io_onnx_type_map(ort_session: "InferenceSession") -> dict[str, int]:
        return {name: TypeHelper.ort_type_to_onnx_type(kind) for name, kind in _types(ort_session).items()}

    @staticmethod
    def get_io_numpy_type_map(ort_session: "InferenceSession") -> dict[str, type]:
        return {name: TypeHelper.ort_type_to_numpy_type(kind) for name, kind in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: "InferenceSession") -> dict[str, Any]:
        return {name: TypeHelper.ort_type_to_torch_type(kind) for name, kind in _types(ort_session).items()}


def _types(session: "InferenceSession") -> dict[str, str]:
    return {each.name: each.type for each in session.get_inputs() + session.get_outputs()}


def _type_of(name: str, arguments: list[NodeArg], side: str) -> str:
    for each in arguments:
        if each.name == name:
            return each.type
    raise ValueError(f"the model has no {side} {name!r}")


def _numpy_type(dtype: dtypes.DType) -> type:
    if dtype not in dtypes.SUPPORTED and dtype.kind != "c":
        raise ValueError(f"NumPy has no type of numbers for {dtype}")
    scalar: type = bool if dtype == dtypes.bool_ else dtype.type
    return scalar


def _torch_type(dtype: dtypes.DType) -> Any:
    torch = importlib.import_module("torch")
    if not isinstance(found := getattr(torch, dtype.name, None), torch.dtype):
        raise ValueError(f"PyTorch has no type for {dtype}")
    return found
