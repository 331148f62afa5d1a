"""Tilework and its peers behind one interface, set up alike: the same threads, and float32 for float models."""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilework.core.errors import InputError

if TYPE_CHECKING:
    from tilework.executor.model import Model

Feeds: TypeAlias = Mapping[str, np.ndarray]
Run: TypeAlias = Callable[[Feeds], Sequence[np.ndarray]]  # gives the outputs in the model's order


@dataclass(frozen=True, slots=True)
class Peer:
    """Another inference engine to compare with: how to load a model in it, and how to install it."""

    load: Callable[[Path, int], Run]
    load_for_throughput: Callable[[Path, int], Run]  # for as many callers at once as there are threads
    install: str


def tilework_runner(model: Model) -> Run:
    return lambda feeds: list(model.run(feeds).values())


def load_onnxruntime(path: Path, threads: int, exact_int8: bool = False) -> Run:
    """Load a model in ONNX Runtime. Without `exact_int8`, its int8 matmuls can saturate on CPUs that lack VNNI."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors are also raised
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_int8)))
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def load_openvino(path: Path, threads: int) -> Run:
    request = _compile_openvino(path, threads, PERFORMANCE_HINT="LATENCY").create_infer_request()
    return lambda feeds: request.infer(feeds).to_tuple()


def load_openvino_streams(path: Path, threads: int) -> Run:
    """Load a model in OpenVINO for throughput, with one of its streams for each thread."""
    model = _compile_openvino(path, threads, PERFORMANCE_HINT="THROUGHPUT", NUM_STREAMS=str(threads))
    own = threading.local()

    def run(feeds: Feeds) -> Sequence[np.ndarray]:
        if not hasattr(own, "request"):
            own.request = model.create_infer_request()
        return list(own.request.infer(feeds).to_tuple())

    return run


def _compile_openvino(path: Path, threads: int, **settings: str) -> Any:
    # Importing openvino reports to its makers, unless its telemetry package seems to be absent.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", **settings}
    return openvino.Core().compile_model(str(path), "CPU", config)


PEERS = {
    "onnxruntime": Peer(load_onnxruntime, lambda path, threads: load_onnxruntime(path, 1), "pip install onnxruntime"),
    "openvino": Peer(load_openvino, load_openvino_streams, "pip install --no-deps openvino"),
}


def installed_peers(listed: str) -> list[str]:
    """Parse a comma-separated list of peers. Raises InputError if one is unknown or is not installed."""
    names = list(dict.fromkeys(listed.lower().replace(",", " ").split()))
    for name in names:
        if name not in PEERS:
            raise InputError(f"cannot compare with {name!r}; the choices are {' and '.join(PEERS)}")
        if importlib.util.find_spec(name) is None:
            raise InputError(f"{name} is not installed\nhint: {PEERS[name].install}")
    return names
