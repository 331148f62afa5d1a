"""Tensors stay on a GPU across branches and loops, and only what decides those comes back."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from fault_cases import build, f32, floats, i64
from foreign_arrays import Foreign
from tilework.backends.gpu.dlpack import DeviceArray
from tilework.runtime import Queue

pytestmark = pytest.mark.toolchain
GROWING = """(float[n] x, int64 trips) => (all, rows, where) {
    all, rows = Loop(trips, yes, x) <body = step (int64 i, bool go, old) => (more, new, row) {
        odd = Mod(i, two)
        flag = Cast<to = 9>(odd)
        row = If(flag) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>
        new = Concat<axis = 0>(old, row)
        more = Less(i, two)
    }>
    where = NonZero(all)
}"""


@pytest.fixture
def transfers(monkeypatch):
    """The bytes of each read from the device, and of each write to it."""
    sizes = {"read": [], "write": []}

    def record(name, transfer):
        return lambda queue, buffer, host, *rest: (
            sizes[name].append(host.nbytes) or transfer(queue, buffer, host, *rest)
        )

    for name in sizes:
        monkeypatch.setattr(Queue, name, record(name, getattr(Queue, name)))
    return sizes


def expected(x):
    rows = np.stack([abs(x), -x, abs(x)])
    return (everything := np.concatenate([x, *rows])), rows, np.array(everything.nonzero())


def test_only_scalars_come_back_before_the_results(gpu, transfers):
    model, x = tw.compile(build(GROWING, yes=np.array(True), two=i64(2))), floats(100)
    transfers["write"].clear()
    results = model.run({"x": x, "trips": 9})
    assert [size for size in transfers["read"] if size >= x.nbytes] == [each.nbytes for each in results.values()]
    assert [size for size in transfers["write"] if size >= x.nbytes] == [x.nbytes]
    for found, wanted in zip(results.values(), expected(x), strict=True):
        assert_array_equal(found, wanted, strict=True)


def test_inputs_on_the_device_give_results_there_and_no_tensor_crosses(gpu, transfers):
    model, x = tw.compile(build(GROWING, yes=np.array(True), two=i64(2))), floats(100)
    feeds = {"x": Foreign(gpu, x), "trips": Foreign(gpu, i64(9))}
    transfers["write"].clear()
    results = model.run(feeds)
    assert max(transfers["read"] + transfers["write"]) < x.nbytes
    for found, wanted in zip(results.values(), expected(x), strict=True):
        assert isinstance(found, DeviceArray)
        assert_array_equal(np.asarray(found), wanted, strict=True)
    none = model.run(feeds | {"trips": 0})
    assert (np.asarray(none["all"]).tolist(), none["rows"].shape) == (x.tolist(), (0, 100))


def test_a_loop_reuses_its_buffers_without_waiting_for_the_whole_device(gpu, monkeypatch):
    """OpenCL and Level Zero have no such wait."""
    model, x = tw.compile(build(GROWING, yes=np.array(True), two=i64(2))), floats(100)
    monkeypatch.setattr(type(gpu._adapter), "synchronize", None)
    for _ in range(2):
        assert_array_equal(model.run({"x": x, "trips": 9})["all"], expected(x)[0], strict=True)


def test_a_miss_and_a_host_operator_read_inputs_that_are_on_the_device(gpu):
    text = (
        "(float[n,2] x, int64[1] axes) => (y) { sums = ReduceSum<keepdims = 0>(x, axes) u = Unique(sums) y = Neg(u) }"
    )
    model, x = tw.compile(build(text)), f32([[1, 2], [2, 1], [0, 7]])
    for axis in (0, 1):
        y = model.run({"x": Foreign(gpu, x), "axes": Foreign(gpu, i64([axis]))})["y"]
        assert_array_equal(np.asarray(y), -np.unique(x.sum(axis)), strict=True)
