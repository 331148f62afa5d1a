"""Winograd's method, which only the CPU uses. A Tanh stands for the layers before, since it never reads an input."""

import os
import pickle

import numpy as np
import pytest

import tilework as tw
from cpu_levels import use_level
from integer_cases import WEIGHTS, activations
from small_models import assert_matches, attributes, compiled, convolve, model_of, sample
from tilework.compiler.selection.cpu.winograd import WinogradConv

pytestmark = pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="only the CPU uses it")
SHAPES = [(1, 1, 1), (2, 3, 9), (1, 14, 14), (3, 21, 6), (0, 4, 4)]


def window(*pads: int) -> dict[str, list[int]]:
    return {"strides": [1, 1], "dilations": [1, 1], "pads": list(pads)}


def sides(planned: list) -> list[int]:
    return [step.arguments["P"].side for step in planned if "P" in step.arguments]


@pytest.fixture(params=[(2, False), (4, False), (4, True)], ids=["2", "4", "4 fused"])
def forced(request, monkeypatch, planned):
    """Each form in turn, whatever the cost model says. Gives the side of each launch that it takes."""
    (side, fused), candidates = request.param, WinogradConv.candidates

    def only_this_form(spec):
        own = [each for each in candidates(spec) if each.config["SIDE"] == side]
        return [each._replace(config=each.config | {"FUSED": fused}, cost=-1) for each in own]

    monkeypatch.setattr(WinogradConv, "candidates", only_this_form)
    return [side] * (1 if fused else 2)


@pytest.fixture
def without_vnni(monkeypatch, planned):
    """Bytes go by Winograd's method only on a processor that has no four-way dot instruction."""
    use_level("avx2", monkeypatch)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "pads"), [(48, 33, 3, (1, 1, 1, 1)), (35, 21, 1, (2, 0, 0, 3))]
)
def test_floats(forced, planned, channels, filters, groups, pads):
    w, bias = sample([filters, channels // groups, 3, 3], seed=1), sample([filters], seed=2)
    options = window(*pads) | {"group": groups}
    body = f"t = Tanh(x)  sums = Conv{attributes(**options)}(t, w, bias)  y = Relu(sums)"
    model = compiled(body, {"x": (np.float32, ["n", channels, "height", "width"])}, w=w, bias=bias)
    assert sides(planned) == forced
    for images, *size in SHAPES:
        x = sample([images, channels, *size])
        expected = np.maximum(convolve(np.tanh(x), w, **options) + bias[:, None, None], 0)
        assert_matches(model.run({"x": x})["y"], expected)


def test_dilations_and_the_frames_of_a_video(forced, planned):
    w, options = sample([17, 32, 1, 3, 3], seed=1), {"strides": [1] * 3, "dilations": [1, 2, 3], "pads": [0, 2, 1] * 2}
    body = f"t = Tanh(x)  y = Conv{attributes(**options)}(t, w)"
    model = compiled(body, {"x": (np.float32, ["n", 32, "t", "h", "w"])}, w=w)
    assert sides(planned) == forced
    for images, *size in [(1, 1, 1, 5), (2, 3, 9, 16), (1, 2, 17, 29)]:
        x = sample([images, 32, *size])
        assert_matches(model.run({"x": x})["y"], convolve(np.tanh(x), w, **options))


@pytest.mark.parametrize(("kind", "groups"), [("full range", 2), ("lowest", 1)])
def test_bytes_are_exact(forced, without_vnni, planned, kind, groups):
    w, options = WEIGHTS[kind]([19 * groups, 64, 3, 3]), window(1, 2, 1, 0) | {"group": groups}
    body = f"y = ConvInteger{attributes(**options)}(x, w, zero)"
    model = compiled(body, {"x": (np.uint8, ["n", 64 * groups, "height", "width"])}, w=w, zero=np.uint8(201))
    assert sides(planned) == forced
    for images, height, width in SHAPES:
        shape = [images, 64 * groups, height, width]
        for x in [*activations(shape, np.uint8), sample(shape, bool) * np.uint8(255)]:
            expected = convolve(x.astype(np.int64) - 201, w, **options)
            assert_matches(model.run({"x": x})["y"], expected, np.int32)


def test_sums_too_large_for_the_scale_take_the_smaller_square(without_vnni, planned):
    w, x = np.full([64, 128, 3, 3], -128, np.int8), np.full([1, 128, 30, 30], 255, np.uint8)
    model = compiled("y = ConvInteger(x, w)", {"x": (np.uint8, x.shape)}, w=w)
    assert set(sides(planned)) == {2}
    assert_matches(model.run({"x": x})["y"], np.full([1, 64, 28, 28], -128 * 255 * 128 * 9), np.int32)


@pytest.mark.parametrize(
    ("shape", "filters", "stride", "chosen"),
    [((1, 64, 40, 40), 64, 1, True), ((1, 64, 40, 40), 64, 2, False), ((1, 256, 3, 3), 256, 1, False)],
)
def test_it_is_chosen_where_it_pays(planned, shape, filters, stride, chosen):
    w, x, options = sample([filters, shape[1], 3, 3], seed=1), sample(shape), window(0, 0, 0, 0)
    options["strides"] = [stride] * 2
    model = compiled(f"t = Tanh(x)  y = Conv{attributes(**options)}(t, w)", {"x": (np.float32, shape)}, w=w)
    assert bool(sides(planned)) == chosen
    assert_matches(model.run({"x": x})["y"], convolve(np.tanh(x), w, **options))


def test_with_the_switch_off_a_nan_reaches_only_its_own_windows(monkeypatch, planned):
    w, x = sample([64, 64, 3, 3], seed=1), sample([1, 64, 40, 40])
    x[0, 5, 20, 20] = np.nan
    source = model_of("t = Tanh(x)  y = Conv(t, w)", {"x": (np.float32, x.shape)}, w=w)
    expected = convolve(np.tanh(x), w, **window(0, 0, 0, 0))
    direct = tw.compile(source, winograd=False)
    assert planned
    assert not sides(planned)
    assert np.isnan(tw.compile(source).run({"x": x})["y"]).sum() > np.isnan(expected).sum()
    assert sides(planned)  # so neither setting took the other's plan from the cache
    copy = pickle.loads(pickle.dumps(direct))
    monkeypatch.setenv("TILEWORK_WINOGRAD", "0")
    for model in (direct, copy, tw.compile(source)):
        assert_matches(model.run({"x": x})["y"], expected)
    with pytest.raises(tw.InputError, match="winograd must be True or False, not 'no'"):
        tw.compile(source, winograd="no")
    monkeypatch.setenv("TILEWORK_WINOGRAD", "off")
    with pytest.raises(tw.DeviceError, match="must be 0 or 1, not 'off'"):
        compiled("y = Relu(x)", {"x": (np.float32, [1])})
