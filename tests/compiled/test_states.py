"""States: inputs that a run updates in place, and that last to the next run."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from fault_cases import build, floats, i64
from tilework.compiler.pipeline import compile_graph
from tilework.core.options import CompileOptions
from tilework.executor.executable import BlockExecutable
from tilework.executor.loaded_block import LoadedBlock
from tilework.importer import import_model
from tilework.runtime.backend import find_backend
from tilework.runtime.seeds import SeedSeries


class Stream:
    """A compiled graph with one set of buffers for its states."""

    def __init__(self, text, states, sizes, **constants):
        graph = replace(import_model(build(text, 19, **constants)), states=states)
        self.compilation = compile_graph(graph, backend := find_backend(None), CompileOptions())
        self.block, self.sizes = LoadedBlock(self.compilation.compiled, backend, None), sizes
        self.states = self.new_states()

    def new_states(self):
        states = [x for x in self.block.inputs if x.name in self.block.block.states]
        return {x.name: self.block.backend.zeros([self.sizes.get(n, n) for n in x.shape], x.dtype) for x in states}

    def run(self, states=None, **feeds):
        feeds |= states or self.states
        return self.block.run(self.block.bound_to(self.sizes), [feeds[x.name] for x in self.block.inputs])

    def __getitem__(self, name):
        return np.asarray(self.states[name])


CACHE = """(float[n,8] cache, int64[2,1] at, float[2,8] rows, float[1,8] query) => (new, scores) {
    new = ScatterND(cache, at, rows)
    keys = Transpose(new)
    scores = MatMul(query, keys)
}"""


def test_an_append_writes_only_its_rows_and_later_kernels_read_them():
    stream, expected, query = Stream(CACHE, {"new": "cache"}, {"n": 6}), np.zeros((6, 8), np.float32), floats(1, 8)
    for step in range(3):
        expected[2 * step : 2 * step + 2] = rows = floats(2, 8, seed=step)
        (scores,) = stream.run(at=i64([[2 * step], [2 * step + 1]]), rows=rows, query=query)
        assert_allclose(scores, query @ expected.T, atol=1e-5)
        assert_array_equal(stream["cache"], expected)
    writers = [
        x.name for x in stream.compilation.launches if any(y.leaves[0].source.kind == "input" for y in x.written)
    ]
    assert writers == ["scatter"]


def test_the_driver_updates_a_state_in_place(monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    stream, expected, query = Stream(CACHE, {"new": "cache"}, {"n": 6}), np.zeros((6, 8), np.float32), floats(1, 8)
    executable = BlockExecutable(stream.block, None, SeedSeries())
    for step in range(3):
        expected[2 * step : 2 * step + 2] = rows = floats(2, 8, seed=step)
        feeds = {"at": i64([[2 * step], [2 * step + 1]]), "rows": rows, "query": query}
        results = executable.run_feeds(stream.states | feeds)
        assert list(results) == ["scores"]
        assert_allclose(results["scores"], query @ expected.T, atol=1e-5)
        assert_array_equal(stream["cache"], expected)


def test_each_set_of_buffers_is_a_stream_of_its_own():
    stream = Stream(CACHE, {"new": "cache"}, {"n": 4})
    other = stream.new_states()
    stream.run(other, at=i64([[0], [1]]), rows=floats(2, 8), query=floats(1, 8))
    assert not stream["cache"].any()
    assert_array_equal(np.asarray(other["cache"])[:2], floats(2, 8))


def test_an_index_out_of_range_fails_the_run_and_the_stream_goes_on():
    stream = Stream(CACHE, {"new": "cache"}, {"n": 4})
    with pytest.raises(tw.InputError, match="out of range"):
        stream.run(at=i64([[4], [5]]), rows=floats(2, 8), query=floats(1, 8))
    stream.run(at=i64([[2], [3]]), rows=floats(2, 8), query=floats(1, 8))
    assert_array_equal(stream["cache"][2:], floats(2, 8))


def test_a_state_whose_earlier_value_is_read_is_updated_last():
    text = """(float[3,2] s, int64[1,1] at, float[1,2] row) => (new, change) {
        new = ScatterND(s, at, row)
        change = Sub(new, s)
    }"""
    stream = Stream(text, {"new": "s"}, {})
    for row, change in ((1, 1), (5, 4)):
        (found,) = stream.run(at=i64([[1]]), row=np.full((1, 2), row, np.float32))
        assert found.tolist() == [[0, 0], [change] * 2, [0, 0]]
    assert any("earlier value" in each.reason for each in stream.compilation.refusals)


def test_states_that_read_each_other_all_see_the_values_from_before_the_run():
    text = """(float[3,3] a, float[3,3] b, float[3,3] x) => (p, q, old) {
        t = Transpose(b)
        p = Add(t, x)
        q = Identity(a)
        old = Identity(b)
    }"""
    stream, a, b = Stream(text, {"p": "a", "q": "b"}, {}), *np.zeros((2, 3, 3), np.float32)
    for step in range(4):
        assert_array_equal(stream.run(x=(x := floats(3, 3, seed=step)))[0], b)
        a, b = b.T + x, a
        assert_array_equal([stream["a"], stream["b"]], [a, b])
