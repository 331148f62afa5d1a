"""Packages that were written for ONNX Runtime run unchanged, and give what they give with it."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers import io_binding_helper

import tasks
import tilework as tw
import tilework.compat.onnxruntime
import zoo
from fault_cases import build
from runtime_checks import python
from tilework.compat.onnxruntime.transformers.io_binding_helper import TypeHelper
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
READ = """
import sys, numpy
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

page = Image.new("RGB", (480, 160), "white")
for at, line in enumerate(sys.argv[2:]):
    ImageDraw.Draw(page).text((20, 25 + 60 * at), line, "black", ImageFont.load_default(32))
found = RapidOCR()(numpy.array(page))
assert found.txts == tuple(sys.argv[2:]), found.txts
numpy.save(sys.argv[1], numpy.column_stack([found.scores, found.boxes.reshape(-1, 8)]))
"""
LISTEN = """
import sys, numpy, torch
from silero_vad import get_speech_timestamps, load_silero_vad

model, audio = load_silero_vad(onnx=True), torch.from_numpy(numpy.load(sys.argv[2]))
spans = [[each["start"], each["end"]] for each in get_speech_timestamps(audio, model)]
chances = [model.audio_forward(audio[::step], 16000 // step)[0] for step in (1, 2)]
numpy.save(sys.argv[1], numpy.concatenate([spans[0][:1], spans[-1][1:], [len(spans)], *chances]))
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


def test_rapidocr_reads_a_page(tmp_path):
    lines = "One import was changed", "Nothing else was in 2026"
    expected = result(READ, tmp_path, *lines)
    np.testing.assert_allclose(result(INSTALL + READ, tmp_path, *lines), expected, rtol=0, atol=1e-4)
    assert len(list(tmp_path.glob("cache/*.plan"))) >= 3


def test_silero_vad_finds_speech_between_silences(tmp_path):
    hf_hub_download("rhasspy/piper-voices", f"{tasks.VOICE}.json")
    speech = result(SPEAK, tmp_path, hf_hub_download("rhasspy/piper-voices", tasks.VOICE))
    resampled = np.interp(np.arange(0, len(speech), 22050 / 16000), np.arange(len(speech)), speech)
    np.save(audio := tmp_path / "audio.npy", np.pad(resampled, 16000).astype(np.float32))
    expected = result(LISTEN, tmp_path, audio)
    np.testing.assert_allclose(expected[:2], [16000, 16000 + len(resampled)], rtol=0, atol=6000)
    np.testing.assert_allclose(result(INSTALL + LISTEN, tmp_path, audio), expected, rtol=0, atol=1e-4)
    assert list(tmp_path.glob("cache/*.plan"))


def test_onnx_asr_imports():
    script = "import onnx_asr.models.whisper as whisper; print(whisper.OrtValue.__module__)"
    assert python("-m", tilework.compat.onnxruntime.__name__, "-c", script).stdout.startswith("tilework.")


def test_the_type_helper_agrees_with_onnx_runtimes():
    def answer(helper, method, given):
        try:
            return getattr(helper, method)(given)
        except ValueError:
            return "refused"

    names = [f"tensor({name.lower()})" for name in onnx.TensorProto.DataType.keys()] + ["seq(tensor(float))"]  # noqa: SIM118
    newer = [f"tensor({name})" for name in ("float8e8m0", "uint2", "int2")]  # ONNX Runtime's helper lacks these
    cases = [
        (f"ort_type_to_{to}_type", name) for to in ("numpy", "torch", "onnx") for name in names if name not in newer
    ]
    cases += [("numpy_type_to_torch_type", each) for each in (bool, np.uint16, np.float16, np.float64)]
    cases += [("torch_type_to_numpy_type", each) for each in (torch.bool, torch.int64, torch.bfloat16, torch.qint8)]
    assert [each for each in cases if answer(TypeHelper, *each) != answer(io_binding_helper.TypeHelper, *each)] == []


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
