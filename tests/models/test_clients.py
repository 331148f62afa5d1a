"""Packages that were written for ONNX Runtime run unchanged, and give what they give with it."""

import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download

import tasks
import tilework as tw
import tilework.compat.onnxruntime
import zoo
from fault_cases import build
from runtime_checks import python
from tilework.graph.distance import distance

INSTALL = "import tilework.compat.onnxruntime as ours; ours.install()"
SPEAK = """
import sys, numpy
from piper import PiperVoice, SynthesisConfig

voice, no_noise = PiperVoice.load(sys.argv[2]), SynthesisConfig(noise_scale=0, noise_w_scale=0)
chunks = voice.synthesize("One import was changed. Nothing else was.", no_noise)
numpy.save(sys.argv[1], numpy.concatenate([chunk.audio_float_array for chunk in chunks]))
"""
EMBED = """
import sys, numpy
from fastembed import TextEmbedding

name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A short one.", "A second text, which is longer.", "é"] * 2
model = TextEmbedding(name, sys.argv[2], specific_model_path=sys.argv[2], local_files_only=True, lazy_load=True)
numpy.save(sys.argv[1], list(model.embed(texts, batch_size=2, parallel=int(sys.argv[3]) or None)))
"""


def result(script, folder, *arguments):
    python("-c", script, folder / "result.npy", *arguments, TILEWORK_CACHE=str(folder / "cache"), HF_HUB_OFFLINE="1")
    return np.load(folder / "result.npy")


def test_piper_speaks(tmp_path):
    hf_hub_download("rhasspy/piper-voices", f"{tasks.VOICE}.json")
    voice = hf_hub_download("rhasspy/piper-voices", tasks.VOICE)
    expected = result(SPEAK, tmp_path, voice)
    assert len(expected) > 22050
    assert distance(result(INSTALL + SPEAK, tmp_path, voice), expected) < 1e-3
    assert list(tmp_path.glob("cache/*.plan"))


def test_fastembed_embeds_in_its_worker_processes_and_in_its_own(tmp_path):
    for name in ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "config.json"):
        (tmp_path / name.removeprefix("onnx/")).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))
    expected = result(EMBED, tmp_path, tmp_path, "0")
    assert expected.shape == (6, 384)
    for workers in ("2", "0"):
        assert distance(result(INSTALL + EMBED, tmp_path, tmp_path, workers), expected) < 1e-4
        assert list(tmp_path.glob("cache/*.plan"))  # the first time, only a worker can have made it


def test_a_real_model_is_described_as_onnx_runtime_describes_it():
    path = zoo.model_path("minilm")
    theirs, ours = (each.InferenceSession(path) for each in (onnxruntime, tilework.compat.onnxruntime))
    found, expected = ([(x.name, x.type, x.shape) for x in s.get_inputs() + s.get_outputs()] for s in (ours, theirs))
    assert found == expected


@pytest.mark.parametrize(
    "change",
    [
        torch.clone,
        torch.Tensor.double,
        torch.Tensor.half,
        torch.nn.Parameter,
        lambda x: x.T.contiguous().T,
        lambda x: x.bfloat16(),
    ],
)
def test_torch_tensors_are_inputs(change):
    x, model = torch.arange(6.0).reshape(2, 3), tw.compile(build("(float[n,3] x) => (float[n,3] y) { y = Neg(x) }"))
    np.testing.assert_array_equal(model.run({"x": change(x)})["y"], -x.numpy(), strict=True)
