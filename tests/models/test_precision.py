"""Real models at 16 bits, and from the quantizer. With ALL_DEVICES=1 the former run on OpenCL too, which is slow."""

import os

import numpy as np
import onnx
import pytest

import tasks
import tilework as tw
import zoo
from race import Judge, load_onnxruntime
from tilework.api.compile import compile_model
from tilework.graph.distance import distance

DEVICES = ["cpu", "opencl"] if os.environ.get("ALL_DEVICES") == "1" else ["cpu"]


def padded_tokens():
    """The last row is all padding."""
    feeds = zoo.tokens(batch=4, length=48)
    feeds["attention_mask"] = (np.arange(48) < np.array([[48], [30], [3], [0]])).astype(np.int64)
    return feeds | {"input_ids": feeds["input_ids"] * feeds["attention_mask"]}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "make_feeds"), [("minilm", padded_tokens), ("vit-base", zoo.photo)])
def test_float16_is_close_to_float32_in_half_the_memory(name, make_feeds, device):
    path, feeds = zoo.model_path(name), make_feeds()
    model = compile_model(path, device=device, precision="f16")
    (result,) = model.run(feeds).values()
    error, share = distance(result, load_onnxruntime(path, 2)(feeds)[0]), model.weight_bytes / path.stat().st_size
    print(f"{name} on {device}: distance {error:.1e}, {model.weight_bytes / 1e6:.1f} MB, {share:.3f} of float32")
    assert np.isfinite(result).all()
    assert error < 2e-2
    assert share < 0.52


def test_a_float16_language_model_with_spelled_out_norms_is_as_close_as_in_onnxruntime(tmp_path):
    """Its norms square numbers that are far above 256, and before opset 17 each step of a norm is a node."""
    import torch
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from transformers import AutoModelForCausalLM

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

        def forward(self, ids):
            return self.inner(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    module, ids, path = Logits().eval(), torch.tensor([tasks.PROMPT]), tmp_path / "model.onnx"
    with torch.no_grad():
        exact = module(ids).numpy()
        torch.onnx.export(module, (ids,), path, input_names=["ids"], opset_version=14, dynamo=False)
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    feeds = {"ids": ids.numpy()}
    (ours,) = tw.compile(path).run(feeds).values()
    assert distance(ours, exact) < 2 * distance(load_onnxruntime(path, 2)(feeds)[0], exact) < 1e-3


@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_a_quantized_model_is_standard_and_as_close_as_the_race_demands(name, tmp_path):
    samples = map(zoo.photo, zoo.PHOTOS) if name == "resnet50" else None
    onnx.save(quantized := tw.quantize(zoo.model_path(name), samples), path := tmp_path / "int8.onnx")
    onnx.checker.check_model(quantized, full_check=True)
    assert path.stat().st_size < 0.26 * zoo.model_path(name).stat().st_size
    feeds, judge = zoo.MODELS[name].feeds(), Judge(f"{name}-int8")
    (ours,) = tw.compile(path).run(feeds).values()
    for result in (ours, load_onnxruntime(path, 2, exact_int8=True)(feeds)[0]):
        error, allowed = judge.accuracy(feeds, result)
        assert error <= allowed
