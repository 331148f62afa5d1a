"""Reading GGUF files and folders of safetensors, and refusing those that cannot be run right."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import tilework as tw
from language_models import LLAMA, llama_tensors, write_folder, write_gguf
from tilework import llm
from tilework.graph.block_formats import BlockWeights
from tilework.llm.checkpoint import LayerConfig
from tilework.llm.files import sources
from tilework.llm.quantizing import quantize_weights
from tilework.system.progress import silent

TENSORS = llama_tensors()
UP = "model.layers.0.mlp.up_proj.weight"
WRITERS = {"safetensors": write_folder, "gguf": write_gguf}


def read(path):
    files = sources.open_files(path)
    config = files.describe().config
    return config, files.read_weights(config)


def described(folder, **changes):
    return sources.open_files(write_folder(folder, LLAMA | changes)).describe()


def without(name):
    return {key: value for key, value in TENSORS.items() if key != name}


def test_both_formats_describe_one_model(tmp_path):
    (saved, ours), (converted, theirs) = read(write_folder(tmp_path)), read(write_gguf(tmp_path / "a.gguf"))
    assert converted == replace(saved, rotaries=(replace(saved.rotaries[0], interleaved=True),))
    assert_array_equal(ours.layers[0].up.matrix, TENSORS[UP])
    assert_array_equal(theirs.layers[0].up.matrix, TENSORS[UP])
    assert_array_equal(theirs.layers[0].key.matrix[1::2], ours.layers[0].key.matrix[16:])


def test_the_settings_of_gemma_do_not_change_another_model(tmp_path):
    config = described(tmp_path, query_pre_attn_scalar=4, attn_logit_softcapping=5, final_logit_softcapping=3).config
    assert (config.attention_scale, config.attention_cap, config.logit_cap) == (32**-0.5, None, None)


def test_a_zero_turns_a_gguf_setting_off(tmp_path):
    zeros = {"llama.rope.scaling.factor": 0.0, "llama.attention.sliding_window": 0, "llama.expert_count": 0}
    assert read(write_gguf(tmp_path / "a.gguf", metadata=zeros))[0] == read(write_gguf(tmp_path / "b.gguf"))[0]


@pytest.mark.parametrize(("name", "dtype"), [("F16", np.float16), ("BF16", ml_dtypes.bfloat16)])
def test_narrow_floats_stay_narrow_and_in_their_file(tmp_path, name, dtype):
    narrow = {key: value.astype(dtype) for key, value in TENSORS.items()}
    for path in write_folder(tmp_path, tensors=narrow), write_gguf(tmp_path / "a.gguf", matrix_type=name):
        layer = read(path)[1].layers[0]
        assert (layer.up.matrix.dtype, layer.mlp_norm.dtype) == (dtype, np.float32)
        assert layer.up.matrix.tobytes() == narrow[UP].tobytes()
        assert not layer.up.matrix.flags.writeable


def test_stacked_quantized_matrices_are_split(tmp_path):
    stacked, whole = dict(TENSORS), "model.layers.0.{}_proj.weight".format
    qkv = [stacked.pop(whole(f"self_attn.{part}")) for part in "qkv"]
    gate_up = [stacked.pop(whole(f"mlp.{part}")) for part in ("gate", "up")]
    stacked |= {whole("self_attn.qkv"): np.vstack(qkv), whole("mlp.gate_up"): np.vstack(gate_up)}
    layer = read(write_gguf(tmp_path / "a.gguf", LLAMA | {"model_type": "phi3"}, stacked, "Q5_1"))[1].layers[0]
    kind = gguf.GGMLQuantizationType.Q5_1
    for found, part in zip([layer.query, layer.key, layer.value, layer.gate, layer.up], qkv + gate_up, strict=True):
        assert_array_equal(found.matrix.dequantized(), gguf.dequantize(gguf.quantize(part, kind), kind))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_tied_head_is_the_embedding(tmp_path, kind, is_stored):
    tensors = without("lm_head.weight") | (
        {"lm_head.weight": TENSORS["model.embed_tokens.weight"]} if is_stored else {}
    )
    weights = read(WRITERS[kind](tmp_path / "a", LLAMA | {"tie_word_embeddings": True}, tensors))[1]
    assert weights.head is weights.embedding


def test_shards_are_joined(tmp_path):
    (write_folder(tmp_path) / "model.safetensors").unlink()
    save_file(without(UP), tmp_path / "a.safetensors")
    save_file({UP: TENSORS[UP]}, tmp_path / "b.safetensors")
    index, where = tmp_path / "model.safetensors.index.json", dict.fromkeys(TENSORS, "a.safetensors")
    index.write_text(json.dumps({"weight_map": where | {UP: "b.safetensors"}}))
    assert_array_equal(read(tmp_path)[1].layers[0].up.matrix, TENSORS[UP])
    for name, message in {"c.safetensors": r"cannot read .*c\.safetensors", "../b": "not in its folder"}.items():
        index.write_text(json.dumps({"weight_map": where | {UP: name}}))
        with pytest.raises(tw.ModelError, match=message):
            llm.load(tmp_path)


def test_the_parts_of_a_split_gguf_are_joined(tmp_path):
    write_gguf(tmp_path / "a.gguf", split_max_tensors=5)
    first, *_, last = sorted(tmp_path.iterdir())
    assert_array_equal(read(first)[1].layers[0].up.matrix, TENSORS[UP])
    last.unlink()
    with pytest.raises(tw.ModelError, match=f"cannot read .*{last.name}"):
        llm.load(first)
    with pytest.raises(tw.ModelError, match="one of 3 parts"):
        llm.load(first.rename(tmp_path / "a.gguf"))


def test_a_model_that_also_sees_pictures_gives_its_text_model(tmp_path):
    layer = {"pre_feedforward_layernorm": 64, "post_feedforward_layernorm": 64, "self_attn.q_norm": 32}
    layer |= {"self_attn.k_norm": 32}
    text = without("lm_head.weight") | {f"model.layers.0.{x}.weight": np.zeros(n, np.float32) for x, n in layer.items()}
    tensors = {f"language_model.{name}": each for name, each in text.items()} | {"vision_tower.x": np.ones(3, np.int8)}
    config, weights = read(
        write_folder(tmp_path, {"model_type": "gemma3", "text_config": LLAMA | {"head_dim": 32}}, tensors)
    )
    assert (config.layers, config.embedding_scale) == ((LayerConfig(4096, 1),), 8)
    assert weights.layers[0].key_norm.tolist() == [1] * 32


def test_the_context_chooses_the_factors_of_longrope(tmp_path):
    rope = {"type": "su", "short_factor": [2] * 16, "long_factor": [4] * 16}
    found = described(tmp_path, model_type="phi3", original_max_position_embeddings=50, rope_scaling=rope)
    assert found.default_context == 50
    assert [found.config_for(context).rotaries[0].frequencies[0] for context in (50, 51)] == [0.5, 0.25]
    assert type(found).from_bytes(found.to_bytes()) == found


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type = 'mamba' is not supported; these are: llama, mistral"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config = .*awq"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type = 'dynamic'"),
        ({"rope_parameters": {"mrope_section": [8, 8]}}, "rope_parameters.mrope_section"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"layer_types": ["chunked_attention"]}, "layer_types has 'chunked_attention'"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights = 'tuned.safetensors'"),
        ({"hidden_size": "64"}, "hidden_size must be an integer"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number"),
        ({"num_key_value_heads": 3}, "2 query heads cannot share 3"),
        ({"num_hidden_layers": 10**9}, "1000000000 layers"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
    ],
)
def test_a_setting_of_a_folder_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(tw.ModelError, match=message):
        llm.load(write_folder(tmp_path, LLAMA | changes))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv7"}, "general.architecture = 'rwkv7' is not supported"),
        ({"general.type": "adapter"}, "general.type = 'adapter'"),
        ({"llama.expert_count": 8}, "llama.expert_count = 8"),
        ({"llama.attention.clamp_kqv": 8.0}, "llama.attention.clamp_kqv = 8.0 is not supported"),
        ({"llama.rope.scaling.type": "novel"}, "llama.rope.scaling.type = 'novel'"),
        ({"llama.rope.scaling.type": "longrope"}, "rope_factors_short.weight is missing"),
        ({"llama.attention.head_count_kv": [1, 2]}, "head_count_kv must be an integer"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
    ],
)
def test_a_setting_of_a_gguf_file_is_refused_by_name(tmp_path, metadata, message):
    with pytest.raises(tw.ModelError, match=message):
        llm.load(write_gguf(tmp_path / "a.gguf", metadata=metadata))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (without(UP), r"(up_proj|ffn_up)\.weight is missing"),
        (TENSORS | {UP: TENSORS[UP][:90]}, r"has shape \(90, 64\), but the model needs \(96, 64\)"),
        (TENSORS | {"extra.weight": TENSORS[UP]}, r"extra\.weight has no place"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, kind, tensors, message):
    with pytest.raises(tw.ModelError, match=message):
        llm.load(WRITERS[kind](tmp_path / "a", LLAMA, tensors))


def test_a_tensor_of_an_unsupported_type_is_named(tmp_path):
    with pytest.raises(tw.ModelError, match=r"up_proj\.weight is of type I8"):
        llm.load(write_folder(tmp_path, tensors=TENSORS | {UP: TENSORS[UP].astype(np.int8)}))


@pytest.mark.parametrize(
    ("at", "value", "message"),
    [
        (20, struct.pack("<I", gguf.GGMLQuantizationType.Q2_K), "has the format Q2_K, which is not supported"),
        (20, struct.pack("<I", 999), "has the format number 999"),
        (20, struct.pack("<I", gguf.GGMLQuantizationType.Q4_K), r"cannot have shape \[96, 64\] in Q4_K"),
        (24, struct.pack("<Q", 1 << 30), "lies outside the file"),
        (24, struct.pack("<Q", 2**64 - 32), "lies outside the file"),
        (4, struct.pack("<Q", 1 << 40), "lies outside the file"),
    ],
)
def test_a_damaged_entry_of_a_gguf_file_is_named(tmp_path, at, value, message):
    """After a tensor's name come its rank, its two sizes, its type and its offset."""
    path, name = write_gguf(tmp_path / "a.gguf"), b"blk.0.ffn_up.weight"
    before, _, after = path.read_bytes().partition(name)
    path.write_bytes(before + name + after[:at] + value + after[at + len(value) :])
    with pytest.raises(tw.ModelError, match=f"blk.0.ffn_up.weight {message}"):
        llm.load(path)


