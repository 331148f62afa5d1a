"""The engine, against a decoder in NumPy that follows the formulas in `llm/checkpoint.py`."""

import copy
import functools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework.graph.block_formats import BlockWeights, quantized
from tilework.graph.distance import distance
from tilework.llm import engine as engine_module
from tilework.llm.checkpoint import Config, LayerConfig, LayerWeights, Linear, Rotary, Weights
from tilework.llm.decoder import decoder_graph
from tilework.llm.engine import Engine
from tilework.llm.equalizing import equalized
from tilework.llm.kv_cache import PAGE_TOKENS
from tilework.llm.quantizing import quantize_weights
from tilework.runtime.backend import find_backend
from tilework.system.progress import silent

CONTEXT, VOCABULARY = 400, 101
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, CONTEXT).tolist()


def rotary(pairs: int, base: float, **options) -> Rotary:
    return Rotary(tuple((base ** -(np.arange(pairs) / pairs)).astype(np.float32).tolist()), **options)


PLAIN = Config(VOCABULARY, 64, 96, 4, 2, 32, (LayerConfig(),) * 2, (rotary(16, 1e4, interleaved=True),), 32**-0.5)
ORNATE = replace(
    PLAIN,
    heads=3,
    kv_heads=1,
    head_size=12,
    layers=(LayerConfig(window=7, rotary=1), LayerConfig()),
    rotaries=(rotary(4, 1e3, magnitude=1.2), rotary(5, 50, interleaved=True)),
    activation="gelu_tanh",
    embedding_scale=3.0,
    attention_cap=2.0,
    logit_cap=4.0,
)
# For each model: its settings, and how it stores the matrix of each name.
MODELS = {
    "quantized": (PLAIN, lambda name, x: quantized(x, "int8" if name in ("value", "embedding") else "int4")),
    "float": (ORNATE, lambda name, x: x.astype({"key": np.float16, "down": np.float32}.get(name, ml_dtypes.bfloat16))),
}


