"""The answers that docs/models.md promises where the specification leaves a choice."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from fault_cases import f32, i32, i64, u8
from small_models import compiled

NAN, INF, LEAST = np.nan, np.inf, -(2**31)
CHOICES = [
    ("y = Max(a, b)", f32([NAN, 1, 3]), f32([1, NAN, 2]), f32([NAN, NAN, 3])),
    ("t = Relu(a) y = Min(t, b)", f32([NAN, 1, -3]), f32([1, NAN, 2]), f32([NAN, NAN, 0])),
    ("y = ReduceMax(a)", f32([1, NAN, 3]), None, f32([NAN])),
    ("y = ArgMin(a)", f32([1, NAN, -3]), None, i64([1])),
    ("v, y = TopK(a, three)", f32([0.0, -NAN, -0.0, INF]), None, i64([1, 3, 0])),
    ("y = Div(a, b)", i32([7, LEAST, -7]), i32([0, -1, 2]), i32([0, LEAST, -3])),
    ("y = Mod(a, b)", i32([7, LEAST]), i32([0, -1]), i32([0, 0])),
    ("y = Cast<to = 6>(a)", f32([NAN, 1e20, -INF, -1.9]), None, i32([0, -LEAST - 1, LEAST, -1])),
    ("y = Cast<to = 22>(a)", f32([NAN, 8, -8.5, 7.9]), None, np.array([0, 0, -8, 7], ml_dtypes.int4)),
    ('y = BitShift<direction = "LEFT">(a, b)', u8([1, 1]), u8([8, 7]), u8([0, 128])),
    ("y = ScatterElements(a, twice, b)", f32([1, 2]), f32([5, 6]), f32([1, 6])),
    ("y = Pow(a, b)", i64([3, -2, 2, -1, 2]), i64([39, 63, -1, -3, 64]), i64([3**39, -(2**63), 0, -1, 0])),
]


@pytest.mark.parametrize("device", ["cpu", "folded", pytest.param("opencl", marks=pytest.mark.toolchain)])
@pytest.mark.parametrize(("body", "a", "b", "expected"), CHOICES, ids=[each[0] for each in CHOICES])
def test_choice(body, a, b, expected, device, monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu" if device == "folded" else device)
    monkeypatch.setenv("TILEWORK_BUILD_OPTIONS", "-cl-opt-disable")
    values = {"a": a} if b is None else {"a": a, "b": b}
    feeds, constants = ({}, values) if device == "folded" else (values, {})
    inputs = {name: (x.dtype, x.shape) for name, x in feeds.items()}
    model = compiled(body, inputs, three=i64([3]), twice=i64([1, -1]), **constants)
    assert_array_equal(model.run(feeds)["y"], expected, strict=True)


def test_a_scatter_out_of_range_fails_the_run():
    model = compiled("y = ScatterElements(x, at, x)", {"x": (np.float32, [2]), "at": (np.int64, [2])})
    with pytest.raises(tw.InputError, match="index -3 is out of range for an axis of size 2"):
        model.run({"x": f32([1, 2]), "at": i64([0, -3])})
