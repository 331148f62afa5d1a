#!/usr/bin/env python3
"""Models with caches, changing shapes and data-dependent sizes, each with a task that is timed beside ONNX Runtime.

    python benchmarks/tasks.py [NAME ...] [--threads N]

Building the models needs the `models` extra. They are kept beside those of zoo.py.
"""

import argparse
import json
import os
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import zoo
from zoo import Feeds

Run = Callable[[Feeds], list[np.ndarray]]
PROMPT = [32, 17050, 4962, 257, 8776, 3127, 656, 4572]  # eight tokens of GPT-2
TRANSCRIBE = [50258, 50259, 50359, 50363]  # Whisper's start, English, transcribe, no timestamps
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "ɐ kəmpˈaɪlɚ tˈɜːnz ɐ tɹˈeɪnd nˈɛtwɜːk ˌɪntʊ məʃˈiːn kˈoʊd."  # noqa: RUF001


@dataclass(frozen=True)
class Task:
    build: Callable[[Path], None]
    perform: Callable[[Run], list[np.ndarray]]  # gives everything that is to be compared


def export(
    module: Any, example: dict[str, Any], axes: dict[str, dict[int, str]], outputs: list[str], path: Path
) -> None:
    import torch

    options = {"input_names": list(example), "output_names": outputs, "opset_version": 18}
    with torch.no_grad():
        torch.onnx.export(module.eval(), tuple(example.values()), path, dynamic_axes=axes, dynamo=False, **options)


