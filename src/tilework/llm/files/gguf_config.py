"""Reads a decoder's settings from a GGUF file's metadata, by the conventions of llama.cpp's converter."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilework.core.errors import ModelError
from tilework.llm.checkpoint import Config, LayerConfig, Matrix, Rotary, Vector
from tilework.llm.files import rotary
from tilework.llm.files.architectures import LOCAL_ROPE_BASE, WINDOW_PERIOD, Architecture
from tilework.llm.files.description import Description, check_sizes
from tilework.llm.files.settings import Settings

# Divisors of the rotary frequencies: Llama 3's scaling, and LongRoPE's two.
ROPE_TENSORS = _ROPE_DIVISORS, _SHORT, _LONG = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_GEMMA3_27B_LAYERS = 62
_OFF_WHEN_ZERO = (
    "attention.scale",
    "attention.sliding_window",
    "attn_logit_softcapping",
    "expert_count",
    "expert_used_count",
    "final_logit_softcapping",
    "rope.scaling.factor",
)


def describe(architecture: Architecture, settings: Settings, tensors: Mapping[str, Matrix]) -> Description:
    """Describe a model from the settings under its architecture's name. Any that is not understood is refused."""
    settings = settings.without_zeros(*_OFF_WHEN_ZERO)
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    layers, head_size = settings.size("block_count"), settings.size("attention.key_length", hidden // heads)
    check_sizes(layers, head_size)
    settings.expect("attention.value_length", head_size)
    settings.expect("attention.causal", True)
    dimensions = settings.size("rope.dimension_count", head_size)
    if dimensions > head_size:
        raise settings.error("rope.dimension_count", f"= {dimensions} is more than a head's {head_size} elements")
    table, long_table, context = _rotary(architecture, settings, tensors, dimensions)
    local: tuple[Rotary, ...] = ()
    scalar = head_size
    if architecture.windows == "pattern":
        local = (rotary.table(rotary.unscaled(settings.number("rope.freq_base_swa", LOCAL_ROPE_BASE), dimensions)),)
        # No file records `query_pre_attn_scalar`. It differs only in Gemma 3 27B, which llama.cpp also tells by this.
        scalar = hidden // heads if layers == _GEMMA3_27B_LAYERS else head_size
    embedding = tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2 or not embedding.shape[0]:
        raise ModelError(f"{settings.origin}: the tensor token_embd.weight is missing, or is not a matrix")
    config = Config(
        vocabulary_size=embedding.shape[0],
        hidden_size=hidden,
        mlp_size=settings.size("feed_forward_length"),
        heads=heads,
        kv_heads=settings.size("attention.head_count_kv", heads),
        head_size=head_size,
        layers=tuple(LayerConfig(each, len(local) if each else 0) for each in _windows(architecture, settings, layers)),
        rotaries=(table, *local),
        attention_scale=settings.number("attention.scale", max(scalar, 1) ** -0.5),
        norm_epsilon=settings.number("attention.layer_norm_rms_epsilon"),
        activation=architecture.activation,
        embedding_scale=hidden**0.5 if architecture.scales_embedding else 1.0,
        attention_cap=settings.number("attn_logit_softcapping", None),
        logit_cap=settings.number("final_logit_softcapping", None),
    )
    settings.refuse_unread("vocab_size", "tensor_data_layout", "rope.scaling.finetuned")
    return Description(config, context, replace(config, rotaries=(long_table, *local)) if long_table else None)


def _windows(architecture: Architecture, settings: Settings, layers: int) -> list[int | None]:
    """Each layer's sliding window."""
    window, pattern = settings.size("attention.sliding_window", 0), "attention.sliding_window_pattern"
    if isinstance(settings.values.get(pattern), list):
        slides = settings.list_of(bool, pattern, layers)
    elif architecture.windows == "pattern" or pattern in settings:
        period = settings.size(pattern, WINDOW_PERIOD)
        slides = [(index + 1) % period != 0 for index in range(layers)]
    else:
        if architecture.windows == "later":  # the file does not say where they begin
            settings.expect("attention.sliding_window")
        slides = [True] * layers
    return [window if window and each else None for each in slides]


def _rotary(
    architecture: Architecture, settings: Settings, tensors: Mapping[str, Matrix], dimensions: int
) -> tuple[Rotary, Rotary | None, int]:
    """A rotary table, LongRoPE's second table if there is one, and the context that the first was trained for."""
    kind = settings.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    base, context = settings.number("rope.freq_base", 10000.0), settings.size("context_length")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    original = settings.size("rope.scaling.original_context_length", context)
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        fast, slow = (
            settings.number("rope.scaling.yarn_beta_fast", 32),
            settings.number("rope.scaling.yarn_beta_slow", 1),
        )
        truncate = settings.flag("rope.scaling.yarn_truncate", True)
        frequencies = rotary.yarn(base, dimensions, factor, original, fast, slow, truncate)
        magnitude *= settings.number("rope.scaling.yarn_attn_factor", rotary.yarn_magnitude(factor))
        settings.expect("rope.scaling.yarn_ext_factor", 1)
    else:
        frequencies = rotary.unscaled(base, dimensions) / (1 if kind == "none" else factor)

    def divisors(name: str) -> Vector:
        found = tensors.get(name)
        if not isinstance(found, np.ndarray) or found.shape != frequencies.shape:
            raise ModelError(f"{settings.origin}: the tensor {name} is missing, or is not {len(frequencies)} floats")
        return found.astype(np.float32)

    def table(name: str | None) -> Rotary:
        return rotary.table(frequencies, divisors(name) if name else 1.0, magnitude, architecture.gguf_interleaves)

    if kind == "longrope" or _SHORT in tensors or _LONG in tensors:
        return table(_SHORT), table(_LONG), original
    return table(_ROPE_DIVISORS if _ROPE_DIVISORS in tensors else None), None, context
