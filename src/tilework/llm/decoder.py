"""Builds the graph of a decoder, for any `Config`. One graph serves prompts, single tokens and batches.

It appends some tokens to each of some sequences. Its inputs are int32, but for the cache:

    cache       the pool of pages, as in `graph/paged.py`. It is a state, so a run updates it in place
    tables      [sequences, entries]: the pages of each sequence
    tokens      [sequences, tokens]
    positions   [sequences, tokens]
    wanted      [wanted]: the tokens, counted within each sequence's new ones, whose logits are computed

Its one output is the logits, float32 [sequences * wanted, vocabulary].
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import require
from tilework.core.symbolic import symbol
from tilework.graph import nodes
from tilework.graph.block_formats import BlockWeights
from tilework.graph.block_nodes import BlockMatMul, BlockRows
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph, operands_first
from tilework.graph.paged import PagedAttention, PagedWrite
from tilework.graph.rewrite import set_origin
from tilework.llm.checkpoint import Config, LayerWeights, Linear, Matrix, Rotary, Vector, Weights
from tilework.llm.kv_cache import PAGE_TOKENS


def decoder_graph(config: Config, weights: Weights, reads_float16: bool) -> Graph:
    """Build a decoder's graph. Its cache is float16 if any layer's matrix is quantized, and otherwise float32.

    Unless the target `reads_float16`, the cache and the matrices are float32 instead.
    """
    require(len(weights.layers) == len(config.layers) > 0, "the settings and the weights differ in their layers")
    require(config.head_size % 2 == 0, f"a head of {config.head_size} elements cannot be rotated in pairs")
    is_quantized = any(isinstance(x.matrix, BlockWeights) for each in weights.layers for x in each.linears().values())
    cache_type = dtypes.float16 if is_quantized and reads_float16 else dtypes.float32
    pool = symbol("pages"), len(config.layers), config.kv_heads, 2, PAGE_TOKENS * config.head_size
    sequences, tokens = symbol("sequences"), symbol("tokens")
    inputs = (
        nodes.Input("cache", cache_type, pool),
        nodes.Input("tables", dtypes.int32, (sequences, symbol("entries"))),
        nodes.Input("tokens", dtypes.int32, (sequences, tokens)),
        nodes.Input("positions", dtypes.int32, (sequences, tokens)),
        nodes.Input("wanted", dtypes.int32, (symbol("wanted"),)),
    )
    cache, tables, ids, positions, wanted = inputs
    decoder = _Decoder(config, cache, tables, Tensor(wanted))
    logits = decoder.logits(weights if reads_float16 else _without_float16(weights), Tensor(ids), Tensor(positions))
    return Graph(inputs, {"logits": logits.node, "new_cache": decoder.cache}, states={"new_cache": "cache"})


class _Rotation(NamedTuple):
    """The factors of rotary positions, each [sequence, token, 1, 2, half a head]."""

    cosines: Tensor
    sines: Tensor  # negated for the first half

    def apply(self, x: Tensor) -> Tensor:
        """Rotate heads whose pairs are half a head apart. It is only views and arithmetic, so it fuses into a load."""
        halves = x.reshape((*x.shape[:3], 2, x.shape[3] // 2))
        return (halves * self.cosines + halves.flip(3) * self.sines).reshape(x.shape)


class _Decoder:
    """Builds a decoder's nodes in order. The hidden state is [sequence, token, hidden], and `cache` is the latest."""

    def __init__(self, config: Config, cache: nodes.Node, tables: nodes.Node, wanted: Tensor) -> None:
        self.config, self.cache, self._tables, self._wanted = config, cache, tables, wanted
        self._named: set[nodes.Node] = set()

    def logits(self, weights: Weights, tokens: Tensor, positions: Tensor) -> Tensor:
        config = self.config
        x = _embed(tokens, weights.embedding)
        x = self._name("embedding", x if config.embedding_scale == 1 else x * config.embedding_scale)
        rotations = [self._rotation(each, positions) for each in config.rotaries]
        for number, layer in enumerate(weights.layers):
            x = self._attention(number, layer, x, positions, rotations[config.layers[number].rotary])
            x = self._mlp(number, layer, x)
        x = self._name("final_norm", self._norm(x, weights.final_norm))
        (logits,) = _project(x, [Linear(weights.head)])
        if cap := config.logit_cap:
            logits = (logits / cap).apply("tanh") * cap
        return self._name("head", logits.reshape((x.shape[0] * x.shape[1], logits.shape[2])))

    def _attention(self, number: int, layer: LayerWeights, x: Tensor, positions: Tensor, rotation: _Rotation) -> Tensor:
        """Add one layer's attention to `x`. After the last layer's, only the wanted tokens are left."""
        config, name, own = self.config, f"layers.{number}", self.config.layers[number]
        order = _paired_order(config.rotaries[own.rotary], config.head_size)
        normed = self._name(f"{name}.attention_norm", self._norm(x, layer.attention_norm))
        linears = _reordered(layer.query, order), _reordered(layer.key, order), layer.value
        query, key, value = (
            self._name(f"{name}.qkv", each.reshape((*x.shape[:2], heads, config.head_size)))
            for each, heads in zip(_project(normed, linears), (config.heads, *[config.kv_heads] * 2), strict=True)
        )
        if layer.query_norm is not None:
            query = self._name(f"{name}.query_norm", self._norm(query, layer.query_norm[order]))
        if layer.key_norm is not None:
            key = self._name(f"{name}.key_norm", self._norm(key, layer.key_norm[order]))

        write = PagedWrite(self.cache, number, self._tables, positions.node, rotation.apply(key).node, value.node)
        self.cache = self._name(f"{name}.cache", Tensor(write)).node
        query = self._name(f"{name}.attention", rotation.apply(query))
        if number == len(config.layers) - 1:
            x, query, positions = (self._name("wanted", each.take(self._wanted, 1)) for each in (x, query, positions))
        scoring = config.attention_scale, own.window, config.attention_cap or 0.0
        heads = Tensor(PagedAttention(self.cache, number, self._tables, positions.node, query.node, *scoring))
        heads = self._name(f"{name}.attention", heads.reshape((*x.shape[:2], config.heads * config.head_size)))
        return self._residual(f"{name}.output", x, heads, layer.output, layer.post_attention_norm)

    def _mlp(self, number: int, layer: LayerWeights, x: Tensor) -> Tensor:
        name = f"layers.{number}"
        normed = self._name(f"{name}.mlp_norm", self._norm(x, layer.mlp_norm))
        gate, up = (self._name(f"{name}.gate_up", each) for each in _project(normed, [layer.gate, layer.up]))
        gated = self._name(f"{name}.activation", _ACTIVATIONS[self.config.activation](gate) * up)
        return self._residual(f"{name}.down", x, gated, layer.down, layer.post_mlp_norm)

    def _residual(self, name: str, x: Tensor, inner: Tensor, linear: Linear, norm: Vector | None) -> Tensor:
        """`x + norm(linear(inner))`."""
        (change,) = _project(inner, [linear])
        if norm is None:
            return self._name(name, x + change)
        return self._name(f"{name}_norm", x + self._norm(self._name(name, change), norm))

    def _norm(self, x: Tensor, weight: Vector) -> Tensor:
        """RMS normalization. Only its one factor for each row is stored, and the rest fuses into whatever reads it."""
        factor = 1 / ((x * x).mean([-1]) + self.config.norm_epsilon).sqrt()
        return x * factor * constant(weight, dtypes.float32)

    def _rotation(self, rotary: Rotary, positions: Tensor) -> _Rotation:
        """The factors for heads in `_paired_order`. The pairs that are not to be rotated turn by an angle of 0."""
        half, pairs = self.config.head_size // 2, len(rotary.frequencies)
        frequencies, magnitudes = np.zeros(half, np.float32), np.ones(half, np.float32)
        frequencies[:pairs], magnitudes[:pairs] = rotary.frequencies, rotary.magnitude
        angles = positions.cast(dtypes.float32).reshape((*positions.shape, 1, 1, 1)) * constant(frequencies)
        cosines = angles.apply("cos") * constant(magnitudes)
        sines = angles.apply("sin") * constant(np.stack([-magnitudes, magnitudes]))
        return _Rotation(self._name("rotary", cosines), self._name("rotary", sines))

    def _name(self, origin: str, x: Tensor) -> Tensor:
        """Give this origin, which the profiler shows, to the nodes behind `x` that have none yet."""
        for node in operands_first([x.node], self._named):
            self._named.add(node)
            if not isinstance(node, nodes.Input | nodes.Const):
                set_origin(node, (origin,))
        return x


