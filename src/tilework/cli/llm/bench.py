"""`tilework bench` for a language model: tokens a second on a prompt and in generation."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilework.cli.llm.loading import LoadRequest
from tilework.cli.terminal import format_bytes, format_seconds, progress_bar, say, show_table
from tilework.core.errors import InputError
from tilework.llm.engine import Engine
from tilework.runtime.backend import find_backend
from tilework.runtime.timing import call_times
from tilework.system import host

ROUNDS = 3
PROMPT, GENERATED = 512, 16
SHALLOW, DEEP = 16, 2048  # tokens before a generation
BATCH = 8


@dataclass(frozen=True)
class Phase:
    """Work to time: `steps` feeds of `tokens` each to `sequences` sequences, which already hold `before` tokens."""

    name: str
    label: str
    before: int
    tokens: int
    steps: int = 1
    sequences: int = 1

    def prepare(self, engine: Engine, seed: int) -> Callable[[], None]:
        """Fill the sequences with seeded tokens, and return a function that does the work once more."""
        ids = np.random.default_rng(seed).integers(engine.config.vocabulary_size, size=self.before + self.length)
        batch = [engine.sequence() for _ in range(self.sequences)]
        for sequence in batch if self.before else ():
            sequence.feed(ids[: self.before])
        steps = ids[self.before :].reshape(self.steps, self.tokens).tolist()

        def run() -> None:
            for sequence in batch:
                sequence.rewind(self.before)
            for step in steps:
                if self.sequences == 1:
                    batch[0].feed(step)
                else:
                    engine.feed(batch, step * self.sequences)

        return run

    @property
    def length(self) -> int:
        return self.tokens * self.steps


def phases(context: int) -> list[Phase]:
    """The phases that fit a context. The first two are the prompt and a short generation."""
    if context < SHALLOW + GENERATED:
        raise InputError(f"measuring takes a context of at least {SHALLOW + GENERATED} tokens, not {context}")
    prompt = min(PROMPT, context)
    wanted = [
        Phase("prompt", f"prompt of {prompt}", 0, prompt),
        Phase("generation", f"generation after {SHALLOW}", SHALLOW, 1, GENERATED),
        Phase("deep_generation", f"generation after {DEEP:,}", DEEP, 1, GENERATED),
        Phase("batch", f"{BATCH} sequences after {SHALLOW}", SHALLOW, 1, GENERATED, BATCH),
    ]
    return [each for each in wanted if each.before + each.length <= context]


def bench_language_model(request: LoadRequest, seed: int, as_json: bool) -> None:
    start = time.perf_counter()
    engine, _ = request.load()
    load_seconds, rates = time.perf_counter() - start, {}
    with progress_bar() as progress:
        for done, phase in enumerate(chosen := phases(engine.context)):
            progress("timing", done, len(chosen))
            rates[phase] = phase.length * phase.sequences / _median_seconds(phase.prepare(engine, seed))
    backend, (resident, peak) = find_backend(request.device), host.resident_bytes() or (None, None)
    threads = backend.workers(request.threads)
    if as_json:
        document = {
            "model": request.source,
            "device": backend.description,
            "threads": threads,
            "weights": request.weights,
            "context": engine.context,
            "tokens_per_second": {phase.name: rate for phase, rate in rates.items()},
            "load_seconds": load_seconds,
            "from_cache": engine.from_cache,
            "memory_bytes": resident,
            "peak_memory_bytes": peak,
        }
        print(json.dumps(document, indent=2), flush=True)
        return
    say(f"{request.source} on {backend.description}, {threads} thread{'s' * (threads != 1)}\n")
    show_table(["", "tokens a second"], [[phase.label, f"{rate:,.1f}"] for phase, rate in rates.items()])
    say(f"\nLoaded in {format_seconds(load_seconds)}{' (cached)' * engine.from_cache}.")
    if resident and peak:
        say(f"The process holds {format_bytes(resident)}, and held at most {format_bytes(peak)}.")


def _median_seconds(run: Callable[[], None]) -> float:
    run()  # the first run pays for memory and threads
    return statistics.median(call_times(run, least_calls=ROUNDS))