@functools.cache
def weights_of(model: str) -> Weights:
    (config, stored), rng, is_ornate = MODELS[model], np.random.default_rng(1), model == "float"
    hidden, inner = config.hidden_size, config.mlp_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size

    def vector(size: int, is_present: bool = True) -> np.ndarray | None:
        return rng.uniform(0.5, 1.5, size).astype(np.float32) if is_present else None

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        matrix = rng.standard_normal((outputs, inputs), np.float32) / np.float32(inputs**0.5)
        return Linear(stored(name, matrix), vector(outputs, is_ornate and name in ("query", "key", "output", "up")))

    shapes = {"query": (queries, hidden), "key": (keys, hidden), "value": (keys, hidden), "output": (hidden, queries)}
    shapes |= {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layers = tuple(
        LayerWeights(
            **{name: linear(name, *shape) for name, shape in shapes.items()},
            **{name: vector(hidden) for name in ("attention_norm", "mlp_norm")},
            **{name: vector(config.head_size, is_ornate) for name in ("query_norm", "key_norm")},
            **{name: vector(hidden, is_ornate) for name in ("post_attention_norm", "post_mlp_norm")},
        )
        for _ in config.layers
    )
    embedding = linear("embedding", VOCABULARY, hidden).matrix
    return Weights(embedding, layers, vector(hidden), embedding)


def load(model: str, threads: int | None = None) -> Engine:
    return Engine(MODELS[model][0], lambda: weights_of(model), f"test {model}", CONTEXT, find_backend(None), threads)


loaded = functools.cache(load)


@pytest.fixture
def engine() -> Engine:
    return loaded("quantized")


def expected_logits(model: str, tokens: list[int]) -> np.ndarray:
    return logits_of(MODELS[model][0], weights_of(model), tokens)


def logits_of(config: Config, weights: Weights, tokens: list[int]) -> np.ndarray:
    """The logits after every token, in float64."""
    positions = np.arange(len(tokens))

    def dense(matrix):
        return (matrix.dequantized() if isinstance(matrix, BlockWeights) else matrix).astype(float)

    def apply(linear, x):
        return x @ dense(linear.matrix).T + (0 if linear.bias is None else linear.bias)

    def norm(x, weight):
        return x if weight is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_epsilon) * weight

    def cap(x, limit):
        return np.tanh(x / limit) * limit if limit else x

    def heads(linear, x):
        split = apply(linear, x).reshape(len(x), -1, config.head_size).swapaxes(0, 1)
        return split.repeat(config.heads // len(split), 0)

    def rotated(x, table):
        pairs = np.arange(len(table.frequencies))
        real, imaginary = (2 * pairs, 2 * pairs + 1) if table.interleaved else (pairs, pairs + len(pairs))
        angles = np.outer(positions.astype(np.float32), np.float32(table.frequencies)).astype(float)
        turned = (x[..., real] + 1j * x[..., imaginary]) * table.magnitude * np.exp(1j * angles)
        x[..., real], x[..., imaginary] = turned.real, turned.imag
        return x

    x, behind = dense(weights.embedding)[tokens] * config.embedding_scale, np.subtract.outer(positions, positions)
    for own, layer in zip(config.layers, weights.layers, strict=True):
        h, table = norm(x, layer.attention_norm), config.rotaries[own.rotary]
        query = rotated(norm(heads(layer.query, h), layer.query_norm), table)
        key = rotated(norm(heads(layer.key, h), layer.key_norm), table)
        scores = np.exp(cap(query @ key.swapaxes(1, 2) * config.attention_scale, config.attention_cap))
        scores *= (behind >= 0) & (behind < (own.window or len(tokens)))
        attended = (scores / scores.sum(2, keepdims=True) @ heads(layer.value, h)).swapaxes(0, 1).reshape(len(x), -1)
        x = x + norm(apply(layer.output, attended), layer.post_attention_norm)
        gate, up = (apply(each, norm(x, layer.mlp_norm)) for each in (layer.gate, layer.up))
        gelu = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
        active = gate / (1 + np.exp(-gate)) if config.activation == "silu" else gelu
        x = x + norm(apply(layer.down, active * up), layer.post_mlp_norm)
    return cap(norm(x, weights.final_norm) @ dense(weights.head).T, config.logit_cap)


def alone(engine: Engine, tokens: list[int]) -> np.ndarray:
    return engine.sequence().feed(tokens)


@pytest.mark.parametrize(("model", "tolerance"), [("quantized", 0.1), ("float", 5e-5)])
def test_logits_are_right_after_prompts_and_single_tokens(model, tolerance):
    sequence, expected = loaded(model).sequence(), expected_logits(model, TOKENS)
    for end in (1, 2, 9, 63, 64, 65, 66, 390, 391, CONTEXT):
        logits = sequence.feed(TOKENS[len(sequence) : end])
        assert (logits.dtype, len(sequence)) == (np.float32, end)
        assert_allclose(logits, expected[end - 1], atol=tolerance)
    is_narrow = model == "quantized" and find_backend(None).target.reads_float16
    assert loaded(model)._pool.array.dtype == (np.float16 if is_narrow else np.float32)


@pytest.mark.parametrize("model", MODELS)
def test_a_processor_that_cannot_read_float16_gets_none(model):
    graph = decoder_graph(MODELS[model][0], weights_of(model), reads_float16=False)
    assert all(node.dtype != np.float16 for node in graph.nodes())


@pytest.mark.parametrize("model", MODELS)
def test_the_bits_depend_on_neither_the_batch_nor_the_chunks_nor_the_threads(model):
    engine, serial, texts = loaded(model), load(model, threads=1), [TOKENS[:300], TOKENS[5:6], TOKENS[9:74], TOKENS[:3]]
    sequences = [engine.sequence() for _ in texts]
    for sequence, text in zip(sequences, texts, strict=True):
        if text[:-1]:
            sequence.feed(text[:-1])
    assert_array_equal(engine.feed(sequences, [text[-1] for text in texts]), [alone(serial, text) for text in texts])
    assert list(map(len, sequences)) == list(map(len, texts))


def test_a_rewound_sequence_forgets_and_stale_pages_do_not_leak(engine):
    sequence = engine.sequence()
    sequence.feed(TOKENS[::-1])
    sequence.rewind(0)
    if engine.block.backend.in_place:
        engine._pool.array[:] = np.nan
    sequence.feed(TOKENS[:70] + TOKENS[:100])
    sequence.rewind(70)
    assert_array_equal(sequence.feed(TOKENS[70:72]), alone(load("quantized"), TOKENS[:72]))


def test_memory_follows_the_tokens_in_use():
    engine = load("quantized")
    pool, first = engine._pool, engine._pool.capacity
    sequences = [engine.sequence() for _ in range(3 * first)]
    for number, sequence in enumerate(sequences):
        sequence.feed(TOKENS[number : number + PAGE_TOKENS + 1])
    assert first < pool.used == 2 * len(sequences) <= pool.capacity
    kept, start = sequences[-1], len(sequences) - 1
    del sequences, sequence
    kept.rewind(PAGE_TOKENS)
    assert pool.used == 1
    assert_array_equal(kept.feed([7]), alone(engine, [*TOKENS[start : start + PAGE_TOKENS], 7]))
    assert pool.capacity <= max(first, 8)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda e, a, b: a.feed(TOKENS[: CONTEXT - 4]), "the context is full"),
        (lambda e, a, b: e.feed([a, b], [1, 2]), "the context is full"),
        (lambda e, a, b: a.feed([1, VOCABULARY]), f"the token {VOCABULARY} is not between 0 and 100"),
        (lambda e, a, b: a.feed(np.array([-1])), "the token -1 is"),
        (lambda e, a, b: e.feed([a], [2**70]), "is not between"),
        (lambda e, a, b: a.feed([]), "no tokens"),
        (lambda e, a, b: e.feed([], []), "no tokens"),
        (lambda e, a, b: a.feed([1.0]), "not float"),
        (lambda e, a, b: a.feed(np.ones((1, 2), int)), "not list"),
        (lambda e, a, b: a.feed("text"), "encode text first"),
        (lambda e, a, b: a.feed(3), "a list of integers, not int"),
        (lambda e, a, b: e.feed([a, a], [1, 2]), "twice"),
        (lambda e, a, b: e.feed([a], [1, 2]), "not 2 for 1"),
        (lambda e, a, b: e.feed(a, [1]), "a list of sequences"),
        (lambda e, a, b: e.feed([a, None], [1, 2]), "not NoneType"),
        (lambda e, a, b: e.feed([a, load("quantized").sequence()], [1, 2]), "another model"),
        (lambda e, a, b: a.rewind(6), "5 tokens cannot be rewound to a length of 6"),
        (lambda e, a, b: a.rewind(-1), "cannot be rewound"),
    ],
)
def test_a_misuse_is_an_error_that_changes_nothing(engine, misuse, message):
    short, full = engine.sequence(), engine.sequence()
    short.feed(TOKENS[:5]), full.feed(TOKENS)
    with pytest.raises(tw.InputError, match=message):
        misuse(engine, short, full)
    assert (len(short), len(full)) == (5, CONTEXT)
    assert_array_equal(short.feed(TOKENS[5:7]), alone(engine, TOKENS[:7]))


