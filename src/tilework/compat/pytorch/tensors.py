"""Views of PyTorch's tensors as NumPy's arrays, and back."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

_BITS = {1: (torch.uint8, np.uint8), 2: (torch.uint16, np.uint16)}
# The types that NumPy lacks, which cross over as their bits.
_NAMES = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_TO_NUMPY = {getattr(torch, name): np.dtype(getattr(ml_dtypes, name)) for name in _NAMES}
_TO_TORCH = {ours: theirs for theirs, ours in _TO_NUMPY.items()}


def to_array(value: Any) -> np.ndarray:
    """View a tensor as an array, or make one of an integer.

    It goes by DLPack, since `Tensor.numpy` would forbid the caller ever to resize the tensor.
    """
    if not isinstance(value, torch.Tensor):
        return np.array(value, np.int64)
    tensor = value.detach().resolve_neg()
    if (dtype := _TO_NUMPY.get(tensor.dtype)) is None:
        return np.from_dlpack(tensor)
    array: np.ndarray = np.from_dlpack(tensor.view(_BITS[dtype.itemsize][0])).view(dtype)
    return array


def to_tensor(array: np.ndarray) -> Any:
    if (dtype := _TO_TORCH.get(array.dtype)) is None:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_BITS[array.itemsize][1])).view(dtype)


def byte_length(tensor: Any) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size()) if tensor.numel() else 0
