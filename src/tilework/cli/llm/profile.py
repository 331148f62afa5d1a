"""`tilework profile` for a language model: a prompt and a generation, each in a scope of its own."""

from pathlib import Path

from tilework import profiler
from tilework.cli.llm.bench import phases
from tilework.cli.llm.loading import LoadRequest
from tilework.cli.profile import ProfileRequest, recorded, repeat
from tilework.profiler.frames import RUNS


def profile_language_model(request: LoadRequest, recording: ProfileRequest, runs: int | None, seed: int) -> None:
    recording.check(Path(request.source))
    engine, _ = request.load()
    work = {phase.name: phase.prepare(engine, seed) for phase in phases(engine.context)[:2]}
    for run in work.values():
        run()  # the first run pays for memory and threads
    with recorded(recording):
        for name, run in work.items():
            repeat(profiler.scope(name, {f"{RUNS} (exc)": 1})(run), runs)
