"""Checks of a whole process's memory, each in an interpreter of its own."""

import subprocess
import sys
import tempfile

import numpy as np
import onnx

from fault_cases import build, floats

_PRELUDE = """
import resource, sys, numpy as np, onnx.parser, tilework as tw
def megabytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) >> 10
def allow(more):
    resource.setrlimit(resource.RLIMIT_AS, (megabytes("VmSize") + more << 20, resource.RLIM_INFINITY))
def run(model, size):
    model.run({"x": np.ones((size, 1), np.float32)})
"""


def _in_a_process(code: str, model: onnx.ModelProto) -> None:
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        done = subprocess.run([sys.executable, "-c", _PRELUDE + code, file.name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr.strip().rpartition("\n")[2]


def _wide_inside() -> onnx.ModelProto:
    """Its arena takes 1 MB for every 1024 rows."""
    graph = """(float[n,1] x) => (float[n,1] y) {
        wide = MatMul(x, a)
        y = MatMul(wide, b)
    }"""
    return build(graph, a=floats(1, 256), b=floats(256, 1))


def check_lack_of_memory_is_not_called_damage() -> None:
    weights = np.random.default_rng().random(16 << 20, np.float32)  # 64 MB, and never in the cache
    code = """
tw.compile(onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 19]> g (float x) => (float y) { y = Neg(x) }'))
allow(100)
try:
    tw.compile(sys.argv[1])
except (MemoryError, tw.TileworkError) as error:
    assert "damaged" not in str(error), error
"""
    _in_a_process(code, build("(float[1] x) => (float[?] y) { y = Add(x, w) }", w=weights))


def check_memory_comes_back_after_a_huge_request() -> None:
    code = """
model = tw.compile(sys.argv[1])
run(model, 8)
before = megabytes("VmRSS")
run(model, 500 << 10)
for _ in range(1000):
    run(model, 8)
assert megabytes("VmRSS") < before + 100, f"{before} MB became {megabytes('VmRSS')} MB"
"""
    _in_a_process(code, _wide_inside())


def check_runs_leak_nothing_however_they_end() -> None:
    graph = """(int64 count, float[n] x, int64[1] axes) => (y, all, sum) {
        y, all = Loop(count, , x) <body = b (int64 i, bool go, float[n] s) => (go, t, u) {
            u = Gather(x, i) t = Add(s, u) }>
        sum = ReduceSum(x, axes) }"""
    code = """
import contextlib
from unittest import mock
from tilework.executor.executable import Executable
model = tw.compile(sys.argv[1], threads=1)
def feeds(count, size=4, axis=0):
    return {"count": np.array(count), "x": np.ones(size, np.float32), "axes": np.array([axis])}
def stop(*_):
    raise KeyboardInterrupt
def serve(times):
    good, other, failing, wrong, missing = feeds(3), feeds(2, 70), feeds(9), feeds(3, (2, 2)), feeds(3, axis=-1)
    for _ in range(times):
        model.run(good), model.run(other)
        for each in failing, wrong, missing:
            with contextlib.suppress(tw.InputError, KeyboardInterrupt):
                model.run(each)
model.run(feeds(3))
with mock.patch.object(Executable, "_add_case", stop):  # so that the same request misses every time
    serve(500)
    before = megabytes("VmRSS"), sys.getallocatedblocks()
    serve(5000)
assert megabytes("VmRSS") <= before[0] + 1, f"{before[0]} MB became {megabytes('VmRSS')} MB"
assert sys.getallocatedblocks() < before[1] + 2000, f"{before[1]} blocks became {sys.getallocatedblocks()}"
"""
    _in_a_process(code, build(graph))


def check_a_loop_that_does_not_fit_leaves_the_model_usable() -> None:
    graph = """(int64 count, float[n] x) => (y) {
        y = Loop(count, , x) <body = b (int64 i, bool go, float[?] s) => (go, float[?] t) {
            t = Concat<axis = 0>(s, s) }> }"""
    code = """
model = tw.compile(sys.argv[1], threads=1)
def doubled(count):
    return len(model.run({"count": np.array(count), "x": np.ones(3, np.float32)})["y"])
doubled(2)
allow(100)
try:
    doubled(100)
except MemoryError:
    assert doubled(20) == 3 << 20
else:
    assert False
"""
    _in_a_process(code, build(graph))


def check_a_request_that_fits_the_cap_runs_after_a_smaller_one() -> None:
    code = """
model = tw.compile(sys.argv[1], threads=1)
allow(800)
run(model, 300 << 10)
run(model, 310 << 10)
"""
    _in_a_process(code, _wide_inside())


def _wide_results() -> onnx.ModelProto:
    """Each of its two results takes 1 MB for every 1024 rows."""
    return build("(float[n,1] x) => (y, z) { y = Add(x, a) z = Mul(x, a) }", a=floats(256))


def check_results_that_fit_the_cap_are_made_and_those_that_do_not_are_freed() -> None:
    code = """
import gc
model = tw.compile(sys.argv[1], threads=1)
run(model, 1)
gc.disable()
before = megabytes("VmSize")
allow(168)
run(model, 80 << 10)
try:
    run(model, 100 << 10)
except MemoryError:
    pass
else:
    assert False
assert megabytes("VmSize") < before + 70, "the failed run's first result is still held"
"""
    _in_a_process(code, _wide_results())


def check_a_result_that_outlives_its_model_keeps_only_its_own_memory() -> None:
    code = """
model = tw.compile(sys.argv[1], threads=1)
kept = model.run({"x": np.ones((1024, 1), np.float32)})
before = megabytes("VmSize")
large = model.run({"x": np.ones((40 << 10, 1), np.float32)})
del large["y"]
model.close()
del large
assert megabytes("VmSize") < before + 20
"""
    _in_a_process(code, _wide_results())
