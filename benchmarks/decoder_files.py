"""Writes the GGUF files that language models are timed on: SmolLM2-135M, and a seeded Llama of 1.07 billion weights."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import zoo

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LAYER_PARTS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "output")},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def read_json(file: str) -> Any:
    from huggingface_hub import hf_hub_download

    return json.loads(Path(hf_hub_download(REPO, file)).read_text())


def torch_model() -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32)


def trained_tensors(config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    state = {name: value.numpy() for name, value in torch_model().model.state_dict().items()}
    yield "token_embd", state["embed_tokens.weight"]
    yield "output_norm", state["norm.weight"]
    for layer in range(config["num_hidden_layers"]):
        for part, source in LAYER_PARTS.items():
            weight = state[f"layers.{layer}.{source}.weight"]
            if part in ("attn_q", "attn_k"):  # GGUF's llama rotates neighbours, where transformers rotates halves
                weight = weight.reshape(-1, 2, 32, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            yield f"blk.{layer}.{part}", weight


def seeded_tensors(config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    width, inner, shared = config["hidden_size"], config["intermediate_size"], 64 * config["num_key_value_heads"]
    rows = {"attn_k": shared, "attn_v": shared, "ffn_gate": inner, "ffn_up": inner}
    rng, ones = np.random.default_rng(0), np.ones(width, np.float32)
    yield "token_embd", rng.standard_normal((config["vocab_size"], width), np.float32)
    yield "output_norm", ones / width**0.5
    for layer in range(config["num_hidden_layers"]):
        for part in LAYER_PARTS:
            shape = rows.get(part, width), inner if part == "ffn_down" else width
            weight = ones if "norm" in part else rng.standard_normal(shape, np.float32) / shape[1] ** 0.5
            yield f"blk.{layer}.{part}", weight


def write_float16(family: str, path: Path) -> None:
    import gguf

    config, tokenizer = read_json("config.json"), read_json("tokenizer.json")
    if family == "seeded1b":
        config |= ONE_BILLION | {"num_key_value_heads": 8}
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(64)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary, special = tokenizer["model"]["vocab"], {each["id"] for each in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if at in special else gguf.TokenType.NORMAL for at in range(len(vocabulary))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(kinds)
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json("tokenizer_config.json")["chat_template"])
    for name, weight in (seeded_tensors if family == "seeded1b" else trained_tensors)(config):
        writer.add_tensor(f"{name}.weight", weight.astype(np.float16 if weight.ndim > 1 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def model_path(name: str) -> Path:
    """`name` is a family and a type of llama.cpp's, such as smollm2-q5_k_m."""
    path, (family, kind) = zoo.CACHE / f"{name}.gguf", name.split("-")
    if not path.exists():
        zoo.CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        if kind == "f16":
            write_float16(family, unfinished)
        else:
            import llama_cpp

            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
            if llama_cpp.llama_model_quantize(bytes(model_path(f"{family}-f16")), bytes(unfinished), options):
                raise RuntimeError(f"llama.cpp cannot write {name}")
        unfinished.rename(path)
    return path
