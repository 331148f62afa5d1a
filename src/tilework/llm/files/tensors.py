"""Finds a decoder's weights among a file's named tensors, and checks their shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tilework.core.errors import ModelError
from tilework.graph.block_formats import BlockWeights
from tilework.llm.checkpoint import Config, LayerWeights, Linear, Matrix, Vector, Weights
from tilework.llm.files.architectures import Expectations

# Each part's name in transformers and in GGUF, without ".weight" or ".bias".
_MODEL_PARTS = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "final_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
    "layer": ("model.layers", "blk"),
}
_LAYER_PARTS = {
    "attention_norm": ("input_layernorm", "attn_norm"),
    "qkv": ("self_attn.qkv_proj", "attn_qkv"),
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "output": ("self_attn.o_proj", "attn_output"),
    "post_attention_norm": ("post_attention_layernorm", "post_attention_norm"),
    "mlp_norm": ("post_attention_layernorm", "ffn_norm"),
    "mlp_norm_among_post_norms": ("pre_feedforward_layernorm", "ffn_norm"),
    "gate_up": ("mlp.gate_up_proj", "ffn_up"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    "post_mlp_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
}


def assemble(tensors: Mapping[str, Matrix], config: Config, expected: Expectations, origin: object) -> Weights:
    """Arrange named tensors as `Weights`. One that is missing, misshapen or left over is a `ModelError`."""
    return _Assembler(dict(tensors), config, expected, origin).weights()


@dataclass
class _Assembler:
    unused: dict[str, Matrix]
    config: Config
    expected: Expectations
    origin: object

    def weights(self) -> Weights:
        names, shape = self._names(_MODEL_PARTS), (self.config.vocabulary_size, self.config.hidden_size)
        head = embedding = self._take(f"{names['embedding']}.weight", shape)
        if f"{names['head']}.weight" in self.unused or not self.expected.may_tie:
            head = self._take(f"{names['head']}.weight", shape)
        if self.expected.may_tie and _are_copies(head, embedding):
            head = embedding
        layers = tuple(self._layer(f"{names['layer']}.{index}.") for index in range(len(self.config.layers)))
        weights = Weights(embedding, layers, self._norm(names["final_norm"], self.config.hidden_size), head)
        if self.unused:
            raise ModelError(f"{self.origin}: the tensor {min(self.unused)} has no place in this architecture")
        return weights

    def _layer(self, prefix: str) -> LayerWeights:
        config, architecture = self.config, self.expected.architecture
        names = {part: prefix + name for part, name in self._names(_LAYER_PARTS).items()}
        hidden, queries, keys = config.hidden_size, config.heads * config.head_size, config.kv_heads * config.head_size

        def linear(part: str, outputs: int, inputs: int) -> Linear:
            matrix, bias = self._take(f"{names[part]}.weight", (outputs, inputs)), f"{names[part]}.bias"
            has_bias = bias in self.unused or part in self.expected.biased
            return Linear(matrix, self._vector(bias, outputs) if has_bias else None)

        def stacked(whole: str, parts: Mapping[str, int]) -> list[Linear]:
            if architecture.stacks_matrices:
                return _split(linear(whole, sum(parts.values()), hidden), list(parts.values()))
            return [linear(part, outputs, hidden) for part, outputs in parts.items()]

        def norm_if(is_present: bool, part: str, size: int) -> Vector | None:
            return self._norm(names[part], size) if is_present else None

        query, key, value = stacked("qkv", {"query": queries, "key": keys, "value": keys})
        gate, up = stacked("gate_up", {"gate": config.mlp_size, "up": config.mlp_size})
        mlp_norm = "mlp_norm_among_post_norms" if architecture.has_post_norms else "mlp_norm"
        return LayerWeights(
            attention_norm=self._norm(names["attention_norm"], hidden),
            query=query,
            key=key,
            value=value,
            output=linear("output", hidden, queries),
            mlp_norm=self._norm(names[mlp_norm], hidden),
            gate=gate,
            up=up,
            down=linear("down", hidden, config.mlp_size),
            query_norm=norm_if(architecture.has_qk_norms, "query_norm", config.head_size),
            key_norm=norm_if(architecture.has_qk_norms, "key_norm", config.head_size),
            post_attention_norm=norm_if(architecture.has_post_norms, "post_attention_norm", hidden),
            post_mlp_norm=norm_if(architecture.has_post_norms, "post_mlp_norm", hidden),
        )

    def _names(self, parts: Mapping[str, tuple[str, str]]) -> dict[str, str]:
        return {part: names[self.expected.file_format == "gguf"] for part, names in parts.items()}

    def _norm(self, name: str, size: int) -> Vector:
        offset = 0 if self.expected.file_format == "gguf" else self.expected.architecture.norm_offset
        return self._vector(f"{name}.weight", size) + np.float32(offset)

    def _vector(self, name: str, size: int) -> Vector:
        return np.array(self._take(name, (size,)), np.float32)

    def _take(self, name: str, shape: tuple[int, ...]) -> Matrix:
        if name not in self.unused:
            raise ModelError(f"{self.origin}: the tensor {name} is missing")
        if (tensor := self.unused.pop(name)).shape != shape:
            raise ModelError(f"{self.origin}: the tensor {name} has shape {tensor.shape}, but the model needs {shape}")
        return tensor


def _split(whole: Linear, sizes: Sequence[int]) -> list[Linear]:
    matrix, bias = whole.matrix, whole.bias
    parts = [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    rows = matrix.rows if isinstance(matrix, BlockWeights) else matrix.__getitem__
    return [Linear(rows(part), None if bias is None else bias[part]) for part in parts]


def _are_copies(a: Matrix, b: Matrix) -> bool:
    """Whether two float matrices have the same bits. Some files store a tied head a second time."""
    if a is b or isinstance(a, BlockWeights) or isinstance(b, BlockWeights) or a.dtype != b.dtype:
        return False
    step, bits = 1024, f"u{a.itemsize}"
    return all(np.array_equal(a[i : i + step].view(bits), b[i : i + step].view(bits)) for i in range(0, len(a), step))
