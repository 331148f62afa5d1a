#!/usr/bin/env python3
"""The benchmark models, built once into a cache folder, and realistic inputs for each.

    python benchmarks/zoo.py [NAME ...]    build the named models (default: all) and print their paths

Building needs the `models` extra. The cache folder is $ZOO_DIR, or ~/.cache/onnx-zoo.
"""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
Feeds = dict[str, np.ndarray]
CACHE = Path(os.environ.get("ZOO_DIR", Path.home() / ".cache" / "onnx-zoo"))
PHOTOS = ("chelsea", "coffee", "astronaut", "rocket")
PROSE = (
    "A compiler turns a trained network into machine code for the processor at hand. "
    "The profiler then shows which line of which kernel takes the time, and why. "
)


@dataclass(frozen=True)
class Entry:
    build: Callable[[Path], None]
    feeds: Callable[[], Feeds]


def photo(name: str = "chelsea") -> Feeds:
    from skimage import data, transform

    pixels = transform.resize(getattr(data, name)(), (224, 224))
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"input": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}


def tokens(batch: int = 1, length: int = 128) -> Feeds:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_truncation(length)
    tokenizer.no_padding()
    ids = np.array([tokenizer.encode(PROSE[row:] + PROSE * 20).ids for row in range(batch)], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def spectrogram() -> Feeds:
    return {"input": np.random.default_rng(0).normal(0, 0.4, (1, 80, 3000)).astype(np.float32)}


def download(repo: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repo, file), path)


def export(module: Any, feeds: Feeds, path: Path) -> None:
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.inner(x)[0]

    example = (torch.from_numpy(feeds["input"]),)
    names = {"input_names": ["input"], "output_names": ["output"]}
    torch.onnx.export(FirstOutput().eval(), example, path, external_data=False, verbose=False, **names)


def photos(batch: int) -> Feeds:
    return {"input": np.concatenate([photo(PHOTOS[row % len(PHOTOS)])["input"] for row in range(batch)])}


def classifier(repo: str, path: Path, batch: int = 1) -> None:
    from transformers import AutoModelForImageClassification

    export(AutoModelForImageClassification.from_pretrained(repo), photos(batch), path)


def mobilenet_v2(path: Path) -> None:
    """The real architecture with seeded weights, its batch norms fitted to the photos."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(torch.from_numpy(photos(len(PHOTOS))["input"]))
    export(model, photo(), path)


def whisper_encoder(path: Path) -> None:
    from transformers import WhisperModel

    export(WhisperModel.from_pretrained("openai/whisper-tiny").encoder, spectrogram(), path)


def quantized(source: str, path: Path) -> None:
    """Static QDQ: uint8 activations, full-range int8 weights with a scale per channel."""
    from onnxruntime import quantization as q

    class Photos(q.CalibrationDataReader):
        remaining = iter(PHOTOS)

        def get_next(self) -> Feeds | None:
            name = next(self.remaining, None)
            return photo(name) if name else None

    types = {"activation_type": q.QuantType.QUInt8, "weight_type": q.QuantType.QInt8}
    q.quantize_static(model_path(source), path, Photos(), per_channel=True, **types)


MODELS = {
    "resnet50": Entry(partial(classifier, "microsoft/resnet-50"), photo),
    "resnet50-int8": Entry(partial(quantized, "resnet50"), photo),
    "mobilenetv2": Entry(mobilenet_v2, photo),
    "minilm": Entry(partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tokens),
    "minilm-int8": Entry(partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), tokens),
    "vit-base": Entry(partial(classifier, "google/vit-base-patch16-224"), photo),
    "whisper-encoder": Entry(whisper_encoder, spectrogram),
}
OTHER_SHAPES = {
    "resnet50-16": Entry(partial(classifier, "microsoft/resnet-50", batch=16), partial(photos, 16)),
    "minilm-1x16": Entry(MODELS["minilm"].build, partial(tokens, 1, 16)),
    "minilm-32x128": Entry(MODELS["minilm"].build, partial(tokens, 32, 128)),
}
ENTRIES = MODELS | OTHER_SHAPES


def built_once(name: str, build: Callable[[Path], None]) -> Path:
    """The path of a model in the cache folder. If it is not there yet, `build` writes it."""
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        build(unfinished := path.with_suffix(".partial.onnx"))
        unfinished.rename(path)
    return path


def model_path(name: str) -> Path:
    return built_once(name, lambda path: ENTRIES[name].build(path))


if __name__ == "__main__":
    for model in sys.argv[1:] or MODELS:
        print(model_path(model))
