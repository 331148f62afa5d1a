"""Reads a config.json, as transformers 4 or 5 writes it."""

from dataclasses import replace

from tilework.llm.checkpoint import Activation, Config, LayerConfig, Rotary
from tilework.llm.files import rotary
from tilework.llm.files.architectures import (
    ARCHITECTURES,
    LOCAL_ROPE_BASE,
    MULTIMODAL,
    WINDOW_PERIOD,
    Architecture,
    Expectations,
)
from tilework.llm.files.description import Description, check_sizes
from tilework.llm.files.settings import Settings

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_SCALINGS = ("default", "linear", "llama3", "yarn", "longrope")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}


def text_model(settings: Settings) -> tuple[Architecture, Settings]:
    """The architecture of a config.json's text model, and that model's settings with their defaults."""
    kind = settings.choice("model_type", [*ARCHITECTURES, *MULTIMODAL])
    settings.expect("quantization_config")
    if kind in MULTIMODAL:
        kind, settings = MULTIMODAL[kind], settings.section("text_config")
    architecture = ARCHITECTURES[kind]
    return architecture, settings.with_defaults({**_DEFAULTS, **architecture.defaults})


def describe(architecture: Architecture, settings: Settings) -> Description:
    # transformers ignores settings that it does not know, and published files have many. These are the ones that some
    # implementation of these architectures acts on.
    settings.expect("use_bidirectional_attention", False)
    settings.expect("is_causal", True)
    settings.expect("rope_interleaved", False)
    settings.expect("per_layer_config", {})
    hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    layers, head_size = settings.size("num_hidden_layers"), settings.size("head_dim", hidden // heads)
    check_sizes(layers, head_size)
    windows, is_gemma_style = _windows(architecture, settings, layers), architecture.windows == "pattern"
    rope, *local = _rope_parameters(architecture, settings)
    table, long_table, context = _rotary(architecture, settings, rope, head_size)
    local_tables = tuple(_rotary(architecture, settings, each, head_size)[0] for each in local)
    activation = "hidden_activation" if is_gemma_style else "hidden_act"
    default_activation = next(name for name, kind in _ACTIVATIONS.items() if kind == architecture.activation)
    # Only Gemma has its own scale and soft caps. In another model, transformers ignores those keys.
    gemma = settings if is_gemma_style else Settings({}, settings.origin)
    config = Config(
        vocabulary_size=settings.size("vocab_size"),
        hidden_size=hidden,
        mlp_size=settings.size("intermediate_size"),
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_size=head_size,
        layers=tuple(LayerConfig(window, len(local) if window else 0) for window in windows),
        rotaries=(table, *local_tables),
        attention_scale=gemma.number("query_pre_attn_scalar", head_size) ** -0.5,
        norm_epsilon=settings.number("rms_norm_eps"),
        activation=_ACTIVATIONS[settings.choice(activation, _ACTIVATIONS, default_activation)],
        embedding_scale=hidden**0.5 if architecture.scales_embedding else 1.0,
        attention_cap=gemma.number("attn_logit_softcapping", None),
        logit_cap=gemma.number("final_logit_softcapping", None),
    )
    return Description(config, context, replace(config, rotaries=(long_table, *local_tables)) if long_table else None)


def expectations(architecture: Architecture, settings: Settings) -> Expectations:
    biased = {"query", "key", "value"} if architecture.has_qkv_bias else set()
    if not architecture.has_qkv_bias and settings.flag("attention_bias", False):
        biased = {"query", "key", "value", "output"}
    if settings.flag("mlp_bias", False):
        biased |= {"gate", "up", "down"}
    return Expectations(architecture, "transformers", settings.flag("tie_word_embeddings", False), frozenset(biased))


def _windows(architecture: Architecture, settings: Settings, layers: int) -> list[int | None]:
    """Each layer's sliding window."""
    rule = architecture.windows
    if rule == "later" and not settings.flag("use_sliding_window", False):
        rule = "none"
    if "layer_types" in settings:
        kinds = settings.list_of(str, "layer_types", layers)
        if unknown := set(kinds) - {_FULL, *[_SLIDING] * (rule != "none")}:
            raise settings.error("layer_types", f"has {min(unknown)!r}, which is not supported for this model")
        return [settings.size("sliding_window") if kind == _SLIDING else None for kind in kinds]
    if rule == "none" or "sliding_window" not in settings:
        return [None] * layers
    window = settings.size("sliding_window")
    if rule == "pattern":
        period = settings.size("sliding_window_pattern", WINDOW_PERIOD)
        return [window if (index + 1) % period else None for index in range(layers)]
    first = settings.size("max_window_layers", 28, least=0) if rule == "later" else 0
    return [window if index >= first else None for index in range(layers)]


def _rope_parameters(architecture: Architecture, settings: Settings) -> list[Settings]:
    """The parameters of each rotary table. The sliding layers' own, if they have one, comes second."""
    shared = {"rope_theta": settings.number("rope_theta")}
    shared |= {"partial_rotary_factor": settings.number("partial_rotary_factor", None) or 1.0}
    old, new = settings.section("rope_scaling"), settings.section("rope_parameters")
    if architecture.windows != "pattern":
        return [(old if old.values else new).with_defaults(shared)]
    full, sliding = new.section(_FULL), new.section(_SLIDING)
    new.refuse_unread()
    local = shared | {"rope_theta": settings.number("rope_local_base_freq", LOCAL_ROPE_BASE)}
    sliding = sliding.with_defaults(local)
    sliding.expect("long_factor")
    return [(old.with_defaults(full.values) if old.values else full).with_defaults(shared), sliding]


def _rotary(
    architecture: Architecture, settings: Settings, rope: Settings, head_size: int
) -> tuple[Rotary, Rotary | None, int]:
    """A rotary table, LongRoPE's second table if there is one, and the context that the first was trained for."""
    aliases = architecture.rope_aliases
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", dict.fromkeys([*_SCALINGS, *aliases]), "default")
    if not architecture.has_partial_rotary:
        rope.expect("partial_rotary_factor", 1)
    base, dimensions = rope.number("rope_theta"), int(head_size * min(rope.number("partial_rotary_factor", 1), 2))
    frequencies, context = rotary.unscaled(base, dimensions), settings.size("max_position_embeddings")
    original = settings.size("original_max_position_embeddings", rope.size("original_max_position_embeddings", context))
    long_table = None
    match aliases.get(kind, kind):
        case "linear":
            table = rotary.table(frequencies, rope.number("factor"))
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            table = rotary.table(rotary.llama3(frequencies, rope.number("factor"), original, low, high))
        case "yarn":
            factor = rope.number("factor", context / original)
            ramp = rope.number("beta_fast", 32), rope.number("beta_slow", 1), rope.flag("truncate", True)
            scaled = rotary.yarn(base, dimensions, factor, original, *ramp)
            table = rotary.table(scaled, magnitude=_yarn_magnitude(rope, factor))
        case "longrope":
            usual = rotary.longrope_magnitude(rope.number("factor", context / original), original)
            magnitude, context = rope.number("attention_factor", usual), original
            table = rotary.table(frequencies, rope.numbers("short_factor", len(frequencies)), magnitude)
            long_table = rotary.table(frequencies, rope.numbers("long_factor", len(frequencies)), magnitude)
        case _:
            table = rotary.table(frequencies)
    rope.refuse_unread("type", "finetuned")
    return table, long_table, context


def _yarn_magnitude(rope: Settings, factor: float) -> float:
    above, below = rope.number("mscale", None), rope.number("mscale_all_dim", None)
    usual = rotary.yarn_magnitude(factor)
    if above and below:
        usual = rotary.yarn_magnitude(factor, above) / rotary.yarn_magnitude(factor, below)
    return rope.number("attention_factor", usual)
