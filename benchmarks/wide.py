#!/usr/bin/env python3
"""Sixteen more benchmark models, of the other kinds that people deploy. Importing this adds them to the zoo.

    python benchmarks/wide.py [NAME ...] [race.py's options]      race them (default: these and the zoo's seven)

Where no repository is named, the architecture is real and the weights are seeded.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import race
import zoo


def noise(*shape: int) -> zoo.Feeds:
    return {"input": np.random.default_rng(0).normal(0, 1, shape).astype(np.float32)}


def picture(side: int, name: str = "chelsea") -> zoo.Feeds:
    from skimage import data, transform

    pixels = transform.resize(getattr(data, name)(), (side, side)) * 4 - 2
    return {"input": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}


def pictures(side: int) -> list[zoo.Feeds]:
    return [picture(side, name) for name in zoo.PHOTOS]


def padded_batch() -> zoo.Feeds:
    """Sixteen sentences of uneven length, padded to the longest, as an embedding service sends them."""
    feeds = zoo.tokens(16, 128)
    lengths = np.append(np.random.default_rng(0).integers(8, 100, 15), 128)
    mask = (np.arange(128) < lengths[:, None]).astype(np.int64)
    return feeds | {"input_ids": feeds["input_ids"] * mask, "attention_mask": mask}


def seeded(make: Callable[[], Any], samples: Callable[[], list[zoo.Feeds]], path: Path) -> None:
    """Export a module that returns a tuple, with its batch norms fitted to the samples."""
    import torch

    torch.manual_seed(0)
    model, feeds = make(), samples()
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0
            torch.nn.init.ones_(layer.weight)
    with torch.no_grad():
        model.train()(torch.from_numpy(np.concatenate([each["input"] for each in feeds])))
    zoo.export(model, feeds[0], path)


def configured(family: str, head: str, **config: object) -> Any:
    import transformers

    return getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**config))


def static_int8(source: str, samples: Callable[[], list[zoo.Feeds]], path: Path, **options: Any) -> None:
    """What ONNX Runtime's quantizer writes by default: QDQ with int8 activations."""
    import onnx
    from onnxruntime import quantization as q

    class Samples(q.CalibrationDataReader):
        remaining = iter(samples())

        def get_next(self) -> zoo.Feeds | None:
            return next(self.remaining, None)

    model = onnx.load(zoo.model_path(source))
    if model.opset_import[0].version < 13:  # the first with a scale for each channel
        model = onnx.version_converter.convert_version(model, 13)
    q.quantize_static(model, path, Samples(), per_channel=True, **options)


def dynamic_int8(source: str, path: Path, operator: str = "MatMul") -> None:
    import onnx
    from onnxruntime import quantization as q

    model = onnx.load(zoo.model_path(source))
    del model.graph.value_info[:]
    q.quantize_dynamic(model, path, per_channel=True, op_types_to_quantize=[operator])


def wide_lstm(path: Path) -> None:
    """One bidirectional layer, 512 wide, for 28 steps of one row. Its weights are uniform, as PyTorch starts them."""
    import onnx

    text = """<ir_version: 9, opset_import: ["": 17]> lstm (float[28, 1, 512] input) => (float[28, 2, 1, 512] y) {
        y = LSTM<hidden_size = 512, direction = "bidirectional">(input, w, r, b) }"""
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in {"w": (2, 2048, 512), "r": (2, 2048, 512), "b": (2, 4096)}.items():
        values = rng.uniform(-(512**-0.5), 512**-0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)


def same_file(source: str, path: Path) -> None:
    path.hardlink_to(zoo.model_path(source))


