"""`tilework.llm` beside transformers: a trained model, and a small seeded one of each architecture and scaling."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from language_models import LLAMA, TEXTS, write_folder, write_gguf
from tilework import llm
from tilework.graph.distance import distance
from tilework.llm.files.sources import open_files

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, PROMPT = np.random.default_rng(0).integers(0, 320, 40).tolist(), 37
BASE = LLAMA | {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1}
ORIGINAL = {"original_max_position_embeddings": 50}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LONGROPE = {"rope_type": "longrope", "short_factor": [1 + i / 8 for i in range(12)], "long_factor": [*range(2, 14)]}
PHI3 = {"model_type": "phi3", "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "sliding_window": 20}
GEMMA3 = {"model_type": "gemma3_text", "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 9}
GEMMA3 |= {"sliding_window_pattern": 2, "rope_local_base_freq": 60.0, "final_logit_softcapping": 3.0}
# As transformers 4 writes them
CONFIGS = {
    "llama 3": {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 9},
    "qwen2 with yarn": {"model_type": "qwen2", "rope_scaling": YARN},
    "qwen3": {"model_type": "qwen3", "head_dim": 48},
    "gemma3 with linear scaling": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3 with short factors": PHI3 | ORIGINAL,
    "phi3 with long factors": PHI3 | {"original_max_position_embeddings": 30},
}
# What a GGUF file cannot say
FOLDER_ONLY = {
    "qwen2 with later windows": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9}
    | {"max_window_layers": 1, "rope_scaling": YARN | {"beta_fast": 4.0, "truncate": False, "attention_factor": 1.3}},
    "gemma3 with its own scale": GEMMA3 | {"query_pre_attn_scalar": 20},
}


def seeded_network(config):
    """Every parameter is random, since norms start as ones and biases as zeros, which would hide a mistake."""
    torch.manual_seed(0)
    made = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    network = transformers.AutoModelForCausalLM.from_config(made, attn_implementation="eager").eval()
    for parameter in network.parameters():
        parameter.data = parameter.data * (parameter.ndim == 1) + 0.2 * torch.randn(parameter.shape)
    return network


def assert_logits(path, expected):
    sequence = llm.load(path, context=len(TOKENS)).sequence()
    found = [sequence.feed(TOKENS[:PROMPT]), *(sequence.feed([token]) for token in TOKENS[PROMPT:])]
    assert distance(np.array(found), expected) < 2e-5


@pytest.mark.parametrize("name", CONFIGS | FOLDER_ONLY)
@torch.no_grad()
def test_an_architecture_agrees_with_transformers(name, tmp_path):
    config = BASE | (CONFIGS | FOLDER_ONLY)[name]
    network = seeded_network(config)
    expected = network(torch.tensor([TOKENS])).logits[0, PROMPT - 1 :].numpy()
    network.save_pretrained(tmp_path, max_shard_size="150kB")
    assert_logits(tmp_path, expected)
    if name in CONFIGS:
        tensors = {key: x for file in tmp_path.glob("*.safetensors") for key, x in load_file(file).items()}
        assert_logits(write_gguf(tmp_path / "model.gguf", config, tensors), expected)
    as_saved = open_files(tmp_path).describe()
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert open_files(tmp_path).describe() == as_saved


def test_each_choice_of_weights_is_its_own_model(tmp_path):
    exact, *rounded = (llm.load(write_folder(tmp_path), x).sequence().feed(TOKENS) for x in (None, "int8", "int4"))
    assert 1e-3 < distance(rounded[0], exact) < 0.05 < distance(rounded[1], exact) < 0.5


@torch.no_grad()
def test_a_trained_model_chats_as_in_transformers():
    network = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    # This class follows tokenizer.json. The one that AutoTokenizer picks leaves out its step that splits digits.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
    model, messages = llm.load(SMOLLM2), []
    for question in "What is the capital of France?", "Write a long poem about it.":
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        generation = model.chat(messages, max_tokens=48)
        messages.append({"role": "assistant", "content": "".join(generation)})
        # One pass over the reply gives the greedy choice at each of its positions.
        logits = network(torch.tensor([prompt + generation.tokens])).logits[0, len(prompt) - 1 : -1]
        assert generation.tokens == logits.argmax(-1).tolist()
        assert messages[-1]["content"] == tokenizer.decode(generation.tokens, skip_special_tokens=True)
    assert "Paris" in messages[1]["content"]
    assert [model.encode(text) for text in TEXTS] == tokenizer(TEXTS)["input_ids"]
