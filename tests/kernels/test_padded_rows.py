"""The matmuls that make keys and values skip a batch's padding, and no bit of a result changes."""

import os

import numpy as np
import pytest

import tilework as tw
from fault_cases import f32, floats, i64
from peer_checks import by_onnxruntime, make
from tilework.compiler.selection.cpu import attention

pytestmark = pytest.mark.skipif(os.environ.get("TILEWORK_DEVICE", "cpu") != "cpu", reason="this is the CPU's own")
LOWEST = np.finfo(np.float32).min
PROJECTIONS = "a = MatMul(n, wq)  b = MatMul(n, wk)  k = Add(b, gain)  c = MatMul(n, wv)"
NORM = "n = LayerNormalization(x, gain)"
OPERATOR = "y = Attention<q_num_heads = 2, kv_num_heads = 2{}>(a, k, c, mask)"
SPELLED_OUT = """a4 = Reshape(a, heads)  k4 = Reshape(k, heads)  c4 = Reshape(c, heads)
    q = Transpose<perm = [0, 2, 1, 3]>(a4)  t = Transpose<perm = [0, 2, 3, 1]>(k4)
    v = Transpose<perm = [0, 2, 1, 3]>(c4)  p = MatMul(q, t)  {}  w = Softmax<axis = -1>(s)  y = MatMul(w, v)"""
ADDED, REPLACED = SPELLED_OUT.format("s = Add(p, mask)"), SPELLED_OUT.format("s = Where(mask, p, lowest)")
# Padding at the end, none, nothing else, and padding at the start and in the middle.
SEEN = np.array([[at < 9, True, False, at > 40, at < 3 or at > 60] for at in range(70)]).T[:, None, None]


def layer(body, feeds, norm=NORM, size=0.2, named=False):
    weights = {name: floats(32, 32, seed=seed) * f32(size) for seed, name in enumerate(["wq", "wk", "wv"])}
    constants = weights | {"gain": floats(32, seed=4), "heads": i64([0, 0, 2, 16]), "lowest": f32(LOWEST)}
    shapes = {"x": ("b", "s", 32), "mask": ("b", 1, 1, "s")} if named else None
    return make(f"{norm} {PROJECTIONS} {body}", feeds, constants, 23, shapes)


def skipping(planned) -> int:
    return sum(each.arguments.get("wanted") is not None for each in planned)


def lowered(by, seen=SEEN):
    return np.where(seen, 0, by).astype(np.float32)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("body", "mask"),
    [(ADDED, lowered(LOWEST)), (REPLACED, SEEN), (OPERATOR.format(""), SEEN), (OPERATOR.format(""), lowered(-1e30))],
    ids=["added", "replaced", "hidden", "lowered"],
)
def test_no_bit_changes(planned, monkeypatch, tmp_path, body, mask, named):
    feeds = {"x": floats(5, 70, 32), "mask": mask}
    poisoned = feeds | {"x": feeds["x"].copy()}
    poisoned["x"][0, 50, 3] = np.nan
    model = layer(body, feeds, named=named)
    compiled = tw.compile(model)
    assert skipping(planned) == 2
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(attention, "skip_padded_rows", lambda *arguments: None)
    plain = tw.compile(model)
    assert skipping(planned) == 2
    for each in feeds, poisoned:
        np.testing.assert_array_equal(compiled.run(each)["y"], plain.run(each)["y"])


@pytest.mark.parametrize(
    ("body", "mask", "options", "skips"),
    [
        (ADDED, lowered(-3.0), {}, 2),  # no key is padding
        (ADDED, lowered(-np.inf, SEEN[:1]), {}, 2),
        (ADDED, lowered(LOWEST, np.tri(70, dtype=bool)[None, None]), {}, 2),  # only the last query sees every key
        (ADDED, lowered(LOWEST, SEEN[:1]), {}, 2),
        (ADDED, lowered(LOWEST, np.concatenate([SEEN, ~SEEN], 1)), {}, 0),  # the heads differ
        (ADDED, lowered(LOWEST), {"norm": "n = Identity(x)"}, 0),  # nothing bounds the products
        (ADDED, lowered(-2e30), {"size": 1e15}, 0),  # they outweigh the mask
        (OPERATOR.format(", is_causal = 1"), np.repeat(SEEN[:2], 70, 2), {}, 0),
    ],
    ids=["small bias", "infinite", "by query", "shared", "by head", "no norm", "huge weights", "causal"],
)
def test_every_key_that_counts_is_computed(planned, body, mask, options, skips):
    feeds = {"x": floats(2 if "causal" in body else 5, 70, 32), "mask": mask}
    model = layer(body, feeds, **options)
    found, (expected,) = tw.compile(model).run(feeds)["y"], by_onnxruntime(model, feeds)
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())
    assert skipping(planned) == skips


def test_keys_that_something_else_reads_are_whole(planned):
    feeds = {"x": floats(5, 70, 32), "mask": lowered(LOWEST)}
    model = layer(ADDED, feeds)
    found = tw.compile(model, outputs=["y", "b"]).run(feeds)["b"]
    np.testing.assert_array_equal(found, tw.compile(model, outputs=["b"]).run(feeds)["b"])
    assert skipping(planned) == 1
