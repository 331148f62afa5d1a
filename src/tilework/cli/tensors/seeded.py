"""Makes up seeded inputs. A model declares only names, types and shapes, so the names suggest what values it takes."""

import math
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import InputError
from tilework.executor.signature import TensorInfo, shape_text

# The first key found in a dimension's name gives its size.
USUAL_SIZES = {"batch": 1, "past": 0, "seq": 128, "length": 128, "channel": 3, "height": 224, "width": 224}
OTHER_SIZE = 32  # survives the five halvings of a typical image network
TOKEN_IDS = 100  # fewer than any real vocabulary


def choose_dimensions(inputs: Sequence[TensorInfo], requested: Mapping[str, int]) -> dict[str, int]:
    """A size for every named dimension of the inputs."""
    sizes: dict[str, int] = {}
    for info in inputs:
        for axis, name in enumerate(info.shape or ()):
            if isinstance(name, str):
                by_position = 1 if axis == 0 else OTHER_SIZE
                sizes.setdefault(name, next((n for key, n in USUAL_SIZES.items() if key in name.lower()), by_position))
    for name in requested:
        if name not in sizes:
            known = f"they are {', '.join(map(repr, sizes))}" if sizes else "all their sizes are fixed"
            raise InputError(f"{name!r} is not among the named dimensions of the model's inputs; {known}")
    return {**sizes, **requested}


def seeded_inputs(inputs: Sequence[TensorInfo], dimensions: Mapping[str, int], seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    feeds = {}
    for info in inputs:
        if info.shape is None or info.kind != "tensor":
            raise InputError(f"cannot make up input {info.name!r}, which is not a tensor of a known rank")
        shape = tuple(dimensions[size] if isinstance(size, str) else size for size in info.shape)
        if math.prod(max(size, 1) for size in shape) > sys.maxsize // 8:
            raise InputError(f"input {info.name!r} would have shape {shape_text(shape)}, which is too large")
        feeds[info.name] = np.array(_values(info, shape, random), info.dtype, order="C")
    return feeds


def _values(info: TensorInfo, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    name = info.name.lower()
    if "mask" in name:
        return np.ones(shape)
    if info.dtype == dtypes.string:
        return np.char.add("word", random.integers(TOKEN_IDS, size=shape).astype(str))
    if "float" in info.dtype.name:
        return random.standard_normal(shape)
    if "type" in name or "segment" in name:
        return np.zeros(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if dtypes.is_integer(info.dtype) and ("ids" in name or "token" in name):
        return random.integers(TOKEN_IDS, size=shape)
    if info.dtype in (dtypes.int8, dtypes.uint8):
        limits = np.iinfo(info.dtype)
        return random.integers(limits.min, limits.max + 1, size=shape)
    return random.integers(2, size=shape)  # it may be an index into anything