def test_a_sequence_cannot_be_copied_since_the_copy_would_share_its_pages(engine):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(engine.sequence())


def test_an_interrupted_prompt_appends_nothing(engine, monkeypatch):
    sequence, run = engine.sequence(), engine._run
    sequence.feed(TOKENS[:5])
    used = engine._pool.used

    def run_until_the_last_chunk(**inputs):
        if inputs["wanted"]:
            raise KeyboardInterrupt
        assert run(**inputs).size == 0

    with monkeypatch.context() as patch:
        patch.setattr(engine_module, "CHUNK_TOKENS", 50)
        patch.setattr(engine, "_run", run_until_the_last_chunk)
        with pytest.raises(KeyboardInterrupt):
            sequence.feed(TOKENS[100:300])
    assert (len(sequence), engine._pool.used) == (5, used)
    assert_array_equal(sequence.feed(TOKENS[5:9]), alone(engine, TOKENS[:9]))


def test_threads_share_an_engine(engine):
    def token_by_token(start: int) -> np.ndarray:
        sequence = engine.sequence()
        return [sequence.feed([token]) for token in TOKENS[start : start + 70]][-1]

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(token_by_token, range(8)))
    assert_array_equal(found, [alone(engine, TOKENS[start : start + 70]) for start in range(8)])