def _without_float16(weights: Weights) -> Weights:
    """Widen each float16 matrix to float32."""

    def wide(x: Matrix) -> Matrix:
        return x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype == dtypes.float16 else x

    layers = tuple(each.with_matrices(wide) for each in weights.layers)
    return Weights(wide(weights.embedding), layers, weights.final_norm, wide(weights.head))


def _silu(x: Tensor) -> Tensor:
    return x * x.apply("sigmoid")


_ACTIVATIONS = {"silu": _silu, "gelu_tanh": Tensor.gelu_tanh}


def _embed(tokens: Tensor, table: Matrix) -> Tensor:
    """Look each token up in a table, which stays as narrow in memory as it is in the file."""
    ids = tokens.reshape([tokens.size])
    if isinstance(table, BlockWeights):
        rows = Tensor(BlockRows(ids.node, table))
    elif dtypes.is_bfloat16(table.dtype):  # it is the high half of a float32
        rows = (constant(table.view(np.uint16)).take(ids, 0).cast(dtypes.uint32) << 16).bitcast(dtypes.float32)
    else:
        rows = constant(table).take(ids, 0).cast(dtypes.float32)
    return rows.reshape((*tokens.shape, table.shape[1]))


def _project(x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
    """Apply each linear layer to `x`. Neighbours whose matrices have one format share a matmul."""
    count, matrix = next(
        (count, joined) for count in range(len(linears), 0, -1) if (joined := _joined(linears[:count])) is not None
    )
    rows, widths = x.reshape((x.shape[0] * x.shape[1], x.shape[2])), [each.matrix.shape[0] for each in linears[:count]]
    if isinstance(matrix, BlockWeights):
        product = Tensor(BlockMatMul(rows.node, matrix))
    else:
        product = Tensor(nodes.MatMul(rows.node, nodes.Const(matrix.T)))
    product = product.reshape((*x.shape[:2], sum(widths)))
    if any(each.bias is not None for each in linears[:count]):
        biases = [np.zeros(n) if each.bias is None else each.bias for each, n in zip(linears, widths, strict=False)]
        product += constant(np.concatenate(biases), dtypes.float32)
    parts = [product.slice(2, sum(widths[:at]), width) for at, width in enumerate(widths)]
    return parts + (_project(x, linears[count:]) if linears[count:] else [])


def _joined(linears: Sequence[Linear]) -> "Matrix | None":
    """Stack the rows of these layers' matrices. Returns None if they differ in type or format."""
    matrices = [each.matrix for each in linears]
    blocks = [each for each in matrices if isinstance(each, BlockWeights)]
    arrays = [each for each in matrices if isinstance(each, np.ndarray)]
    if len(matrices) == 1:
        return matrices[0]
    if not arrays:
        return BlockWeights.joined(blocks)
    return None if blocks or len({each.dtype for each in arrays}) > 1 else np.concatenate(arrays)


def _paired_order(rotary: Rotary, head_size: int) -> np.ndarray:
    """An order of a head's elements in which each rotated pair is half a head apart.

    A score does not depend on the order that its query and key share. So reordering their weights lets every style of
    rotation work on whole vectors.
    """
    turned, rest = np.arange(rotary.dimensions), np.arange(rotary.dimensions, head_size)
    pairs = turned.reshape(-1, 2).T if rotary.interleaved else turned.reshape(2, -1)
    return np.concatenate([pairs, rest.reshape(2, -1)], 1).ravel()


def _reordered(linear: Linear, order: np.ndarray) -> Linear:
    """Put the outputs of each head in this order."""
    if (np.diff(order) == 1).all():
        return linear
    rows = np.add.outer(np.arange(0, linear.matrix.shape[0], len(order)), order).ravel()
    matrix = linear.matrix.rows(rows) if isinstance(linear.matrix, BlockWeights) else linear.matrix[rows]
    return replace(linear, matrix=matrix, bias=None if linear.bias is None else linear.bias[rows])
