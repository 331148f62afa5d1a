#!/usr/bin/env python3
"""Measure what decoders.py leaves out: the share of the bandwidth, batches, the warm start, memory and int4's error.

    python benchmarks/decoder_costs.py [NAME ...] [--rounds N]

The bandwidth is the best rate at which a kernel on all cores sums 1 GiB. A token reads each packed weight once. A start
is a new process, from the import to the logits of 16 tokens, with the file in the system's cache. Its peak memory is
read after a further prompt of 512. The error is SmolLM2's KL divergence from PyTorch in float32, on a few texts.
It needs what decoders.py does.
"""

import argparse
import compileall
import statistics
import subprocess
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tilework as tw
import tilework.language as tl
from decoder_files import REPO, model_path
from decoders import CONTEXT, GENERATED, PROMPT, TEXT, TOKENS, LlamaCpp, divergence, logits_along
from tilework import llm
from tilework.runtime.timing import seconds
from tilework.system import host

BATCH, BEFORE, SPAN = 8, 16, 1 << 20
SCRIPT = f"""
import re, sys, time, numpy
path, threads, start = sys.argv[1], int(sys.argv[2]), time.perf_counter()
{{}}
feed(list(range(100, {100 + BEFORE})))
seconds = time.perf_counter() - start
feed(list(range(100, {100 + PROMPT})))
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
STARTS = {
    "tilework": f"from tilework import llm; feed = llm.load(path, context={CONTEXT}).sequence().feed",
    "llama.cpp": "from llama_cpp import Llama; "
    f"feed = Llama(path, n_ctx={CONTEXT}, n_threads=threads, n_threads_batch=threads, verbose=False).eval",
}


@tw.jit
def sum_span(x: tl.Array, out: tl.Array, SPAN: tl.constexpr) -> None:
    total, first = tl.zeros([64], tl.int32), tl.program_id(0) * SPAN
    for at in range(first, first + SPAN, 64):
        for line in tl.static_range(0, 64, 16):
            x.prefetch([at + line + 1024])
        total += x.load([at], [64], inside=True)
    out.store([tl.program_id(0)], tl.sum(total))


def bandwidth() -> float:
    """Bytes a second, from memory."""
    (x := host.allocate(1 << 30).view(np.int32)).fill(1)
    out = np.empty(len(x) // SPAN, np.int32)
    return x.nbytes / min(seconds(lambda: sum_span[(len(out),)](x, out, SPAN)) for _ in range(10))


def generation(name: str, rounds: int, limit: float) -> None:
    model = llm.load(model_path(name), context=CONTEXT)

    def rate(count: int) -> float:
        sequences = [model.sequence() for _ in range(count)]
        for at, each in enumerate(sequences):
            each.feed(TOKENS[at : at + BEFORE])
        steps = [TOKENS[at : at + count] for at in range(GENERATED)]
        return count * GENERATED / seconds(lambda: [model.feed(sequences, ids) for ids in steps])

    alone, together = np.median([(rate(1), rate(BATCH)) for _ in range(rounds)], axis=0)
    share = alone * model._engine.block.weight_bytes / limit
    print(f"{name:16} one sequence {alone:.1f} tokens/s, {share:.0%} of the bandwidth")
    print(f"{name:16} {BATCH} sequences {together:.1f} tokens/s, {together / alone:.2f} times as many", flush=True)


def starts(name: str, rounds: int) -> None:
    def measure(code: str) -> list[float]:
        command = [sys.executable, "-c", SCRIPT.format(code), model_path(name), str(host.usable_cores())]
        return list(map(float, subprocess.check_output(command).split()))

    found = [[measure(code) for code in STARTS.values()] for _ in range(rounds)]
    for engine, (time_taken, kilobytes) in zip(STARTS, np.median(found, axis=0), strict=True):
        print(f"{name:16} {engine:10} starts in {time_taken:.2f} s, and peaks at {kilobytes / 1024:.0f} MiB")
    time_ratio, memory_ratio = (statistics.median(ours[at] / peer[at] for ours, peer in found) for at in (0, 1))
    print(f"{name:16} that is {time_ratio:.2f} times the time, and {memory_ratio:.2f} times the memory", flush=True)


def int4_error() -> None:
    model, peer = llm.load(REPO, weights="int4"), LlamaCpp(model_path("smollm2-q4_0"), host.usable_cores())
    texts = {"prose": TEXT, "manual": topics["exceptions"], "code": Path(textwrap.__file__).read_text(encoding="utf-8")}
    texts["licence"] = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8")
    for name, text in texts.items():
        tokens = model.encode(text)[:PROMPT]
        ours, theirs = (divergence(logits_along(each, tokens), tokens) for each in (model.sequence(), peer))
        print(f"{name:16} KL divergence of int4 {ours:.3f}, and of llama.cpp's Q4_0 {theirs:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["seeded1b-q4_0"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments, limit = parser.parse_args(), bandwidth()
    compileall.compile_dir(Path(tw.__file__).parent, quiet=1)  # as pip does, except in an editable install
    print(f"the memory bandwidth is {limit / 1e9:.1f} GB/s")
    for name in arguments.names:
        generation(name, arguments.rounds, limit)
        starts(name, arguments.rounds)
    int4_error()


if __name__ == "__main__":
    main()
