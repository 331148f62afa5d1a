#!/usr/bin/env python3
"""Sample a float16 matmul on an NVIDIA GPU through CUPTI, and print its hottest lines and its stall reasons.

    python benchmarks/gpu_sampling.py [--device cuda] [--size N]

It fails if there are no samples, or if sampling changes the result.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import tilework as tw
from tilework import profiler
from tilework.profiler.frames import SAMPLES, Line, Profile

RUNS, SHOWN = 5, 8


def matmul(size: int, rng: np.random.Generator) -> onnx.ModelProto:
    signature = f"(float16[{size}, {size}] x) => (float16[{size}, {size}] y)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {signature} {{ y = MatMul(x, w) }}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=(size, size)).astype(np.float16), "w"))
    return model


def timed(model: tw.Model, x: np.ndarray) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    results = [model.run({"x": x})["y"] for _ in range(RUNS)]
    return results[-1], (time.perf_counter() - start) / RUNS


def count_samples(profile: Profile) -> tuple[Counter[str], Counter[str]]:
    """Return the samples by line, and by stall reason."""
    lines, stalls = Counter[str](), Counter[str]()
    for frame in profile.root.walk():
        if count := frame.metrics.get(SAMPLES):
            lines[Path(frame.name).name if Line.parse(frame.name) else "no line"] += count
            stalls.update({name: x for name, x in frame.metrics.items() if name.startswith("stalled_")})
    return lines, stalls


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=int, default=4096)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    if arguments.size < 1:
        parser.error("--size must be at least 1")
    try:
        model = tw.compile(matmul(arguments.size, rng), device=arguments.device)
    except tw.DeviceError as error:
        parser.error(str(error))
    x = rng.normal(size=(arguments.size, arguments.size)).astype(np.float16)
    model.run({"x": x})
    expected, plain = timed(model, x)
    with tempfile.TemporaryDirectory() as folder:
        profiler.start(f"{folder}/matmul", backend="cuda", mode="pcsampling")
        found, sampled = timed(model, x)
        profiler.finalize()
        profile = Profile.load(Path(folder, "matmul.hatchet"))
    lines, stalls = count_samples(profile)
    print(profile.devices)
    print(f"a run with its copies takes {1e3 * plain:.1f} ms, and {1e3 * sampled:.1f} ms when sampled")
    for title, counts in ("line", lines), ("stall reason", stalls):
        print(f"{counts.total()} samples by {title}:")
        for name, count in counts.most_common(SHOWN):
            print(f"  {count / counts.total():6.1%}  {name}")
    if not np.array_equal(found, expected):
        sys.exit("sampling changed the result")
    if not lines:
        sys.exit("there are no samples")
    return 0


if __name__ == "__main__":
    sys.exit(main())
