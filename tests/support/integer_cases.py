"""8-bit products that are compared bit for bit, both on every device and at every level of CPU."""

import numpy as np

from small_models import assert_matches, attributes, compiled, convolve, sample, trained_weights


def with_outliers(shape: list[int]) -> np.ndarray:
    """Small weights, of which about one in a hundred is at an end of the range."""
    chance = sample(shape, seed=3)
    return np.select([chance > 2.6, chance < -2.6], [127, -128], trained_weights(shape, 10)).astype(np.int8)


# Sums of "small" weights never saturate 16 bits, a few "trained" ones can, and most of the others.
WEIGHTS = {
    "small": lambda shape: trained_weights(shape, 10),
    "trained": with_outliers,
    "full range": lambda shape: sample(shape, np.int8, 1),
    "lowest": lambda shape: np.full(shape, -128, np.int8),
}


def activations(shape: list[int], dtype: type) -> list[np.ndarray]:
    """Full-range data, small data with a few large values as after a ReLU, and each end of the range."""
    full = sample(shape, dtype)
    return [
        full,
        np.where(sample(shape) > 2.3, full, full // 4),
        *(np.full(shape, end, dtype) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max)),
    ]


def check_matmul(w: np.ndarray, dtype: type = np.uint8, zero: int = 0) -> None:
    model = compiled("y = MatMulInteger(x, w, zero)", {"x": (dtype, ["n", w.shape[-2]])}, w=w, zero=dtype(zero))
    for rows in (0, 1, 7, 45):
        for x in activations([rows, w.shape[-2]], dtype):
            assert_matches(model.run({"x": x})["y"], (x.astype(np.int64) - zero) @ w, np.int32)


def check_conv(w: np.ndarray, groups: int = 1, stride: int = 1, dtype: type = np.uint8, zero: int = 101) -> None:
    channels, window = w.shape[1] * groups, {"strides": [stride, 1], "dilations": [1, stride], "pads": [1, 2, 1, 2]}
    body = f"y = ConvInteger{attributes(group=groups, **window)}(x, w, zero)"
    model = compiled(body, {"x": (dtype, ["n", channels, "height", "width"])}, w=w, zero=dtype(zero))
    for shape in ([1, channels, 1, 1], [2, channels, 6, 11], [0, channels, 3, 3]):
        for x in activations(shape, dtype):
            expected = convolve(x.astype(np.int64) - zero, w, group=groups, **window)
            assert_matches(model.run({"x": x})["y"], expected, np.int32)
