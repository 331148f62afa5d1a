#!/usr/bin/env python3
"""Compile time and memory for chains of 2,000 and of 20,000 nodes, each in a fresh process with an empty cache."""

import itertools
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnx

# The nodes that repeat. `t` is the one before, and `s` the one before that.
CHAINS = {
    "elementwise": ["Tanh({t})", "Mul({t}, half)", "Add({t}, {s})"],
    "layers": ["MatMul({t}, w)", "Tanh({t})", "Add({t}, {s})", "Softmax({t})"],
    "views": ["Transpose({t})", "Neg({t})"],
    "idle": ["Identity({t})", "Mul({t}, one)", "Cast<to = 1>({t})"],
}


def chain(kind: str, length: int) -> onnx.ModelProto:
    steps = CHAINS[kind]
    body = " ".join(f"t{n + 1} = " + steps[n % len(steps)].format(t=f"t{n}", s=f"t{n - 1}") for n in range(length))
    signature = '<ir_version: 9, opset_import: ["": 19]> chain (float[n,8] t0) => (y)'
    model = onnx.parser.parse_model(f"{signature} {{ {body} y = Identity(t{length}) }}")
    constants = {"half": 0.3, "one": 1, "w": np.arange(64).reshape(8, 8) / 64}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(x, np.float32), n) for n, x in constants.items()
    )
    return model


def measure(kind: str, length: int) -> None:
    import resource  # not above, since a test on Windows uses `chain`

    import tilework

    tilework.compile(chain(kind, 12))  # the first compile also pays for imports
    model = chain(kind, length)
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    tilework.compile(model)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1e3
    print(f"{kind:12}{length:8,} nodes{time.process_time() - start:8.2f} s{grown:8.0f} MB", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        for kind, length in itertools.product(CHAINS, ("2000", "20000")):
            with tempfile.TemporaryDirectory() as folder:
                environment = os.environ | {"TILEWORK_CACHE": folder}
                subprocess.run([sys.executable, __file__, kind, length], env=environment, check=True)
