"""Writes small language models, as transformers saves them and as llama.cpp's converter does."""

import functools
import json
import math
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXTS = [
    "It's 1234567 o'clock, and THEY'RE late: 3.14 + 2 = 5.14!",
    "  two  spaces,\ttabs\t\tand\r\nlines\n\n\n" + " " * 21 + "def f(x):\n        return x/2  \n",
    "Übergrößenträger, façade, naïve, Đà Nẵng, İstanbul",
    "Съешь же ещё этих мягких французских булок. Ξεσκεπάζω την ψυχοφθόρα βδελυγμία.",
    "我能吞下玻璃而不伤身体。私はガラスを食べられます。나는 유리를 먹을 수 있어요.",
    "أنا قادر على أكل الزجاج ١٢٣ אני יכול לאכול זכוכית",
    "मैं काँच खा सकता हूँ। ฉันกินกระจกได้ நான் கண்ணாடி சாப்பிடுவேன் ሰማይ አይታረስ",
    "👩‍👩‍👧 🦙🇳🇴 𝔘𝔫𝔦 ½ ² \x00\x7f \u00a0\u3000 end",  # noqa: RUF001
    " ",
    "",
]
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 200,
    "rms_norm_eps": 2**-16,
    "rope_theta": 500.0,
    "eos_token_id": 2,
}


@functools.cache
def small_tokenizer() -> Tokenizer:
    """A byte-level BPE like SmolLM2's."""
    tokenizer, to_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": SPECIAL_TOKENS, "initial_alphabet": to_bytes.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=LLAMA["vocab_size"], **options))
    return tokenizer


def llama_tensors() -> dict[str, np.ndarray]:
    """Seeded weights for `LLAMA`."""
    layer = {"input_layernorm": (64,), "post_attention_layernorm": (64,), "mlp.down_proj": (64, 96)}
    layer |= {f"self_attn.{name}_proj": (rows, 64) for name, rows in {"q": 64, "k": 32, "v": 32, "o": 64}.items()}
    layer |= {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64)}
    shapes = {"model.embed_tokens": (320, 64), "model.norm": (64,), "lm_head": (320, 64)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": (rng.normal(0, 0.2, shape) + (len(shape) == 1)).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_folder(folder: Path, config: dict = LLAMA, tensors: dict | None = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors or llama_tensors(), folder / "model.safetensors")
    small_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}))
    return folder


def byte_level_metadata(tokenizer: Tokenizer, pre: str) -> dict:
    """A tokenizer as GGUF metadata."""
    saved, vocabulary = json.loads(tokenizer.to_str()), tokenizer.get_vocab()
    kinds = {x["id"]: "CONTROL" if x["special"] else "USER_DEFINED" for x in saved["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [gguf.TokenType[kinds.get(at, "NORMAL")].value for at in range(len(vocabulary))],
        "tokenizer.ggml.merges": [x if isinstance(x, str) else " ".join(x) for x in saved["model"]["merges"]],
    }


def write_gguf(
    path: Path,
    config: dict = LLAMA,
    tensors: dict | None = None,
    matrix_type: str = "F32",
    metadata: dict | None = None,
    **splitting,
) -> Path:
    """Convert a model whose `config` is as transformers 4 writes it. A None in `metadata` removes that setting."""
    kind, tensors = config["model_type"], tensors or llama_tensors()
    name = {"mistral": "llama", "gemma3_text": "gemma3"}.get(kind, kind)
    settings, rope_tensors = _converted_settings(config)
    values = {f"{name}.{key}": value for key, value in settings.items()}
    values |= byte_level_metadata(small_tokenizer(), "smollm")
    values |= {"tokenizer.ggml.eos_token_id": 2, "tokenizer.chat_template": TEMPLATE} | (metadata or {})
    writer = gguf.GGUFWriter(path, values.pop("general.architecture", name), **splitting)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in values.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key, value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config["num_hidden_layers"])
    for key, tensor in tensors.items():
        if name == "llama" and ("q_proj" in key or "k_proj" in key):
            heads = config["num_attention_heads" if "q_proj" in key else "num_key_value_heads"]
            tensor = np.stack(np.split(tensor.reshape(heads, -1, *tensor.shape[1:]), 2, 1), 2).reshape(tensor.shape)
        if name == "gemma3" and key.endswith("norm.weight"):
            tensor = tensor + 1
        stored = gguf.GGMLQuantizationType[matrix_type if tensor.ndim == 2 else "F32"]
        target = names.get_name(key, (".weight", ".bias")) or key
        writer.add_tensor(target, gguf.quantize(tensor, stored), raw_dtype=stored)
    for key, factors in rope_tensors.items():
        writer.add_tensor(f"{key}.weight", np.float32(factors))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _converted_settings(config: dict) -> tuple[dict, dict]:
    """The settings under the architecture's name, and the tensors that scale rotary positions."""
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope, tensors = config.get("rope_scaling") or {}, {}
    settings = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "attention.sliding_window_pattern": config.get("sliding_window_pattern"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "rope.freq_base": config["rope_theta"],
        "rope.freq_base_swa": config.get("rope_local_base_freq"),
        "rope.dimension_count": int(head_size * config.get("partial_rotary_factor", 1)),
    }
    original = config.get("original_max_position_embeddings", rope.get("original_max_position_embeddings"))
    if (kind := rope.get("rope_type")) in ("linear", "yarn"):
        scaling = {"type": kind, "factor": rope["factor"], "original_context_length": original}
        settings |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
    elif kind == "llama3":
        wavelengths = 2 * np.pi * config["rope_theta"] ** np.linspace(0, 1, head_size // 2, endpoint=False)
        band = [rope["low_freq_factor"], rope["high_freq_factor"]]
        tensors["rope_freqs"] = 1 / np.interp(original / wavelengths, band, [1 / rope["factor"], 1])
    elif kind == "longrope":
        magnitude = math.sqrt(math.log(config["max_position_embeddings"]) / math.log(original))
        settings |= {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": magnitude}
        tensors = {"rope_factors_short": rope["short_factor"], "rope_factors_long": rope["long_factor"]}
    return settings, tensors
