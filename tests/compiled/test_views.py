"""A view gives its own elements, and is never taken for the buffer beneath it."""

import numpy as np
import pytest

import tilework as tw
from small_models import compiled, model_of, sample
from tilework.core.symbolic import symbol
from view_chains import check_compiled_chains, check_every_chain, first_element_repeated, random_chain


@pytest.mark.parametrize(
    ("shape", "depth"), [((2,), 4), ((1, 2), 4), ((2, 3), 2), ((2, 1, 2), 2), ((symbol("n"),), 3)], ids=str
)
def test_every_chain_of_views_is_planned_right(shape, depth):
    assert check_every_chain(shape, depth) > 100


@pytest.mark.parametrize(("named", "chain_of"), [(True, random_chain), (False, first_element_repeated)])
def test_kernels_read_chains_of_views(named, chain_of):
    check_compiled_chains(2, named, chain_of)


def test_a_repeated_element_and_its_buffer_are_two_outputs_at_every_size():
    body = """t = CumSum(x, axis)  corner = Slice(t, zeros, ones)  shape = Shape(t)
              y = Expand(corner, shape)  tiled = Tile(corner, shape)"""
    model = model_of(body, {"x": (np.float32, ["n", "m"])}, axis=0, zeros=[0, 0], ones=[1, 1])
    run = tw.compile(model, outputs=["y", "tiled", "t"]).run
    for shape in [(3, 5), (1, 5), (3, 1), (1, 1)]:
        x = sample(shape)
        found = run({"x": x})
        np.testing.assert_array_equal(found["t"], x.cumsum(0))
        for name in ("y", "tiled"):
            np.testing.assert_array_equal(found[name], np.full(shape, x[0, 0]), strict=True)


def test_an_input_may_be_a_broadcast_array():
    model, x = compiled("y = Neg(x)", {"x": (np.float32, [4, 4])}), sample([4, 4])
    for view in (x[:1, :1], x[:1], x[:, :1], x[::-1], x.T):
        repeated = np.broadcast_to(view, x.shape)
        np.testing.assert_array_equal(model.run({"x": repeated})["y"], -repeated)