def test_a_token_is_one_call_of_the_native_driver(engine, monkeypatch):
    if engine.block.backend.in_place:
        monkeypatch.setattr(engine.block, "run_stored", lambda *_: pytest.fail("the run went through Python"))
    assert alone(engine, [1]).shape == (VOCABULARY,)


def test_launches_are_named_after_their_layers(engine):
    launches = engine.block.block.launches
    assert all(each.origin for each in launches)
    assert [x.origin[0] for x in launches if x.kernel == "paged_attention"] == [f"layers.{n}.attention" for n in (0, 1)]


def test_a_warm_start_needs_neither_the_weights_nor_the_compiler(engine):
    script = f"""
import json, sys
from tilework.llm.checkpoint import Config
from tilework.llm.decoder import decoder_graph
from tilework.llm.engine import Engine
from tilework.runtime.backend import find_backend
engine = Engine(Config.from_json(json.loads(sys.argv[1])), None, "test quantized", 9, find_backend(None))
print(engine.sequence().feed({TOKENS[:9]}).tolist())
assert not [name for name in sys.modules if name.startswith(("onnx", "tilework.compiler", "tilework.importer"))]
"""
    output = subprocess.check_output([sys.executable, "-c", script, json.dumps(PLAIN.to_json())])
    assert json.loads(output) == alone(engine, TOKENS[:9]).tolist()


def with_layers(weights: Weights, change) -> Weights:
    return replace(weights, layers=tuple(map(change, weights.layers)))


def dequantized(layer: LayerWeights) -> LayerWeights:
    return layer.with_matrices(lambda x: x.dequantized() if isinstance(x, BlockWeights) else x)


@pytest.mark.parametrize("model", MODELS)
def test_equalizing_the_columns_changes_no_logit(model):
    config, rng = MODELS[model][0], np.random.default_rng(2)

    def uneven(matrix):
        changed = (matrix * np.exp(rng.standard_normal(matrix.shape[1])) / 2).astype(matrix.dtype)
        changed[3] = changed[:, 5] = 0
        return changed

    def prepared(layer):
        layer = dequantized(layer).with_matrices(uneven)
        return replace(layer, value=Linear(layer.value.matrix, np.float32(rng.random(len(layer.value.matrix)))))

    before = with_layers(weights_of(model), prepared)
    after = with_layers(before, lambda layer: equalized(layer, config))
    assert distance(after.layers[0].down.matrix, before.layers[0].down.matrix.astype(np.float32)) > 0.3
    assert_allclose(logits_of(config, after, TOKENS[:20]), logits_of(config, before, TOKENS[:20]), atol=2e-5)


def test_a_column_of_large_weights_does_not_spoil_its_neighbours_in_int4():
    factors = np.where(np.arange(PLAIN.hidden_size) % 32 == 0, 12, 1).astype(np.float32)

    def with_outliers(layer):
        gate, up = (Linear(x.matrix.dequantized() * factors) for x in (layer.gate, layer.up))
        return replace(dequantized(layer), gate=gate, up=up, mlp_norm=layer.mlp_norm / factors)

    table = weights_of("quantized").embedding.dequantized()
    weights = with_layers(replace(weights_of("quantized"), embedding=table, head=table), with_outliers)
    plain = with_layers(weights, lambda layer: layer.with_matrices(lambda x: quantized(x, "int4")))
    ours = quantize_weights(weights, PLAIN, "int4", silent)
    exact, *rounded = (logits_of(PLAIN, each, TOKENS[:20]) for each in (weights, ours, plain))
    assert distance(rounded[0], exact) < 0.6 * distance(rounded[1], exact)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_int4_refuses_a_weight_that_it_cannot_hold(bad):
    table = weights_of("quantized").embedding.dequantized()
    weights = with_layers(replace(weights_of("quantized"), embedding=table, head=table), dequantized)
    weights.layers[1].down.matrix[2, 3] = bad
    with pytest.raises(tw.ModelError, match="not finite, or are too large"):
        quantize_weights(weights, PLAIN, "int4", silent)
