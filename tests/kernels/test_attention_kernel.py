import numpy as np
import pytest

import tilework as tw
from graph_checks import operations, optimized
from peer_checks import make
from small_models import assert_matches, bound, compiled, model_of, sample, softmax

SPELLED_OUT = """
    flipped = Transpose<perm = [0, 1, 3, 2]>(k)
    raw = MatMul(q, flipped)
    scores = Mul(raw, scale)
    masked = {}
    weights = Softmax(masked)
    y = MatMul(weights, v)
"""
LENGTHS = [(1, 1), (1, 70), (5, 3), (33, 17), (64, 64), (97, 1300), (0, 4), (4, 0)]


def declared(depth, width, queries="m", keys="n", dtype=np.float32, mask=None) -> dict:
    shapes = {"q": ["b", 2, queries, depth], "k": ["b", 2, keys, depth], "v": ["b", 2, keys, width]}
    return {name: (dtype, shape) for name, shape in (shapes | ({"mask": mask} if mask else {})).items()}


def feeds_for(inputs: dict, **dimensions: int) -> dict[str, np.ndarray]:
    return {
        name: sample(bound(shape, **dimensions), dtype, seed)
        for seed, (name, (dtype, shape)) in enumerate(inputs.items())
    }


def attend(q, k, v, mask=0, scale=0.25):
    return softmax(q.astype(np.float64) @ k.swapaxes(-1, -2) * scale + mask) @ v


def spelled_out(inputs: dict):
    body = SPELLED_OUT.format("Add(scores, mask)" if "mask" in inputs else "Identity(scores)")
    return compiled(body, inputs, scale=np.array(0.25, inputs["q"][0]))


def test_these_models_reach_the_attention_kernel():
    inputs = declared(7, 13, mask=["b", 1, "m", "n"])
    model = model_of(SPELLED_OUT.format("Add(scores, mask)"), inputs, scale=np.float32(0.25))
    assert operations(optimized(model)) == ["Attention"]


@pytest.mark.parametrize(
    ("depth", "width", "dtype"), [(1, 1, np.float32), (7, 13, np.float32), (64, 64, np.float32), (20, 9, np.float64)]
)
def test_any_lengths(depth, width, dtype):
    inputs = declared(depth, width, dtype=dtype)
    model = spelled_out(inputs)
    for at, (m, n) in enumerate(LENGTHS):
        feeds = feeds_for(inputs, b=1 + at % 2, m=m, n=n)
        assert_matches(model.run(feeds)["y"], attend(**feeds), dtype)


@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 1, 8), (3, 401, 5), (49, 49, 32), (3, 0, 8), (3, 4, 0)])
def test_static_lengths(queries, keys, depth):
    inputs = declared(depth, 6, queries, keys)
    feeds = feeds_for(inputs, b=2)
    assert_matches(spelled_out(inputs).run(feeds)["y"], attend(**feeds))


@pytest.mark.parametrize("shape", [["b", 1, 1, "n"], ["m", "n"], ["b", 2, "m", "n"], [2, "m", 1]], ids=str)
def test_masks(shape):
    inputs = declared(16, 16, mask=shape)
    model = spelled_out(inputs)
    for m, n in LENGTHS:
        feeds = feeds_for(inputs, b=2, m=m, n=n)
        assert_matches(model.run(feeds)["y"], attend(**feeds))


@pytest.mark.parametrize("hidden", [-np.inf, -3.4e38, -1e9])
def test_masks_that_hide_whole_blocks_of_keys(hidden):
    inputs = declared(16, 16, mask=["m", "n"])
    feeds = feeds_for(inputs, b=1, m=5, n=1300)
    mask = feeds["mask"]
    mask[0, :-1] = mask[1, 1:] = mask[2, 100:1200] = mask[3, ::2] = hidden
    assert_matches(spelled_out(inputs).run(feeds)["y"], attend(**feeds))


def test_a_row_that_is_wholly_hidden():
    """Minus infinity gives NaN, and the lowest float gives the mean of the values, since it absorbs every score."""
    inputs = declared(16, 16, mask=["m", "n"])
    feeds = feeds_for(inputs, b=1, m=4, n=300)
    feeds["mask"][1], feeds["mask"][2] = -np.inf, -3.4e38
    expected = attend(**feeds)
    assert np.isnan(expected[:, :, 1]).all()
    np.testing.assert_allclose(expected[:, :, 2], feeds["v"].mean(2, np.float64), atol=1e-12)
    assert_matches(spelled_out(inputs).run(feeds)["y"], expected)


def test_the_attention_operator_gives_zeros_for_a_hidden_row():
    inputs = declared(16, 8) | {"mask": (bool, ["m", "n"])}
    feeds = feeds_for(inputs, b=2, m=19, n=19)
    feeds["mask"][7] = False
    visible = feeds["mask"] & np.tri(19, dtype=bool)
    expected = np.nan_to_num(attend(**feeds | {"mask": np.where(visible, 0, -np.inf)}))
    assert_matches(compiled("y = Attention<is_causal = 1>(q, k, v, mask)", inputs).run(feeds)["y"], expected)


@pytest.mark.parametrize("length", [20, 300])
def test_keys_and_values_cut_from_one_tensor(planned, length):
    x = sample([2, length, 48])
    body = "q, k, v = Split<axis = 2, num_outputs = 3>(x)  y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v)"
    found = tw.compile(make(body, {"x": x}, {}, 23)).run({"x": x})["y"]
    q, k, v = x.reshape(2, length, 3, 2, 8).transpose(2, 0, 3, 1, 4)
    expected = attend(q, k, v, scale=8**-0.5).swapaxes(1, 2).reshape(found.shape)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    (launch,) = [each for each in planned if each.name == "attention"]
    if launch.choice.method == "cpu.attention":
        assert launch.arguments["key"].leaves[0].source.kind == ("temporary" if length == 300 else "input")
