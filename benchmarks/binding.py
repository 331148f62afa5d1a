#!/usr/bin/env python3
"""What a decoder gains by binding its key-value cache as both past and present.

    python benchmarks/binding.py

It times one token of eight GroupQueryAttention layers and nothing else, and prints the table of docs/onnxruntime.md.
"""

import statistics
from collections.abc import Callable
from types import ModuleType

import numpy as np
import onnx
import onnxruntime

import tilework.compat.onnxruntime
from tilework.runtime.timing import call_times

LAYERS, HEADS, KEY_HEADS, DEPTH, CAPACITY = 8, 32, 8, 64, 4096
CACHES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in "kv"]


def model() -> bytes:
    def caches(side: str) -> str:
        return ", ".join(f"float[1,{KEY_HEADS},{side},{DEPTH}] {side}_{name}" for name in CACHES)

    attention = f"com.microsoft.GroupQueryAttention<num_heads = {HEADS}, kv_num_heads = {KEY_HEADS}>"
    layers = " ".join(
        f"x{at + 1}, present_k{at}, present_v{at} = {attention}(x{at}, new, new, past_k{at}, past_v{at}, last, total)"
        for at in range(LAYERS)
    )
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        decoder (float[1,s,{HEADS * DEPTH}] x0, float[1,s,{KEY_HEADS * DEPTH}] new, int32[1] last, int32 total,
                 {caches("past")})
        => (float[1,s,{HEADS * DEPTH}] x{LAYERS}, {caches("present")}) {{ {layers} }}""").SerializeToString()


def step(ort: ModuleType, past: int, is_shared: bool) -> Callable[[], np.ndarray]:
    """Make a function that runs the token after `past` others."""
    session, random = ort.InferenceSession(model()), np.random.default_rng(0)
    feeds = {
        "x0": random.standard_normal((1, 1, HEADS * DEPTH), np.float32),
        "new": random.standard_normal((1, 1, KEY_HEADS * DEPTH), np.float32),
        "last": np.array([past], np.int32),
        "total": np.array(past + 1, np.int32),
    }
    pasts = {name: random.standard_normal((1, KEY_HEADS, past, DEPTH), np.float32) for name in CACHES}
    if not is_shared:
        feeds |= {f"past_{name}": x for name, x in pasts.items()}
        return lambda: session.run(None, feeds)[0]
    binding = session.io_binding()
    binding.bind_output(f"x{LAYERS}")
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    for name, x in pasts.items():
        cache = ort.OrtValue.ortvalue_from_numpy(np.pad(x, [(0, 0), (0, 0), (0, CAPACITY - past), (0, 0)]))
        binding.bind_ortvalue_input(f"past_{name}", cache)
        binding.bind_ortvalue_output(f"present_{name}", cache)

    def run() -> np.ndarray:
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return run


def main() -> None:
    print("| Past | Tilework, `run` | Tilework, shared cache | ONNX Runtime, `run` | ONNX Runtime, shared cache |")
    print("|---|---|---|---|---|")
    for past in (128, 2048):
        cells, expected = [], step(onnxruntime, past, False)()
        for ort in (tilework.compat.onnxruntime, onnxruntime):
            for is_shared in (False, True):
                np.testing.assert_allclose((run := step(ort, past, is_shared))(), expected, atol=1e-4)
                cells.append(f"{1000 * statistics.median(call_times(run, least_calls=40)):.2f} ms")
                del run  # ONNX Runtime's threads would spin beside the next
        print(f"| {past:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
