"""Takes the models in a folder through each stage under rising caps on address space, and prints what came of each."""

import contextlib
import io
import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tilework as tw
from tilework.cli.app import app
from tilework.runtime.backend import find_backend


def outcome(work: Callable[[], object], megabytes: int) -> str:
    """Of the work in a child that may map this much more."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        signal.alarm(120)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        try:
            resource.setrlimit(resource.RLIMIT_AS, (mapped + (megabytes << 20), limits[1]))
            try:
                work()
            finally:
                resource.setrlimit(resource.RLIMIT_AS, limits)
            os.write(writing, b"done")
        except BaseException as error:
            os.write(writing, b"out of memory" if isinstance(error, MemoryError) else repr(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    status = os.waitpid(child, 0)[1]
    return f"status {status} at {megabytes} MB" if status else text


def sweep(work: Callable[[], object], step: int) -> list[str]:
    outcomes: list[str] = []
    while "done" not in outcomes and len(outcomes) < 60:
        outcomes.append(outcome(work, 4 + step * len(outcomes)))
    return outcomes


def run(path: Path) -> None:
    tw.compile(path, threads=1).submit({"x": np.ones(1, np.float32)}).result()


def command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = app(list(map(str, arguments)), standalone_mode=False)
    if status:
        raise MemoryError if "error: out of memory" in errors.getvalue() else AssertionError(errors.getvalue())


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    whole, external = folder / "whole.onnx", folder / "external.onnx"
    np.save(folder / "x.npy", np.ones(1, np.float32))
    command("cache")
    outcomes = {"loading LLVM": sweep(lambda: find_backend("cpu"), 60)}
    find_backend("cpu")
    outcomes["loading onnx"] = sweep(lambda: tw.quantize, 8)
    import tilework.compiler.driver

    outcomes["a first compile"] = sweep(lambda: run(whole), 12)
    outcomes["external data"] = sweep(lambda: run(external), 12)
    outcomes["from the cache"] = sweep(lambda: run(whole), 12)
    outcomes["the command"] = sweep(lambda: command("run", whole, folder / "x.npy", "--save", folder / "y.npy"), 12)
    print(json.dumps(outcomes))
