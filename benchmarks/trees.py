#!/usr/bin/env python3
"""Time 500 boosted trees of depth 6 beside ONNX Runtime, and their cold compile beside that of the demo's network.

    python benchmarks/trees.py [--rounds N]

XGBoost fits the trees to seeded data with 28 features, a twentieth of whose values are missing. Each single row is
another one, so that no engine finds its paths in the cache or the branch predictor. The engines take turns, and each
figure is a median over the rounds. A compile is timed in a new process with an empty cache, from before the import.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import tilework

TREES, DEPTH, FEATURES, ROWS = 500, 6, 28, 10_000
LEAST_SPEEDUPS = {ROWS: 2, 1: 1}  # by the rows in a request
MOST_COMPILE_RATIO = 5
DEMO = Path(tilework.__file__).parent / "cli" / "digits" / "float32.onnx"
COMPILE = "import sys, time; t = time.time(); import tilework; tilework.compile(sys.argv[1]); print(time.time() - t)"


def features(seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    x = random.standard_normal((ROWS, FEATURES), np.float32)
    return np.where(random.random(x.shape) < 0.05, np.float32(np.nan), x)


def boosted_trees() -> bytes:
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, random = features(0), np.random.default_rng(2)
    y = np.tanh(np.nan_to_num(x) @ random.standard_normal((FEATURES, 8)) / 3).sum(1) + random.standard_normal(ROWS) / 4
    fitted = xgboost.XGBRegressor(n_estimators=TREES, max_depth=DEPTH, learning_rate=0.05, n_jobs=1).fit(x, y)
    converted = onnxmltools.convert_xgboost(fitted, initial_types=[("x", FloatTensorType([None, FEATURES]))])
    return converted.SerializeToString()


def seconds_per_request(run: Callable[[dict], object], requests: list[dict]) -> float:
    time.sleep(0.05)  # the other engine's threads stop spinning
    run(requests[-1])
    start, cycle = time.perf_counter(), itertools.cycle(requests)
    for count in itertools.count(1):
        run(next(cycle))
        if (elapsed := time.perf_counter() - start) > 0.2:
            return elapsed / count
    raise AssertionError


def cold_compile(path: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TILEWORK_CACHE": cache}
        return float(subprocess.check_output([sys.executable, "-c", COMPILE, path], env=environment))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, content, x, met = range(parser.parse_args().rounds), boosted_trees(), features(1), True
    model, session = tilework.compile(content), onnxruntime.InferenceSession(content)
    np.testing.assert_allclose(*model.run({"x": x}).values(), *session.run(None, {"x": x}), atol=1e-4)
    for rows, target in LEAST_SPEEDUPS.items():
        requests = [{"x": each} for each in np.split(x, ROWS // rows)]
        engines = model.run, lambda feeds: session.run(None, feeds)
        ours, theirs = np.median([[seconds_per_request(run, requests) for run in engines] for _ in rounds], axis=0)
        met &= (is_met := theirs / ours >= target)
        times = f"tilework {1e6 * ours:9.1f} µs  onnxruntime {1e6 * theirs:9.1f} µs"
        print(f"{rows:6} rows: {times}  speed-up {theirs / ours:.2f}  target {target}{'' if is_met else '  MISSED'}")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "trees.onnx")).write_bytes(content)
        pairs = [(cold_compile(path), cold_compile(DEMO)) for _ in rounds]
    ours, demo = map(statistics.median, zip(*pairs, strict=True))
    met &= (is_met := ours / demo < MOST_COMPILE_RATIO)
    verdict = f"ratio {ours / demo:.2f}  target {MOST_COMPILE_RATIO}{'' if is_met else '  MISSED'}"
    print(f"cold compile: trees {ours:.2f} s  demo {demo:.2f} s  {verdict}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
