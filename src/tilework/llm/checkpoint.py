"""A decoder's settings and weights, in one form for every architecture and file format.

With `norm(x, w) = x / sqrt(mean(x * x) + norm_epsilon) * w`, and leaving out each part that is None, they describe:

    x = embedding[token] * embedding_scale
    for each layer:
        h = norm(x, attention_norm)
        q, k = rotate(norm(query(h), query_norm)), rotate(norm(key(h), key_norm))     # head by head
        x += norm(output(attend(q, k, value(h))), post_attention_norm)
        h = norm(x, mlp_norm)
        x += norm(down(activation(gate(h)) * up(h)), post_mlp_norm)
    logits = cap(head @ norm(x, final_norm), logit_cap)

`attend` is causal, with the scores `cap(q . k * attention_scale, attention_cap)`, and `cap(x, c) = c * tanh(x / c)`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tilework.graph.block_formats import BlockWeights

Activation: TypeAlias = Literal["silu", "gelu_tanh"]
Vector: TypeAlias = NDArray[np.float32]
# Of shape (outputs, inputs). An array is float32, float16 or bfloat16, and often a read-only view of a mapped file.
Matrix: TypeAlias = "NDArray[Any] | BlockWeights"


@dataclass(frozen=True)
class Rotary:
    """A table of rotary positions (RoPE), with any scaling already applied.

    It turns the first `2 * len(frequencies)` elements of a head and leaves the others as they are. At position `p`,
    pair `i` turns by the float32 product `p * frequencies[i]`, and is multiplied by `magnitude`.
    """

    frequencies: tuple[float, ...]  # each is exactly a float32
    magnitude: float = 1.0
    interleaved: bool = False  # pair i is elements (2i, 2i + 1), and otherwise (i, i + len(frequencies))

    @property
    def dimensions(self) -> int:
        """How many elements of a head are rotated."""
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class LayerConfig:
    """What differs among the layers of one model."""

    window: int | None = None  # a query sees this many keys, its own among them; None for all before it
    rotary: int = 0  # an index into `Config.rotaries`


@dataclass(frozen=True)
class Config:
    """Everything about a decoder but its weights."""

    vocabulary_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int  # query head h reads key and value head h // (heads // kv_heads)
    head_size: int
    layers: tuple[LayerConfig, ...]
    rotaries: tuple[Rotary, ...]
    attention_scale: float
    norm_epsilon: float = 1e-5
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None

    def to_json(self) -> dict[str, Any]:
        """The settings as values that `json.dumps` takes."""
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Config:
        """The inverse of `to_json`."""
        layers = tuple(LayerConfig(**each) for each in fields["layers"])
        rotaries = tuple(Rotary(**{**each, "frequencies": tuple(each["frequencies"])}) for each in fields["rotaries"])
        return cls(**{**fields, "layers": layers, "rotaries": rotaries})


@dataclass(frozen=True, eq=False)
class Linear:
    """`matrix @ x + bias`."""

    matrix: Matrix
    bias: Vector | None = None


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """One layer's weights. Its matrices may each have another type or block format."""

    attention_norm: Vector
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp_norm: Vector
    gate: Linear
    up: Linear
    down: Linear
    query_norm: Vector | None = None  # of `head_size`, shared by the heads, as is `key_norm`
    key_norm: Vector | None = None
    post_attention_norm: Vector | None = None
    post_mlp_norm: Vector | None = None

    def linears(self) -> dict[str, Linear]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Linear)}

    def with_matrices(self, convert: Callable[[Matrix], Matrix]) -> LayerWeights:
        """A copy with each matrix converted."""
        changes: dict[str, Any] = {name: Linear(convert(x.matrix), x.bias) for name, x in self.linears().items()}
        return replace(self, **changes)


@dataclass(frozen=True, eq=False)
class Weights:
    """A decoder's weights. A norm's weight is the whole factor, with Gemma's 1 already added."""

    embedding: Matrix  # a row for each token
    layers: tuple[LayerWeights, ...]
    final_norm: Vector
    head: Matrix  # the same object as `embedding` where the two are tied
