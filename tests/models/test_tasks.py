"""Models with caches, changing shapes and data-dependent sizes agree with ONNX Runtime, and compile once."""

import numpy as np
import pytest

import tasks
import tilework
from tilework.cli.bench.engines import load_onnxruntime, tilework_runner
from tilework.graph.distance import distance


@pytest.mark.parametrize("name", tasks.TASKS)
def test_task_agrees_with_onnx_runtime_and_compiles_nothing_after_its_second_call(name, monkeypatch):
    path, perform = tasks.model_path(name), tasks.TASKS[name].perform
    run, calls = tilework_runner(tilework.compile(path)), []
    # A generation's first two calls differ in kind. The other tasks' calls differ only in size.
    free_calls = 2 if name.startswith("distilgpt2") else 1

    def watched(feeds):
        if len(calls) == free_calls:
            refuse = lambda *_: pytest.fail(f"call {len(calls) + 1} compiled something")  # noqa: E731
            monkeypatch.setattr("tilework.backends.cpu.backend.CpuBackend.compile_all", refuse)
        calls.append(None)
        return run(feeds)

    for found, wanted in zip(perform(watched), perform(load_onnxruntime(path, 2)), strict=True):
        if np.issubdtype(wanted.dtype, np.integer):
            np.testing.assert_array_equal(found, wanted)
        else:
            assert distance(found, wanted) < 1e-3
