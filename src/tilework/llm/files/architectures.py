"""The table of architectures: what sets each apart from Llama, where its files do not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tilework.llm.checkpoint import Activation


@dataclass(frozen=True)
class Architecture:
    """One `model_type` of transformers."""

    gguf_name: str | None  # None if its GGUF files use another row's name
    activation: Activation = "silu"
    has_qkv_bias: bool = False
    has_qk_norms: bool = False
    has_post_norms: bool = False
    scales_embedding: bool = False  # by the square root of the hidden size
    norm_offset: float = 0.0  # added to each norm's weight. A GGUF file has it added already
    has_partial_rotary: bool = False
    stacks_matrices: bool = False  # q, k and v are one tensor, and so are gate and up
    # Which layers have a sliding window, if the model gives a size and no list: none, all, the later ones if
    # `use_sliding_window` is set, or all but each sixth. In the last case they have a rotary table of their own.
    windows: Literal["none", "all", "later", "pattern"] = "none"
    gguf_interleaves: bool = False  # the converter reorders the rows of q and k, so that neighbours rotate together
    rope_aliases: Mapping[str, str] = field(default_factory=dict)  # old names of scalings
    special_tokens_strip: bool = False  # the spaces after them, which a GGUF file does not record
    defaults: Mapping[str, Any] = field(default_factory=dict)  # those of transformers, for what config.json leaves out


@dataclass(frozen=True)
class Expectations:
    """What a model's settings say of its tensors."""

    architecture: Architecture
    file_format: Literal["transformers", "gguf"]
    may_tie: bool = True  # whether the embedding may serve as the head
    biased: frozenset[str] = frozenset()  # the parts that must have a bias


_QWEN_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
# A config.json with a vision model leaves out every setting of the text model that has its default.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}

ARCHITECTURES = {
    "llama": Architecture("llama", gguf_interleaves=True),
    "mistral": Architecture(
        None,
        windows="all",
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": Architecture("qwen2", has_qkv_bias=True, windows="later", defaults=_QWEN_DEFAULTS),
    "qwen3": Architecture("qwen3", has_qk_norms=True, windows="later", defaults=_QWEN_DEFAULTS | {"head_dim": 128}),
    "gemma3_text": Architecture(
        "gemma3",
        activation="gelu_tanh",
        has_qk_norms=True,
        has_post_norms=True,
        scales_embedding=True,
        norm_offset=1.0,
        windows="pattern",
        defaults=_GEMMA3_DEFAULTS,
    ),
    "phi3": Architecture(
        "phi3",
        has_partial_rotary=True,
        stacks_matrices=True,
        windows="all",
        rope_aliases={"su": "longrope", "yarn": "longrope"},
        special_tokens_strip=True,
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    ),
}
GGUF_ARCHITECTURES = {each.gguf_name: each for each in ARCHITECTURES.values() if each.gguf_name}
# Models that also see pictures, and the type of the text model within each.
MULTIMODAL = {"gemma3": "gemma3_text"}

WINDOW_PERIOD = 6  # of the layers in the "pattern"
LOCAL_ROPE_BASE = 10000.0  # of its sliding layers
