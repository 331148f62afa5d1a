"""Work in a background thread, which is how large weights are packed."""

import subprocess
import sys
import threading

import pytest

from tilework.system.background import in_background

LATE_COMPILE = """
import atexit, sys, threading, numpy as np, onnx, tilework

def compile_and_run():
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[1, 1500] x) => (y) { y = MatMul(x, w) }'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.tri(1500, dtype=np.float32), "w"))
    print(tilework.compile(model).run({"x": np.ones((1, 1500), np.float32)})["y"][0, 1])

if sys.argv[1] == "at exit":
    atexit.register(compile_and_run)
else:
    threading.Thread(target=lambda: (threading.main_thread().join(), compile_and_run())).start()
"""


@pytest.mark.parametrize("is_long", [True, False])
def test_only_long_work_gets_a_thread(is_long):
    with in_background(lambda _: threading.get_ident(), is_long) as result:
        assert (result() != threading.get_ident()) == is_long


def test_the_works_error_is_the_callers():
    with pytest.raises(ZeroDivisionError), in_background(lambda _: 1 / 0, True) as result:
        result()


def test_the_callers_error_stops_the_work_and_waits_for_it():
    stopped = []
    with pytest.raises(KeyError), in_background(lambda unwanted: stopped.append(unwanted.wait(60)), True):
        raise KeyError
    assert stopped == [True]


@pytest.mark.parametrize("when", ["at exit", "in a thread"])
def test_a_model_compiles_after_the_main_thread_has_ended(when, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", LATE_COMPILE, when], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "1499.0", done.stderr
