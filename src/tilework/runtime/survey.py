"""Finds out which kinds of device could run a model, without starting a driver in this process.

A started driver does not survive `fork`. After `cuInit`, no child of the process can use CUDA, through any library, and
listing OpenCL's platforms starts NVIDIA's driver too. So a driver that is not open yet is asked in another process.
"""

import contextlib
import ctypes
import functools
import json
import os
import subprocess
import sys
from subprocess import DEVNULL, PIPE

from tilework.core.errors import DeviceError
from tilework.runtime import discovery
from tilework.system import forks
from tilework.system.libraries import python_executable

_TIMEOUT = 60  # seconds for all drivers together. A machine with many GPUs takes several to start one.
_MARK = "tilework survey: "  # starts each answer, since a driver may print too
_START = f"import json, sys; sys.path[:], asked = json.loads(sys.argv[1]); from {__name__} import serve; serve(asked)"

Asked = tuple[tuple[str, tuple[str, ...]], ...]  # kinds, each with the libraries to load first


def usable_kinds() -> dict[str, bool]:
    """Return the GPU kinds whose first device could run a model, each with whether that device is a GPU."""
    answers: dict[str, bool | None] = {}
    asked = []
    for kind in discovery.GPU_KINDS:
        if discovery.was_opened(kind):
            answers[kind] = _is_gpu(kind)
        else:
            with contextlib.suppress(DeviceError):  # so that a machine with no driver starts no process
                asked.append((kind, tuple(discovery.adapter_module(kind).find_driver())))
    if asked:
        answers |= _ask_child(tuple(asked), tuple(os.environ.items()))
    return {kind: is_gpu for kind in discovery.GPU_KINDS if (is_gpu := answers.get(kind)) is not None}


def serve(asked: Asked) -> None:
    """Answer in the child, a line for each kind, so that a driver that crashes or hangs leaves the earlier answers."""
    for kind, libraries in asked:
        for library in libraries:
            with contextlib.suppress(OSError):
                ctypes.CDLL(library)
        print(f"\n{_MARK}{json.dumps([kind, _is_gpu(kind)])}", flush=True)


def _is_gpu(kind: str) -> bool | None:
    try:
        return discovery.device_for_models(kind).is_gpu
    except DeviceError:
        return None


@functools.lru_cache(maxsize=1)
def _ask_child(asked: Asked, environment: tuple[tuple[str, str], ...]) -> dict[str, bool | None]:
    """Run `serve` in a child. The environment is part of the cache's key, since it says which devices are visible.

    Where no child can start, an installed driver counts as a GPU, and opening it will tell.
    """
    assumed: dict[str, bool | None] = {kind: True for kind, _ in asked}
    if not (python := python_executable()):
        return assumed
    command = [python, "-P", "-c", _START, json.dumps([list(map(str, sys.path)), asked])]
    try:
        with forks.held_off:  # its output would not end while a forked child had a copy of the pipe
            child = subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, env=dict(environment))
    except OSError:
        return assumed
    with child:
        try:
            output = child.communicate(timeout=_TIMEOUT)[0]
        except subprocess.TimeoutExpired as expired:
            output = expired.output or b""
        finally:
            child.kill()
    lines = output.decode(errors="replace").splitlines()
    return dict(json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK))
