"""The write to a paged key-value cache and attention over it, against plain attention over unpaged arrays."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from cpu_levels import use_level
from tilework.compiler.pipeline import compile_graph
from tilework.core import dtypes
from tilework.core.options import CompileOptions
from tilework.core.symbolic import symbol
from tilework.executor.loaded_block import LoadedBlock
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph
from tilework.graph.nodes import Input
from tilework.graph.paged import PagedAttention, PagedWrite
from tilework.graph.passes import optimize
from tilework.runtime.backend import find_backend

SLOTS, PAGES, LAYERS, SCALE = 64, 24, 2, 0.3


class Case(NamedTuple):
    heads: int
    key_heads: int
    depth: int
    dtype: np.dtype = dtypes.float16
    window: int | None = None
    soft_cap: float = 0.0


GROUPED, WINDOWED = Case(6, 2, 64), Case(7, 1, 82, dtypes.float32, window=70, soft_cap=3.0)


def graph_of(case: Case, reads_old_layer: int | None = None) -> Graph:
    sequences, tokens = symbol("sequences"), symbol("tokens")
    cache = Input("cache", case.dtype, (symbol("pages"), LAYERS, case.key_heads, 2, SLOTS * case.depth))
    tables = Input("tables", dtypes.int32, (sequences, symbol("entries")))
    positions = Input("positions", dtypes.int32, (sequences, tokens))
    query, keys, values = (
        Input(name, dtypes.float32, (sequences, tokens, heads, case.depth))
        for name, heads in (("query", case.heads), ("keys", case.key_heads), ("values", case.key_heads))
    )
    new = PagedWrite(cache, 1, tables, positions, keys, values)
    read, layer = (new, 1) if reads_old_layer is None else (cache, reads_old_layer)
    result = PagedAttention(read, layer, tables, positions, query, SCALE, case.window, case.soft_cap)
    inputs = cache, tables, positions, query, keys, values
    return Graph(inputs, {"result": result, "new": new}, states={"new": "cache"})


def compiled(case: Case) -> LoadedBlock:
    backend = find_backend(None)
    return LoadedBlock(compile_graph(graph_of(case), backend, CompileOptions()).compiled, backend, None)


compiled_once = functools.cache(compiled)


class Stream:
    """Seeded sequences, and a pool of NaN in which their pages are shuffled."""

    def __init__(self, case: Case, length: int, block: LoadedBlock | None = None) -> None:
        rng, self.case, self.block = np.random.default_rng(0), case, block or compiled_once(case)
        self.tables = rng.permutation(PAGES).astype(np.int32).reshape(2, -1)
        self.query, self.keys, self.values = (
            rng.standard_normal((2, length, heads, case.depth), np.float32)
            for heads in (case.heads, case.key_heads, case.key_heads)
        )
        self.empty = np.full((PAGES, LAYERS, case.key_heads, 2, SLOTS * case.depth), np.nan, case.dtype)
        self.cache = self.block.backend.join([self.empty], self.empty.shape)

    def feeds(self, starts: dict[int, int], count: int) -> dict[str, np.ndarray]:
        """The inputs for `count` tokens of some sequences, each from its own start."""
        rows = np.array(list(starts))
        positions = np.add.outer(list(starts.values()), range(count)).astype(np.int32)
        tensors = {name: getattr(self, name)[rows[:, None], positions] for name in ("query", "keys", "values")}
        tables = self.tables[rows, : positions.max() // SLOTS + 1]
        return {"cache": self.cache, "tables": tables, "positions": positions, **tensors}

    def run(self, starts: dict[int, int], count: int, **changed: np.ndarray) -> np.ndarray:
        feeds = self.feeds(starts, count) | changed
        sizes = {"pages": PAGES, "sequences": len(starts), "tokens": count, "entries": feeds["tables"].shape[1]}
        return np.asarray(self.block.run(self.block.bound_to(sizes), list(feeds.values()))[0])

    def expected(self, sequence: int) -> np.ndarray:
        case, group = self.case, self.case.heads // self.case.key_heads
        keys, values = (x[sequence].astype(case.dtype).astype(float).repeat(group, 1) for x in (self.keys, self.values))
        scores = self.query[sequence].swapaxes(0, 1) @ keys.transpose(1, 2, 0) * SCALE
        scores = np.tanh(scores / case.soft_cap) * case.soft_cap if case.soft_cap else scores
        behind = np.subtract.outer(range(len(keys)), range(len(keys)))
        weights = np.exp(scores) * ((behind >= 0) & (behind < (case.window or len(keys))))
        return (weights / weights.sum(2, keepdims=True) @ values.swapaxes(0, 1)).swapaxes(0, 1)


def check_every_path(stream: Stream) -> None:
    """A long prompt, a few tokens, one token and a batch are right, and have the same bits."""
    length = stream.query.shape[1]
    whole = stream.run({0: 0, 1: 0}, length)
    assert_allclose(whole, [stream.expected(0), stream.expected(1)], atol=2e-5)
    for start, count in [(0, 1), (63, 1), (64, 1), (255, 1), (256, 1), (length - 1, 1), (254, 3), (1, 30), (201, 70)]:
        assert_array_equal(stream.run({1: start}, count)[0], whole[1, start : start + count])
    assert_array_equal(stream.run({0: 5, 1: length - 1}, 1)[:, 0], [whole[0, 5], whole[1, -1]])


@pytest.mark.parametrize("case", [GROUPED, WINDOWED])
def test_prompts_tokens_and_batches_are_right_and_have_the_same_bits(case):
    check_every_path(Stream(case, 531 if find_backend(None).in_place else 271))  # only a CPU's kernel has splits


def test_narrower_vectors(monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    use_level("avx2", monkeypatch)
    case = Case(2, 2, 20, window=300)
    check_every_path(Stream(case, 330, compiled(case)))


@pytest.mark.parametrize("case", [GROUPED, WINDOWED])
def test_the_evaluator_agrees(case):
    stream = Stream(case, 90)
    found = evaluate(graph_of(case), stream.feeds({0: 0, 1: 0}, 90) | {"cache": stream.empty})
    assert_allclose(found["result"], [stream.expected(0), stream.expected(1)], atol=2e-6)
    stream.run({0: 0, 1: 0}, 90)
    assert_array_equal(np.asarray(stream.cache), found["new"])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("part", ["keys", "values"])
def test_a_hidden_key_takes_no_part_whatever_it_holds(part, poison):
    stream = Stream(WINDOWED, 120)
    clean = stream.run({0: 0}, 120)[0]
    getattr(stream, part)[0, 20] = poison
    found, hidden = stream.run({0: 0}, 120)[0], np.r_[:20, 90:120]
    assert_array_equal(found[hidden], clean[hidden])
    assert not np.isfinite(found[20:90]).any()
    assert_array_equal([stream.run({0: at}, 1)[0, 0] for at in (19, 90)], clean[[19, 90]])


@pytest.mark.parametrize(
    "changed",
    [{"positions": [[at]]} for at in (-1, 128, 2**31 - 1)]
    + [{"tables": [pages]} for pages in ([0, PAGES], [-1, 0], [2**31 - 1, 0])],
)
def test_a_position_or_page_out_of_range_fails_the_run(changed):
    stream, changed = Stream(GROUPED, 80), {name: np.array(x, np.int32) for name, x in changed.items()}
    with pytest.raises(tw.InputError, match="a check failed"):
        stream.run({0: 70}, 1, **changed)
    with pytest.raises(tw.InputError, match="is not between"):
        evaluate(graph_of(GROUPED), stream.feeds({0: 70}, 1) | {"cache": stream.empty} | changed)
    assert_allclose(stream.run({0: 0}, 80)[0], stream.expected(0), atol=2e-5)


@pytest.mark.parametrize(("reads_old_layer", "in_place"), [(None, True), (0, True), (1, False)])
def test_a_write_is_in_place_unless_the_old_value_of_its_layer_is_read(reads_old_layer, in_place):
    graph = optimize(graph_of(GROUPED, reads_old_layer), activations=dtypes.uint8)
    assert graph.outputs["new"].in_place == in_place


def test_a_key_that_overflows_the_cache_is_not_just_dropped():
    stream = Stream(GROUPED, 8)
    stream.keys[0, 3, :, 0], stream.query[0, :, :, 0] = 7e4, -1e-6  # as an infinity, it would score -inf
    found = stream.run({0: 0}, 8)[0]
    assert np.isfinite(found[:3]).all()
    assert np.isnan(found[3:]).all()
    assert np.isnan(
        evaluate(graph_of(GROUPED), stream.feeds({0: 0}, 8) | {"cache": stream.empty})["result"][0, 3:]
    ).all()