@cache
def networks() -> dict[str, Callable[[], Any]]:
    import torch
    from torch import nn
    from torch.nn.functional import interpolate, leaky_relu, max_pool2d

    def unit(a: int, b: int, taps: int = 1, stride: int = 1, activation: Any = nn.SiLU) -> nn.Module:
        return nn.Sequential(nn.Conv2d(a, b, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(b), activation())

    class Tupled(nn.Sequential):
        def forward(self, x: Any) -> Any:
            y = super().forward(x)
            return y if isinstance(y, tuple) else (y,)

    class SplitStage(nn.Module):
        def __init__(self, a: int, b: int, depth: int = 1) -> None:
            super().__init__()
            half = b // 2
            self.first, self.last = unit(a, b), unit((2 + depth) * half, b)
            self.blocks = nn.ModuleList(nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth))

        def forward(self, x: Any) -> Any:
            parts = list(self.first(x).chunk(2, 1))
            for block in self.blocks:
                parts.append(parts[-1] + block(parts[-1]))
            return self.last(torch.cat(parts, 1))

    class Detector(nn.Module):
        """A one-stage detector of the YOLO kind, at its smallest size."""

        def __init__(self) -> None:
            super().__init__()
            steps = (16, 32, 1), (32, 64, 2), (64, 128, 2), (128, 256, 1)
            self.stem, self.narrow, self.widen = unit(3, 16, 3, 2), unit(256, 128), unit(512, 256)
            self.stages = nn.ModuleList(nn.Sequential(unit(a, b, 3, 2), SplitStage(b, b, n)) for a, b, n in steps)
            self.up = nn.ModuleList([SplitStage(384, 128), SplitStage(192, 64)])
            self.heads = nn.ModuleList(
                nn.Sequential(unit(c, 80, 3), unit(80, 80, 3), nn.Conv2d(80, 84, 1)) for c in (256, 128, 64)
            )

        def forward(self, x: Any) -> Any:
            levels = [self.stem(x)]
            for stage in self.stages:
                levels.append(stage(levels[-1]))
            pools = [self.narrow(levels.pop())]
            for _ in range(3):
                pools.append(max_pool2d(pools[-1], 5, 1, 2))
            found = [self.widen(torch.cat(pools, 1))]
            for stage in self.up:
                found.append(stage(torch.cat([interpolate(found[-1], scale_factor=2.0), levels.pop()], 1)))
            return (torch.cat([head(y).flatten(2) for head, y in zip(self.heads, found, strict=True)], 2),)

    class UNet(nn.Module):
        def __init__(self, outer: int = 3, width: int = 16) -> None:
            super().__init__()
            relu = partial(unit, taps=3, activation=nn.ReLU)
            self.down = nn.Sequential(relu(outer, width), relu(width, width))
            self.inner = UNet(width, 2 * width) if width < 256 else None
            if self.inner:
                self.grow = nn.ConvTranspose2d(2 * width, width, 2, 2)
                self.up = nn.Sequential(relu(2 * width, width), relu(width, width))

        def forward(self, x: Any) -> Any:
            x = self.down(x)
            return self.up(torch.cat([x, self.grow(self.inner(max_pool2d(x, 2)))], 1)) if self.inner else x

    class DenseBlock(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.ModuleList(nn.Conv2d(64 + 32 * n, 32 if n < 4 else 64, 3, 1, 1) for n in range(5))

        def forward(self, x: Any) -> Any:
            parts = [x]
            for layer in self.layers:
                parts.append(leaky_relu(layer(torch.cat(parts, 1)), 0.2))
            return x + 0.2 * parts[-1]

    def upscaler() -> nn.Module:
        blocks = [DenseBlock() for _ in range(3)]
        return Tupled(nn.Conv2d(3, 64, 3, 1, 1), *blocks, nn.Conv2d(64, 48, 3, 1, 1), nn.PixelShuffle(4))

    return {
        "mlp": lambda: Tupled(nn.Linear(48, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 12)),
        "gru": lambda: Tupled(nn.GRU(80, 256, 2, batch_first=True)),
        "lstm": lambda: Tupled(nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)),
        "detector": Detector,
        "unet": lambda: Tupled(UNet(), nn.Conv2d(16, 2, 1)),
        "upscaler": upscaler,
    }


def network(name: str, feeds: Callable[[], zoo.Feeds], samples: Any = None) -> zoo.Entry:
    return zoo.Entry(partial(seeded, lambda: networks()[name](), samples or (lambda: [feeds()])), feeds)


def efficientnet_b0() -> Any:
    from torch import nn

    b0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
    model = configured("EfficientNet", "ForImageClassification", num_labels=1000, drop_connect_rate=0.0, **b0)
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses the library's window of 1280
    return model


def swin_tiny() -> Any:
    return configured("Swin", "ForImageClassification", num_labels=1000, attn_implementation="eager")


def classifier(make: Callable[[], Any]) -> zoo.Entry:
    return zoo.Entry(partial(seeded, make, partial(pictures, 224)), partial(picture, 224))


def sentences() -> list[zoo.Feeds]:
    return [zoo.tokens(2, length) for length in (16, 64, 128)]


INPUTS_ONLY = {"op_types_to_quantize": ["MatMul"], "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]}}
WIDE = {
    "mlp": network("mlp", partial(noise, 1, 48)),
    "gru-16": network("gru", partial(noise, 16, 50, 80)),
    "lstm-1": network("lstm", partial(noise, 1, 50, 128)),
    "detector": network("detector", partial(picture, 640), partial(pictures, 640)),
    "detector-int8": zoo.Entry(partial(static_int8, "detector", partial(pictures, 640)), partial(picture, 640)),
    "unet": network("unet", partial(picture, 256), partial(pictures, 256)),
    "unet-int8": zoo.Entry(partial(static_int8, "unet", partial(pictures, 256)), partial(picture, 256)),
    "upscaler": network("upscaler", partial(picture, 96)),
    "efficientnet": classifier(efficientnet_b0),
    "swin-tiny": classifier(swin_tiny),
    "mobilenetv2-int8": zoo.Entry(partial(zoo.quantized, "mobilenetv2"), zoo.photo),
    "vit-base-int8": zoo.Entry(partial(dynamic_int8, "vit-base"), zoo.photo),
    "minilm-query": zoo.Entry(partial(same_file, "minilm"), partial(zoo.tokens, 1, 8)),
    "minilm-padded": zoo.Entry(partial(same_file, "minilm"), padded_batch),
    "minilm-long": zoo.Entry(partial(same_file, "minilm"), partial(zoo.tokens, 1, 512)),
    "minilm-long-int8": zoo.Entry(
        partial(static_int8, "minilm", sentences, **INPUTS_ONLY), partial(zoo.tokens, 1, 512)
    ),
}
# Not among the 23.
WIDE_LSTM = {
    "lstm-512": zoo.Entry(wide_lstm, partial(noise, 28, 1, 512)),
    "lstm-512-int8": zoo.Entry(partial(dynamic_int8, "lstm-512", operator="LSTM"), partial(noise, 28, 1, 512)),
}
zoo.ENTRIES.update(WIDE | WIDE_LSTM)

if __name__ == "__main__":
    sys.exit(race.main([*zoo.MODELS, *WIDE]))
