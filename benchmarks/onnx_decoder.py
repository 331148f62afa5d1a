#!/usr/bin/env python3
"""Time a decoder from onnxruntime-genai's builder in Tilework and in ONNX Runtime, in one run.

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o FOLDER
    python benchmarks/onnx_decoder.py FOLDER [--threads N] [--rounds N]

The phases are those of decoders.py. Both engines take the past as NumPy arrays and give the present as new ones. They
take turns, each in its own process. The error is the relative L2 distance between their logits, whose activations are
both rounded to int8.
"""

import argparse
import json
import os
import statistics
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import zoo
from decoders import PHASES, PROMPT, TOKENS
from tilework.cli.bench.engines import load_onnxruntime
from tilework.cli.bench.worker import Worker
from tilework.graph.distance import distance


def requests(folder: Path, threads: int) -> dict[str, zoo.Feeds]:
    """The feeds of each phase, with the past that the tokens before it really give."""
    decoder = json.loads((folder / "genai_config.json").read_text(encoding="utf-8"))["model"]["decoder"]
    names = [f"past_key_values.{at}.{x}" for at in range(decoder["num_hidden_layers"]) for x in ("key", "value")]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)

    def feeds(start: int, count: int, past: list[np.ndarray]) -> zoo.Feeds:
        tokens = {"input_ids": np.array([TOKENS[start : start + count]])}
        return tokens | {"attention_mask": np.ones((1, start + count), np.int64)} | dict(zip(names, past, strict=True))

    run, nothing = load_onnxruntime(folder / "model.onnx", threads), [empty] * len(names)
    return {
        phase: feeds(before, 1, run(feeds(0, before, nothing))[1:]) if before else feeds(0, PROMPT, nothing)
        for phase, before in PHASES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(engine)) for engine in ("tilework", "onnxruntime")]
        for worker in workers:
            worker.load(arguments.folder / "model.onnx", arguments.threads)
        for phase, feeds in requests(arguments.folder, arguments.threads).items():
            error = distance(*(worker.run(feeds)[0] for worker in workers))
            seconds = [[statistics.median(each.time_round()) for each in workers] for _ in range(arguments.rounds)]
            ours, peer = feeds["input_ids"].size / np.median(seconds, axis=0)
            speedup = statistics.median(other / own for own, other in seconds)
            print(f"{phase:8} tilework {ours:6.1f}  onnxruntime {peer:6.1f}  speed-up {speedup:.2f}  error {error:.3f}")


if __name__ == "__main__":
    main()
