"""The tile language's tutorials against PyTorch and NumPy, on the CPU, with equal threads.

    python benchmarks/language.py [--threads N] [--cpu-time]

It exits with 1 if a target is missed. `--cpu-time` is for a busy machine, with one thread.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

EXAMPLES = Path(__file__).parents[1] / "examples"
ROUNDS = 9
# Each tutorial's first launch, in a new process with an empty cache.
FIRST_LAUNCHES = {
    "vector_add": "add_by_pointer[(1,)](v, v, v.copy(), 1024, 1024)",
    "fused_softmax": "softmax(m)",
    "matmul": "matmul_by_pointer.fn[1, 1](m, m, m.copy(), 64, 64, 64, 1024, 1, 1024, 1, *SIZES[-1])",
    "seeded_dropout": "dropout(v, 0.5, 7)",
    "layer_norm": "backward(m, v, np.ones((2, 64), np.float32), m)",
    "flash_attention": "attention(*[m.reshape(-1, 64, 64)] * 3, causal=True)",
    "int8_conv": "conv(np.ones((8, 8, 16), np.uint8), 3, np.ones((3, 3, 16, 32), np.int8), v[:32])",
}
COMPILE_SCRIPT = """
import time
from {module} import *
v, m = np.ones(1024, np.float32), np.ones((64, 1024), np.float32)
start = time.{clock}()
{launch}
print(time.{clock}() - start)
"""


class Row(NamedTuple):
    name: str
    measured: str
    figure: str
    target: str
    met: bool


def race(clock: Callable[[], float], calls: int, *functions: Callable[[], object]) -> list[float]:
    """The median seconds per call of each. They take turns, after a pause in which the last one's threads go idle."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(ROUNDS):
        for own, function in zip(times, functions, strict=True):
            time.sleep(0.15)
            function()
            start = clock()
            for _ in range(calls):
                function()
            own.append((clock() - start) / calls)
    return [sorted(own)[ROUNDS // 2] for own in times]


def speed_rows(threads: int, clock: Callable[[], float]) -> Iterator[Row]:
    # These size their thread pools as they are imported.
    import numpy as np
    import torch

    import fused_softmax
    import layer_norm
    import matmul
    import vector_add

    def versus(name: str, peer: str, least: float, ours: Callable[[], object], theirs: Callable[[], object]) -> Row:
        np.testing.assert_allclose(np.asarray(ours()), np.asarray(theirs()), rtol=1e-3, atol=1e-3)
        own, other = race(clock, 5, ours, theirs)
        measured = f"{own * 1e3:.2f} ms; {peer} {other * 1e3:.2f} ms"
        return Row(name, measured, f"{other / own:.2f} of its speed", f"at least {least}", other / own >= least)

    torch.set_num_threads(threads)
    rng = np.random.default_rng(0)
    x, (gain, bias) = rng.standard_normal((4096, 1024), np.float32), rng.standard_normal((2, 1024), np.float32)
    tensor, *parameters = map(torch.from_numpy, (x, gain, bias))
    yield versus("softmax, 4096 x 1024", "PyTorch", 1.0, lambda: fused_softmax.softmax(x), lambda: tensor.softmax(1))
    yield versus(
        "layer norm, 4096 x 1024",
        "PyTorch",
        1.0,
        lambda: layer_norm.forward(x, gain, bias)[0],
        lambda: torch.nn.functional.layer_norm(tensor, (1024,), *parameters),
    )
    a, b = rng.standard_normal((2, 1024, 1024), np.float32)
    yield versus("matmul by pointer, 1024^3", "NumPy", 0.6, lambda: matmul.matmul(a, b), lambda: a @ b)
    yield versus("matmul by array, 1024^3", "NumPy", 0.9, lambda: matmul.packed_matmul(a, b), lambda: a @ b)

    (p, q, r), kernel = (np.ones(64, np.float32) for _ in range(3)), vector_add.add_by_pointer
    own, other = race(clock, 20_000, lambda: kernel[(1,)](p, q, r, 64, BLOCK=64), lambda: np.add(p, q, r))
    measured = f"{own * 1e6:.2f} us; np.add {other * 1e6:.2f} us"
    yield Row("cached launch, 3 x 64", measured, f"{own / other:.1f} times its cost", "at most 15", own / other <= 15)


def compile_rows(clock: str) -> Iterator[Row]:
    for module, launch in FIRST_LAUNCHES.items():
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", COMPILE_SCRIPT.format(module=module, clock=clock, launch=launch)]
            seconds = float(subprocess.check_output(command, cwd=EXAMPLES, env=os.environ | {"TILEWORK_CACHE": cache}))
        yield Row(f"first launch, {module}", "", f"{seconds:.2f} s", "under 1 s", seconds < 1)


def main() -> int:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=len(cores), choices=range(1, len(cores) + 1))
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    os.sched_setaffinity(0, cores[: options.threads])
    os.environ.update(TILEWORK_DEVICE="cpu", OPENBLAS_NUM_THREADS=str(options.threads))
    sys.path.insert(0, str(EXAMPLES))
    clock, missed = "process_time" if options.cpu_time else "perf_counter", False
    print(f"{options.threads} thread(s), timed by {clock}")
    for rows in (speed_rows(options.threads, getattr(time, clock)), compile_rows(clock)):
        for row in rows:
            print(f"{row.name:30} {row.measured:30} {row.figure:22} {row.target:14} {'ok' if row.met else 'MISSED'}")
            missed |= not row.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
