"""Hidden keys, NaNs and infinities in attention, against NumPy one query at a time."""

import os

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from graph_checks import operations, optimized
from peer_checks import make
from small_models import assert_matches, sample, softmax
from tilework.graph.evaluate import evaluate
from tilework.importer import import_model
from tilework.kernels.cpu import attention as cpu_kernel
from tilework.kernels.gpu import attention as gpu_kernel
from tilework.kernels.scores import scored

QUERIES, KEYS = 37, 700  # several programs, and several blocks of keys, on any device
NAMED = {"q": ("b", 4, "m", 8), "k": ("b", 2, "n", 8), "v": ("b", 2, "n", 5)}
AHEAD = np.arange(KEYS) - np.arange(QUERIES)[:, None]
LENGTHS = np.array([650, 30])
BY_LENGTH = LENGTHS.reshape(2, 1, 1, 1)


def operands(heads=4, dtype=np.float32):
    shapes = {"q": (2, heads, QUERIES, 8), "k": (2, 2, KEYS, 8), "v": (2, 2, KEYS, 5)}
    return {name: sample(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}


def random_mask():
    """Its rows see all keys, none, only the first, only the last, and scattered ones."""
    mask = sample((2, 1, QUERIES, KEYS), bool)
    mask[..., 100:600] = mask[..., 1:4, :] = False
    mask[0, 0, 0] = mask[..., 2, 0] = mask[..., 3, -1] = True
    return mask


def one_by_one(q, k, v, visible, bias=0, cap=None):
    shape = (*q.shape[:-1], k.shape[-2])
    visible, bias, result = np.broadcast_to(visible, shape), np.broadcast_to(bias, shape), np.zeros((*shape[:-1], 5))
    for row, head, at in np.ndindex(q.shape[:-1]):
        if (seen := visible[row, head, at]).any():
            with np.errstate(invalid="ignore"):
                scores = k[row, head // 2, seen].astype(np.float64) @ q[row, head, at] / 8**0.5
                scores = (np.tanh(scores / cap) * cap if cap else scores) + bias[row, head, at, seen]
                result[row, head, at] = softmax(scores) @ v[row, head // 2, seen]
    return result


MASK = random_mask()
BIAS = np.where(MASK, sample(MASK.shape), np.float32(-np.inf))
# Attributes, the inputs after the value, and which keys are visible.
FORMS = {
    "none": ("", {}, True),
    "causal": ("is_causal = 1", {}, AHEAD <= 0),
    "window": ("left_window_size = 2, right_window_size = 300", {}, (AHEAD >= -2) & (AHEAD <= 300)),
    "mask": ("softcap = 2.0", {"mask": MASK}, MASK),
    "padding": ("", {"mask": np.arange(KEYS) < BY_LENGTH}, np.arange(KEYS) < BY_LENGTH),
    "bias": ("", {"mask": BIAS}, MASK),
    "lengths": ("", {"lengths": LENGTHS}, np.arange(KEYS) < BY_LENGTH),
    "all at once": (
        "is_causal = 1, left_window_size = 200",
        {"mask": MASK, "lengths": LENGTHS},
        MASK & (AHEAD <= BY_LENGTH - QUERIES) & (AHEAD >= BY_LENGTH - QUERIES - 200),
    ),
}


def spoil(feeds):
    """Keys and values that some queries see and others do not, and one that only unmasked queries see."""
    feeds["q"][0, 1, 1, 0] = feeds["q"][1, 2, 5, 3] = feeds["q"][0, 3, 30, 7] = np.nan
    feeds["k"][0, 0, 20, 1] = feeds["k"][1, 0, 660] = np.nan
    feeds["v"][0, 1, 25, 0], feeds["v"][1, 1, 31, 2], feeds["v"][:, 1, 690, 3:] = np.nan, np.inf, -np.inf


@pytest.mark.parametrize("form", FORMS)
def test_a_hidden_key_takes_no_part_and_a_visible_nan_stays(form):
    options, more, visible = FORMS[form]
    feeds = operands() | more
    rest = "".join([", mask" if "mask" in more else ', ""', ', "", "", lengths' * ("lengths" in more)])
    model = make(f"y = Attention{f'<{options}>' * bool(options)}(q, k, v{rest})", feeds, {}, 25, NAMED)
    run = tw.compile(model).run
    for _ in ("clean", "spoiled"):
        expected = one_by_one(*map(feeds.get, "qkv"), visible, BIAS if form == "bias" else 0, 2 * ("cap" in options))
        assert_matches(run(feeds)["y"], expected)
        assert_matches(evaluate(import_model(model), feeds)["y"], expected)
        spoil(feeds)
    assert 0 < np.isnan(expected).mean() < 0.7


def test_a_row_whose_visible_scores_are_all_minus_infinity_is_nan():
    feeds = {name: np.ones((1, 1, 3, 2), np.float32) for name in "qkv"} | {"mask": np.tri(3, 3, -1, bool)}
    feeds["k"][0, 0, 0] = -np.inf
    found = tw.compile(make("y = Attention(q, k, v, mask)", feeds, {}, 23)).run(feeds)["y"]
    np.testing.assert_array_equal(found[0, 0, :, 0], [0, np.nan, 1])


def test_the_weights_that_it_shows_leave_out_hidden_keys_too():
    feeds = {name: sample((1, 1, 3, 2), seed=seed) for seed, name in enumerate("qkv")}
    feeds["k"][0, 0, 2], feeds["mask"] = np.nan, np.tri(3, 3, -1, bool)
    body = 'y, "", "", y2 = Attention<qk_matmul_output_mode = 3>(q, k, v, mask)'
    result, weights = tw.compile(make(body, feeds, {}, 23)).run(feeds).values()
    assert_matches(weights.sum(-1), np.array([[[0, 1, 1]]]))
    assert_matches(result, weights @ feeds["v"])


LOWEST = np.finfo(np.float32).min
PRODUCTS = "t = Transpose<perm = [0, 1, 3, 2]>(k) r = MatMul(q, t)"
SPELLINGS = {
    "unmasked": ("s = Identity(r)", lambda r: r),
    "replaced": ("s = Where(mask, r, never)", lambda r: np.where(MASK, r, -np.inf)),
    "added": ("s = Add(r, bias)", lambda r: r + BIAS),
    "finite": (
        "a = Not(mask) b = Where(a, lowest, r) s = Add(b, padding)",
        lambda r: np.where(MASK, r, LOWEST) + np.where(np.arange(KEYS) < BY_LENGTH, np.float32(0), LOWEST),
    ),
    "twice": (
        "a = Add(r, bias) b = Where(mask, a, low) c = Mul(b, half) s = Where(causal, c, never)",
        lambda r: np.where(AHEAD <= 0, np.where(MASK, r + BIAS, np.float32(-9)) / 2, -np.inf),
    ),
}


@pytest.mark.parametrize("guard", ["safe = Identity(p)", "bad = IsNaN(p) safe = Where(bad, zero, p)"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelled_out_attention_means_what_it_says(spelling, guard):
    """There a masked value is multiplied by 0, a row with no key is NaN, and a guard zeroes every NaN weight."""
    masking, masked = SPELLINGS[spelling]
    feeds = operands(heads=2) | {"mask": MASK, "bias": BIAS, "causal": AHEAD <= 0}
    feeds["padding"] = np.where(np.arange(KEYS) < BY_LENGTH, np.float32(0), LOWEST)
    numbers = {"never": -np.inf, "lowest": LOWEST, "low": -9, "half": 0.5, "zero": 0}
    body = (
        f"t = Transpose<perm = [0, 1, 3, 2]>(k) r = MatMul(q, t) {masking} p = Softmax(s) {guard} y = MatMul(safe, v)"
    )
    model = make(body, feeds, {name: np.float32(x) for name, x in numbers.items()}, 20)
    assert operations(optimized(model))[-1] == "Attention"
    run = tw.compile(model).run
    for _ in ("clean", "spoiled"):
        with np.errstate(all="ignore"):
            weights = softmax(masked(feeds["q"] @ feeds["k"].swapaxes(2, 3)))
            expected = (np.nan_to_num(weights) if "IsNaN" in guard else weights) @ feeds["v"]
        assert_matches(run(feeds)["y"], expected)
        feeds["q"][0, 1, 4, 0] = feeds["k"][0, 0, 20, 1] = feeds["v"][1, 1, 400, 0] = np.nan
        feeds["k"][1, 0, 0, 0] = np.inf


def test_no_weight_is_subnormal():
    """Each query gives the second key a smaller weight than the last did, and the result is that weight."""
    gaps = np.linspace(0, 110, 441, dtype=np.float32)
    feeds = {"q": gaps.reshape(1, 1, -1, 1), "k": np.float32([[[[0], [-1]]]]), "v": np.float32([[[[0], [1]]]])}
    found = tw.compile(make("y = Attention(q, k, v)", feeds, {}, 23)).run(feeds)["y"].ravel()
    np.testing.assert_allclose(found[gaps < 75], 1 / (1 + np.exp(gaps[gaps < 75].astype(np.float64))), 1e-5)
    assert found[found != 0].min() > 2**15 * np.finfo(np.float32).smallest_normal


@tw.jit
def scored_unless_in_the_middle(products, masks, spans, at, keys, S: tl.constexpr):
    tl.check(tl.min(keys != 5000), 5000)
    return scored(products, masks, spans, at, keys, S)


@pytest.mark.parametrize(
    "body",
    [
        "y = Attention(q, k, k, mask)",
        'y = Attention(q, k, k, "", "", "", length)',
        f"{PRODUCTS} s = Where(mask, r, never) p = Softmax(s) y = MatMul(p, k)",
    ],
    ids=["mask", "length", "spelled out"],
)
def test_a_block_of_hidden_keys_is_skipped(body, monkeypatch):
    for module in (cpu_kernel, gpu_kernel):
        monkeypatch.setattr(module, "scored", scored_unless_in_the_middle)
    feeds = {"q": sample((1, 1, 3, 16)), "k": sample((1, 1, 10_000, 16)), "length": np.array([9])}
    feeds["mask"] = np.arange(10_000) % 9_990 < 9
    model = tw.compile(make(body, feeds, {"never": np.float32(-np.inf)}, 24))
    assert np.isfinite(model.run(feeds)["y"]).all()
    with pytest.raises(tw.InputError, match="reporting 5000"):
        model.run(feeds | {"mask": ~feeds["mask"], "length": np.array([6000])})


@pytest.mark.parametrize(("form", "heads"), [("none", 6), ("mask", 2), ("mask", 40), ("bias", 6), ("lengths", 40)])
def test_a_single_query_gives_its_row_of_many(planned, form, heads):
    options, more, _ = FORMS[form]
    feeds = operands(heads) | more
    if "mask" in more:  # each head has a mask of its own
        feeds["mask"] = np.stack([np.roll(more["mask"][:, 0], 7 * head, -1) for head in range(heads)], 1)
    feeds["v"][0, 1, 25, 0], feeds["k"][1, 0, 660] = np.nan, np.nan
    rest = "".join([", mask" if "mask" in more else ', ""', ', "", "", lengths' * ("lengths" in more)])
    named = NAMED | {"q": ("b", heads, "m", 8), "mask": ("b", heads, "m", "n")}
    run = tw.compile(make(f"y = Attention{f'<{options}>' * bool(options)}(q, k, v{rest})", feeds, {}, 25, named)).run
    many = run(feeds)["y"]
    for at in (0, 1, 9):
        one = {name: x[:, :, at : at + 1] if name in ("q", "mask") else x for name, x in feeds.items()}
        np.testing.assert_array_equal(run(one)["y"], many[:, :, at : at + 1])
    launches = [each for each in planned if each.name == "attention"]
    assert all(each.arguments["SINGLE"] for each in launches if each.kernel is cpu_kernel.attention)
    assert np.isfinite(many).mean() > 0.3


@pytest.mark.parametrize(
    ("heads", "depth", "width", "dtype", "options"),
    [(2, 64, 200, np.float32, "softcap = 3.0"), (10, 37, 21, np.float64, "right_window_size = 333")],
)
def test_a_single_query_with_long_and_ragged_heads(heads, depth, width, dtype, options):
    named = {"q": (1, heads, "m", depth), "k": (1, 2, "n", depth), "v": (1, 2, "n", width)}
    shapes = {"q": (1, heads, 3, depth), "k": (1, 2, KEYS, depth), "v": (1, 2, KEYS, width)}
    feeds = {name: sample(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}
    model = make(f"y = Attention<{options}>(q, k, v)", feeds, {}, 25, named)
    run = tw.compile(model).run
    for keys in (1, 17, KEYS):
        many = feeds | {name: feeds[name][:, :, :keys] for name in "kv"}
        one = many | {"q": many["q"][:, :, :1]}
        np.testing.assert_array_equal(run(one)["y"], run(many)["y"][:, :, :1])
        assert_matches(run(one)["y"], evaluate(import_model(model), one)["y"], dtype)


def test_the_code_for_a_single_query_does_not_grow_with_the_width_of_the_values(tmp_path, monkeypatch):
    def code_size(width):
        feeds = {"q": sample((1, 2, 1, 8)), "k": sample((1, 2, 5, 8)), "v": sample((1, 2, 5, width))}
        model = make("y = Attention(q, k, v)", feeds, {}, 24)
        monkeypatch.setenv("TILEWORK_DUMP", str(tmp_path / str(width)))
        found = tw.compile(model, device="cpu").run(feeds)["y"]
        assert_matches(found, evaluate(import_model(model), feeds)["y"], np.float32)
        return sum(each.stat().st_size for each in (tmp_path / str(width)).rglob("*.ll"))

    assert 0 < code_size(8192 + 3) < 1.5 * code_size(1024 + 3)


LOWERED = f"{PRODUCTS} s = Add(r, bias) p = Softmax(s) y = MatMul(p, v)"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_padding_that_only_lowers_scores_counts_wherever_it_can(dtype):
    """A padded key may make up for its bias, or hold a NaN, and a sentence may be all padding."""
    feeds = operands(heads=2, dtype=dtype) | {"bias": np.where(np.arange(KEYS) < BY_LENGTH, 0, -1024).astype(dtype)}
    run = tw.compile(make(LOWERED, feeds, {}, 20)).run
    for name, place, value in [
        ("k", (1, 0, 0), 0),
        ("k", (1, 0, 40), 700),
        ("q", (1, 1, 3), 400),
        ("k", (0, 0, 699, 7), np.nan),
        ("v", (0, 1, 660, 4), np.inf),
        ("bias", (1, 0, 0, slice(None)), -1024),
        ("bias", (1, 0, 0, 555), np.nan),
    ]:
        changed = feeds | {name: feeds[name].copy()}
        changed[name][place] = value
        with np.errstate(all="ignore"):
            expected = softmax(changed["q"] @ changed["k"].swapaxes(2, 3) + changed["bias"]) @ changed["v"]
        np.testing.assert_allclose(run(changed)["y"], expected, atol=2e-3)  # a score near 1,000 is only good to 1e-4


def test_a_padded_key_whose_product_is_nan_counts_under_a_soft_cap():
    feeds = {name: np.ones(shape, np.float32) for name, shape in {"q": (1, 1, 2, 2), "k": (1, 1, 3, 2)}.items()}
    feeds |= {"v": np.ones((1, 1, 3, 1), np.float32), "bias": np.float32([[0, 0, -1e4]] * 2)}
    feeds["k"][0, 0, 2] = np.inf, -np.inf
    assert np.isnan(
        tw.compile(make("y = Attention<softcap = 30.0>(q, k, v, bias)", feeds, {}, 23)).run(feeds)["y"]
    ).all()


@pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="a GPU skips only hidden keys")
def test_keys_that_padding_leaves_no_weight_are_skipped(monkeypatch):
    monkeypatch.setattr(cpu_kernel, "scored", scored_unless_in_the_middle)
    feeds = {"q": sample((1, 1, 3, 16)), "k": sample((1, 1, 6000, 16)), "v": sample((1, 1, 6000, 4))}
    feeds["bias"] = np.where(np.arange(6000) < 9, 0, -10_000).astype(np.float32)
    model = tw.compile(make(LOWERED, feeds, {}, 20))
    assert np.isfinite(model.run(feeds)["y"]).all()
    with pytest.raises(tw.InputError, match="reporting 5000"):
        model.run(feeds | {"k": feeds["k"] * 10_000})