def gpt2(path: Path) -> None:
    """Its linear layers are written as MatMul, which is what the 4-bit quantizer takes."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache
    from transformers.pytorch_utils import Conv1D

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    for layer in model.modules():
        if isinstance(layer, Conv1D):
            layer.forward = lambda x, own=layer: x @ own.weight + own.bias

    class WithCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = model

        def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
            ids, mask, positions, *past = inputs
            held = DynamicCache()
            for at in range(len(past) // 2):
                held.update(past[2 * at], past[2 * at + 1], at)
            logits = self.inner(ids, past_key_values=held, attention_mask=mask, position_ids=positions).logits
            return [logits, *(x for layer in held.layers for x in (layer.keys, layer.values))]

    example = {name: torch.from_numpy(x) for name, x in gpt2_feeds([1, 2, 3], gpt2_past(5)).items()}
    axes = {name: {2: "past"} if name.startswith("past") else {1: "length"} for name in example}
    outputs = ["logits", *(f"present.{at}" for at in range(12))]
    export(WithCache(), example, axes | {"attention_mask": {1: "total"}}, outputs, path)


def gpt2_in_four_bits(path: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(model_path("distilgpt2")), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def gpt2_past(length: int) -> list[np.ndarray]:
    return [np.zeros((1, 12, length, 64), np.float32) for _ in range(12)]


def gpt2_feeds(tokens: list[int], past: list[np.ndarray]) -> Feeds:
    start, end = past[0].shape[2], past[0].shape[2] + len(tokens)
    feeds = {"input_ids": [tokens], "attention_mask": [[1] * end], "position_ids": [range(start, end)]}
    return {name: np.array(x, np.int64) for name, x in feeds.items()} | {f"past.{at}": x for at, x in enumerate(past)}


def generate(run: Run) -> list[np.ndarray]:
    """32 greedy tokens."""
    tokens, past, scores = PROMPT, gpt2_past(0), []
    for _ in range(32):
        logits, *past = run(gpt2_feeds(tokens, past))
        tokens = [int(logits[0, -1].argmax())]
        scores.append(logits[0, -1])
    return [np.stack(scores), np.argmax(scores, 1), *past]


def whisper_decoder(path: Path) -> None:
    import torch
    from transformers import WhisperForConditionalGeneration

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            states = self.inner.model.decoder(inputs[0], torch.ones_like(inputs[0]), inputs[1], use_cache=False)
            return self.inner.proj_out(states.last_hidden_state)

    example = {"input_ids": torch.tensor([TRANSCRIBE]), "encoded": torch.from_numpy(encoded_audio())}
    export(Decoder(), example, {"input_ids": {1: "length"}}, ["logits"], path)


@cache
def encoded_audio() -> np.ndarray:
    return np.random.default_rng(0).normal(0, 1, (1, 1500, 384)).astype(np.float32)


def transcribe(run: Run) -> list[np.ndarray]:
    """8 greedy tokens, with no cache."""
    tokens = list(TRANSCRIBE)
    for _ in range(8):
        (logits,) = run({"input_ids": np.array([tokens], np.int64), "encoded": encoded_audio()})
        tokens.append(int(logits[0, -1].argmax()))
    return [logits, np.array(tokens)]


def detr(path: Path) -> None:
    """The published weights name the layers of timm's ResNet. They are renamed for the one in transformers."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    weights = {}
    for name, value in load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors")).items():
        if "conv_encoder" in name:
            name = re.sub(r"model\.(conv|bn)1", r"model.embedder.embedder.\1", name)
            name = re.sub(r"layer(\d)\.", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.", name)
            name = re.sub(r"\.(conv|bn)(\d)", lambda found: f".layer.{int(found[2]) - 1}.{found[1]}", name)
            name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
            name = name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")
        weights[name] = value
    with tempfile.TemporaryDirectory() as folder:
        DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91).save_pretrained(folder)
        save_file(weights, Path(folder, "model.safetensors"))
        model, loading = DetrForObjectDetection.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"], loading

    class Detector(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = model

        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            found = self.inner(inputs[0])
            return found.logits, found.pred_boxes

    example = {"pixels": torch.from_numpy(picture(160, 200))}
    export(Detector(), example, {"pixels": {2: "height", 3: "width"}}, ["logits", "boxes"], path)


@cache
def picture(height: int, width: int) -> np.ndarray:
    from skimage import transform

    return transform.resize(zoo.photo()["input"], (1, 3, height, width)).astype(np.float32)


def detect(run: Run) -> list[np.ndarray]:
    """Two sizes of image."""
    return [x for size in ((480, 640), (333, 500)) for x in run({"pixels": picture(*size)})]


@cache
def phoneme_ids() -> list[int]:
    from huggingface_hub import hf_hub_download

    settings = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")).read_text(encoding="utf-8"))
    return [settings["phoneme_id_map"][each][0] for each in "_".join(f"^{PHONEMES}$")]


def speak(run: Run) -> list[np.ndarray]:
    """A sentence and its first third, with both noise scales at zero."""
    scales, whole = np.array([0, 1, 0], np.float32), phoneme_ids()
    sentences = [np.array([ids], np.int64) for ids in (whole, whole[: len(whole) // 3])]
    return [run({"input": ids, "input_lengths": np.array([ids.size]), "scales": scales})[0] for ids in sentences]


TASKS = {
    "distilgpt2": Task(gpt2, generate),
    "distilgpt2-int4": Task(gpt2_in_four_bits, generate),
    "whisper-decoder": Task(whisper_decoder, transcribe),
    "detr": Task(detr, detect),
    "piper": Task(partial(zoo.download, "rhasspy/piper-voices", VOICE), speak),
}


def model_path(name: str) -> Path:
    return zoo.built_once(name, TASKS[name].build)


def main() -> None:
    import tilework
    from tilework.cli.bench.engines import load_onnxruntime, tilework_runner
    from tilework.graph.distance import distance

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(TASKS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"{'model':18}{'Tilework':>12}{'ONNX Runtime':>14}{'ratio':>8}{'distance':>10}")
    for name in options.names:
        path, perform = model_path(name), TASKS[name].perform
        engines = (
            tilework_runner(tilework.compile(path, threads=options.threads)),
            load_onnxruntime(path, options.threads),
        )
        error = max(map(distance, *map(perform, engines)))
        clock = time.process_time if options.threads == 1 else time.perf_counter  # the first ignores other programs
        best = [np.inf, np.inf]
        for _ in range(options.rounds):
            for at, run in enumerate(engines):
                time.sleep(0.2)  # until the other's threads stop spinning
                start = clock()
                perform(run)
                best[at] = min(best[at], 1e3 * (clock() - start))
        print(f"{name:18}{best[0]:9.1f} ms{best[1]:11.1f} ms{best[0] / best[1]:8.2f}{error:10.1e}", flush=True)


if __name__ == "__main__":
    main()