def test_a_count_past_the_end_of_a_gguf_file_is_not_followed(tmp_path):
    path, name = write_gguf(tmp_path / "a.gguf"), b"tokenizer.ggml.token_type"
    before, _, after = path.read_bytes().partition(name)
    path.write_bytes(before + name + after[:8] + struct.pack("<Q", 1 << 60) + after[16:2000])
    with pytest.raises(tw.ModelError, match="runs past the end"):
        llm.load(path)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("length", [0, 6, 300, 50_000, -40])
def test_a_truncated_file(tmp_path, kind, length):
    path = WRITERS[kind](tmp_path / "a")
    file = path / "model.safetensors" if path.is_dir() else path
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(tw.ModelError, match=f"{file}.*(cut short|not a GGUF file)"):
        llm.load(path)


def test_int4_leaves_eight_bits_for_the_embedding_and_the_head(tmp_path):
    config, weights = read(write_folder(tmp_path, LLAMA | {"tie_word_embeddings": True}, without("lm_head.weight")))
    found = quantize_weights(weights, config, "int4", silent)
    assert found.head is found.embedding
    assert isinstance(found.layers[0].down.matrix, BlockWeights)
    assert (found.head.format.name, found.layers[0].down.matrix.format.name) == ("Q8_0", "Q4_0")


