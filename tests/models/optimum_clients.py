"""A user's program for optimum and sentence-transformers. It knows nothing of Tilework.

python optimum_clients.py export FOLDER
python optimum_clients.py run FOLDER RESULTS.npz
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction, ORTModelForSeq2SeqLM
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# T5's two decoders are merged under an If, as `optimum-cli export` does and most published ones are.
MODELS = {
    "minilm": (ORTModelForFeatureExtraction, MINILM, {}),
    "distilgpt2": (ORTModelForCausalLM, "distilbert/distilgpt2", {}),
    "t5": (ORTModelForSeq2SeqLM, "google-t5/t5-small", {"use_merged": True}),
}
TEXTS = ["translate English to German: The house is small.", "A compiler turns a program into"]


def export(folder):
    for name, (kind, source, options) in MODELS.items():
        kind.from_pretrained(source, export=True, **options).save_pretrained(folder / name)
        AutoTokenizer.from_pretrained(source).save_pretrained(folder / name)


def results_of(name, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left" if name == "distilgpt2" else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, return_tensors="pt", padding=True)
    for binding in ("unbound", "bound"):
        model = MODELS[name][0].from_pretrained(folder, use_io_binding=binding == "bound")
        assert model.use_io_binding == (binding == "bound")
        if name == "minilm":
            yield f"{name} {binding} features", model(**batch).last_hidden_state
            continue
        for beams in (1, 3):
            options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": tokenizer.pad_token_id}
            found = model.generate(**batch, num_beams=beams, max_new_tokens=8, do_sample=False, **options)
            yield f"{name} {binding} {beams} tokens", found.sequences
            yield f"{name} {binding} {beams} logits", torch.stack(found.logits)


def run(folder, destination):
    results = {key: x.numpy() for name in MODELS for key, x in results_of(name, folder / name)}
    results["sentences"] = SentenceTransformer(str(folder / "minilm"), backend="onnx").encode(TEXTS * 2, batch_size=3)
    np.savez(destination, engine=onnxruntime.__name__, **results)


if __name__ == "__main__":
    {"export": export, "run": run}[sys.argv[1]](*map(Path, sys.argv[2:]))
