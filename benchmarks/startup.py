#!/usr/bin/env python3
"""Time a new process from its import to its first result, beside ONNX Runtime and OpenVINO.

    python benchmarks/startup.py [NAME ...] [--rounds N]

Tilework runs with an empty cache, then with the cache that this left. NumPy is imported and the inputs are read before
the clock starts. Each figure is a median over rounds, in which the engines take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import zoo

SCRIPT = """
import re, sys, time, numpy
path, feeds = sys.argv[1], dict(numpy.load(sys.argv[2]))
start = time.perf_counter()
{}
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
TILEWORK = "import tilework; tilework.compile(path).run(feeds)"
FIRST_RESULT = {
    "openvino": "import openvino as v; v.Core().compile_model(path, 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})(feeds)",
    "onnxruntime": "import onnxruntime; onnxruntime.InferenceSession(path).run(None, feeds)",
    "cold": TILEWORK,
    "warm": TILEWORK,
}
SECONDS, KILOBYTES = range(2)
TARGETS = [
    ("cold", "openvino", SECONDS, 8),
    ("warm", "onnxruntime", SECONDS, 1.5),
    ("warm", "onnxruntime", KILOBYTES, 1.1),
]


def one_round(name: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(feeds := Path(folder, "feeds.npz"), **zoo.MODELS[name].feeds())
        environment = os.environ | {"TILEWORK_CACHE": folder}

        def measure(code: str) -> list[float]:
            command = [sys.executable, "-c", SCRIPT.format(code), zoo.model_path(name), feeds]
            return list(map(float, subprocess.check_output(command, env=environment).split()))

        return {engine: measure(code) for engine, code in FIRST_RESULT.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments, met = parser.parse_args(), True
    for name in arguments.names:
        rounds = [one_round(name) for _ in range(arguments.rounds)]
        for engine in FIRST_RESULT:
            seconds, kilobytes = np.median([each[engine] for each in rounds], axis=0)
            print(f"{name:10} {engine:12} {seconds:6.2f} s {kilobytes / 1024:6.0f} MiB")
        for ours, peer, figure, target in TARGETS:
            ratio = statistics.median(each[ours][figure] / each[peer][figure] for each in rounds)
            what, verdict = ("time", "peak memory")[figure], "" if ratio <= target else "  MISSED"
            print(f"{name:10} {ours} / {peer}, {what}: {ratio:.2f}  target {target}{verdict}")
            met &= ratio <= target
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