def test_a_quantized_file_is_not_quantized_again(tmp_path):
    with pytest.raises(tw.InputError, match="is quantized as Q8_0"):
        llm.load(write_gguf(tmp_path / "a.gguf", matrix_type="Q8_0"), weights="int4")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"weights": "fp8"}, "weights must"), ({"context": 0}, "context must"), ({"threads": 0}, "threads must")],
)
def test_wrong_arguments(tmp_path, arguments, message):
    with pytest.raises(tw.InputError, match=message):
        llm.load(tmp_path, **arguments)


def test_what_counts_as_a_language_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_gguf(write_folder(Path("here")) / "blob")
    Path("model").write_bytes(b"\x08\x07")
    yes = ["here", "here/blob", "gone.gguf", "owner/Model-1.5B", "owner/model/sub/file.gguf"]
    no = ["model", "gone", "gone/model.onnx", "gone/script.py", "here/gone", "./owner/model", "/owner/model", "a/b/c"]
    assert list(filter(sources.is_language_model, yes + no)) == yes


def test_a_source_that_is_no_model(tmp_path):
    for source, message in {tmp_path: "has no config.json", tmp_path / "gone.gguf": "there is no file"}.items():
        with pytest.raises(tw.ModelError, match=message):
            llm.load(source)
    with pytest.raises(tw.InputError, match="not bytes"):
        llm.load(b"GGUF")


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "find_spec", lambda name: name != "gguf")
    with pytest.raises(tw.TileworkError, match=r"need gguf.*\n.*pip install 'tilework\[llm\]'"):
        llm.load(tmp_path)
