"""Models of a few lines of ONNX text, seeded inputs for them, and NumPy's answers."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilework as tw

# A float result may be this far from the exact one, as a share of the largest element.
TOLERANCES = {np.dtype(np.float16): 2e-3, np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-12}


def model_of(body: str, inputs: dict, /, **constants) -> onnx.ModelProto:
    """`body` computes `y`. `inputs` gives each one's type and shape, in which a letter or word is a named dimension."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> small () => (y) {{ {body} }}')
    for name, (dtype, shape) in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        model.graph.input.append(helper.make_tensor_value_info(name, kind, list(shape)))
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def compiled(body: str, inputs: dict, /, **constants):
    return tw.compile(model_of(body, inputs, **constants))


def attributes(**values) -> str:
    return f"<{', '.join(f'{name} = {value}' for name, value in values.items())}>"


def bound(shape: Sequence, **dimensions: int) -> list[int]:
    return [dimensions.get(size, size) for size in shape]


def sample(shape: Sequence[int], dtype: type = np.float32, seed: int = 0) -> np.ndarray:
    """Normal floats, or integers over their whole range."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape) > 0 if dtype.kind == "b" else rng.standard_normal(shape), dtype)


def trained_weights(shape: Sequence[int], spread: float) -> np.ndarray:
    return np.rint(sample(shape, seed=1) * spread).clip(-127, 127).astype(np.int8)


def assert_matches(found: np.ndarray, expected: np.ndarray, dtype: type = np.float32) -> None:
    assert (found.dtype, found.shape) == (np.dtype(dtype), np.shape(expected))
    if found.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected)
        return
    scale = np.abs(expected).max(initial=1, where=np.isfinite(expected))
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCES[found.dtype] * scale)


def softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        powers = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True, initial=-np.inf))
        return powers / powers.sum(axis, keepdims=True)


def windows(x: np.ndarray, taps: Sequence[int], strides, dilations, pads, fill=0) -> np.ndarray:
    """[image, channel, *outputs, *taps], in 64 bits."""
    rank, wide = len(taps), x.astype(np.float64 if x.dtype.kind == "f" else np.int64)
    padded = np.pad(wide, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill)
    spans = [(size - 1) * gap + 1 for size, gap in zip(taps, dilations, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, 2 + rank))
    return every[(..., *(slice(None, None, step) for step in itertools.chain(strides, dilations)))]


def convolve(x: np.ndarray, w: np.ndarray, strides, dilations, pads, group: int = 1) -> np.ndarray:
    rank = w.ndim - 2
    parts = zip(np.split(windows(x, w.shape[2:], strides, dilations, pads), group, 1), np.split(w, group), strict=True)
    axes = [1, *range(2 + rank, 2 + 2 * rank)], list(range(1, 2 + rank))
    return np.moveaxis(np.concatenate([np.tensordot(part, filters, axes) for part, filters in parts], -1), -1, 1)
