#!/usr/bin/env python3
"""Time `tilework.ops.conv2d_nchwc_int8` beside ONNX Runtime's QLinearConv in its exact mode.

    python benchmarks/conv_int8.py [--groups resnet18,inception] [--weights laplace,uniform] [--threads N] [--block 4]

The data is uint8 over its whole range, and both sides pack their weights once. A timed call takes NumPy arrays in and
gives one out: blocked int32 sums from Tilework, and NCHW uint8 from ONNX Runtime. The two take turns, and a row's
speed-up is the median over the rounds. Every result of Tilework's is checked against NumPy.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from conv_workloads import Workload, read_workloads
from tilework import ops
from tilework.runtime.timing import call_times

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
TARGET = 1.2  # for the geometric mean with Laplace weights
ROUND_SECONDS = 0.02
SETTLE_SECONDS = 0.005  # lets Tilework's spinning workers go to sleep


def peer(row: Workload, data: np.ndarray, weights: np.ndarray, threads: int) -> Callable[[], object]:
    import onnxruntime

    constants = {
        "x_scale": np.float32(0.02),
        "x_zero": np.uint8(0),
        "w": weights,
        "w_scale": np.full(len(weights), 0.01, np.float32),
        "w_zero": np.zeros(len(weights), np.int8),
        "y_scale": np.float32(0.5),
        "y_zero": np.uint8(128),
    }
    window = {"strides": [row.stride] * 2, "dilations": [row.dilation] * 2, "pads": row.pads, "group": row.groups}
    graph = helper.make_graph(
        [helper.make_node("QLinearConv", ["x", *constants], ["y"], **window)],
        "conv",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, data.shape)],
        [helper.make_tensor_value_info("y", TensorProto.UINT8, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": data})


def median_seconds(run: Callable[[], object]) -> float:
    return statistics.median(call_times(run, ROUND_SECONDS, least_calls=5))


def race(row: Workload, distribution: str, block: int, threads: int, rounds: int) -> tuple[float, float, float]:
    """Tilework's seconds, ONNX Runtime's, and the speed-up."""
    rng = np.random.default_rng(0)
    data, weights = row.data(np.uint8, rng), row.weights(distribution, rng)
    packed, prepared = ops.pack_data(data, block), ops.prepare_weights(ops.pack_kernel(weights, block))
    options = row.options | {"block": block, "threads": threads, "device": "cpu"}

    def ours() -> np.ndarray:
        return ops.conv2d_nchwc_int8(packed, prepared, **options)

    if not np.array_equal(ops.unpack_data(ours()), row.reference(data, weights)):
        sys.exit(f"{row}: the result is wrong")
    pairs = []
    for _ in range(rounds):
        own = median_seconds(ours)
        time.sleep(SETTLE_SECONDS)
        # A session's workers spin for long after a run, so each round has its own, which ends with it.
        pairs.append((own, median_seconds(peer(row, data, weights, threads))))
    own, other = map(statistics.median, zip(*pairs, strict=True))
    return own, other, statistics.median(b / a for a, b in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", default="resnet18,inception")
    parser.add_argument("--weights", default="laplace,uniform")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--block", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    threads = arguments.threads
    rows = [row for row in read_workloads() if row.group in arguments.groups.split(",")]
    rows = [row for row in rows if not any(count // row.groups % arguments.block for count in row.channels)]
    means = {}
    for distribution in arguments.weights.split(","):
        speedups = {}
        for row in rows:
            own, other, speedups[row] = race(row, distribution, arguments.block, threads, arguments.rounds)
            times = f"tilework {own * 1e3:7.3f} ms  onnxruntime {other * 1e3:7.3f} ms"
            print(f"{distribution:8}{row!s:46}{times}  speed-up {speedups[row]:.2f}", flush=True)
        for group in dict.fromkeys(row.group for row in rows):
            mean = statistics.geometric_mean(speedups[row] for row in rows if row.group == group)
            print(f"{distribution} weights, {group}: geometric mean {mean:.2f}")
        means[distribution] = statistics.geometric_mean(speedups.values())
        print(f"{distribution} weights, {len(rows)} rows, {threads} threads: geometric mean {means[distribution]:.2f}")
    return int(means.get("laplace", TARGET) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
