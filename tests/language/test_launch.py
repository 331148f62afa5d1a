"""Arguments, grids, and never running stale code."""

import runpy
import threading
from collections import namedtuple
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from tilework.language import launcher

REPEATS = range(3)  # the later launches of a kind take the fast path


@tw.jit(do_not_specialize=["n"])
def axpy(x, y, a, n, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK
    y.store([at], a * x.load([at], [BLOCK]) + n)


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


@pytest.mark.parametrize("wrap", [Foreign, OldForeign])
def test_dlpack_arrays_are_used_in_place_whatever_their_strides(wrap):
    x = np.arange(12, dtype=np.float32)
    for step in (1, 1, 1, 2, -3):
        y, expected = np.zeros((2, 12), np.float32)
        axpy[(1,)](wrap(x[::step]), wrap(y[::step]), 2.0, 5)
        expected[::step] = 2 * x[::step] + 5
        np.testing.assert_array_equal(y, expected)


def test_a_grid_can_be_a_function_of_the_arguments_and_tritons_options_are_accepted():
    def grid(meta):
        return [tw.cdiv(len(meta["x"]), meta["BLOCK"])]

    for _ in REPEATS:
        axpy[grid](x := np.arange(50.0), y := np.zeros(50), n=0, a=3.0, num_warps=8, num_stages=2)
        np.testing.assert_array_equal(y, 3 * x)
    with pytest.raises(tw.InputError, match="unexpected keyword argument 'num_wraps'"):
        axpy[grid](x, y, 3.0, 0, num_wraps=8)


def test_a_repeated_launch_notices_every_change(monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    prepared, prepare = [], launcher.Launcher.prepare
    monkeypatch.setattr(launcher.Launcher, "prepare", lambda *all: prepared.append(0) or prepare(*all))

    def usual(**changes):
        return {"x": np.arange(400.0), "y": np.zeros(400), "a": 2.0, "n": 5, "BLOCK": 400} | changes

    whole = np.arange(401.0)
    changes = [{"n": 1}, {"n": 2**40}, {"a": 3}, {"a": True}, {"BLOCK": 8}, {"x": np.arange(800.0)[::2]}]
    for change in [*changes, {"x": np.arange(400)}, {"x": whole[:-1], "y": whole[1:]}]:
        for _ in REPEATS:
            prepared.clear()
            axpy[(1,)](**usual())
        assert not prepared
        x, y, a, n, block = (given := usual(**change)).values()
        expected = np.concatenate([(a * x + n)[:block], y[block:]])
        axpy[(1,)](**given)
        np.testing.assert_array_equal(y, expected, str(change))
        assert prepared
    for name, value in [("TILEWORK_INTERPRET", "1"), ("TILEWORK_CPU", "nonsense")]:
        prepared.clear()
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(tw.DeviceError) if name == "TILEWORK_CPU" else monkeypatch.context():
                axpy[(1,)](**usual())
        assert prepared


def test_a_repeated_launch_on_views_follows_their_strides_and_overlap():
    @tw.jit
    def kernel(x, y):
        y.store([0, 0], x.load([0, 0], [3, 300]) + 1)

    apart = [
        np.s_[0, :3, :300],
        np.s_[0, 1:7:2, 5:305],
        np.s_[0, ::-3, :300],
        np.s_[0, :3, :600:2],
        np.s_[0, :3, :299:-1],
    ]
    for source in [*apart, np.s_[1, 3:0:-1, 1:301], np.s_[1, :3, 300:0:-1]]:
        for _ in REPEATS:
            whole = np.arange(2 * 9 * 600).reshape(2, 9, 600)
            expected = whole[source] + 1
            kernel[(1,)](whole[source], whole[1, :3, :300])
            np.testing.assert_array_equal(whole[1, :3, :300], expected)


def test_launches_from_several_threads_keep_their_own_arguments():
    def work(number):
        for iteration in range(40):
            axpy[(64,)](np.ones(1024), y := np.zeros(1024), float(number), iteration + 2)
            right.append((y == number + iteration + 2).all())

    right, threads = [], [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert right == [True] * 120


def test_tuples_functions_and_annotated_scalars_as_arguments():
    Pair = namedtuple("Pair", "array scale")

    @tw.jit
    def kernel(pairs, out, function, tiny: tl.float64, small: tl.int64, nothing):
        tl.static_assert(small.dtype == tl.int64 and nothing is None and out.dtype.element_ty.is_fp64())
        out.store([0], function(sum(pair.array.load([0], [3]) * pair.scale for pair in pairs)) * tiny + small)

    pairs = Pair(np.arange(3.0), 2.0), Pair(np.ones(3), -3.0)
    kernel[(1,)](pairs, out := np.zeros(3), tl.abs, 2.0**-40 + 1, 2, None)
    assert out.tolist() == [n * (2.0**-40 + 1) + 2 for n in (3, 1, 1)]
    with pytest.raises(tw.InputError, match="'small' is declared int64"):
        kernel[(1,)](pairs, out, tl.abs, 1.0, 2.5, None)


def test_scalars_annotated_with_the_types_that_numpy_names_otherwise_or_lacks():
    @tw.jit
    def kernel(out, flag: tl.int1, half: tl.bfloat16):
        out.store([0], ~flag + half)

    kernel[(1,)](out := np.zeros(1), 1, 1.001)
    assert out == 1


@pytest.mark.parametrize("variant", ["attribute", "property", "method", "call"])
def test_what_a_frozen_class_reads_from_elsewhere_never_goes_stale(variant):
    @dataclass(frozen=True)
    class Frozen:
        shared = 0
        derived = property(lambda self: self.shared)

        def get(self):
            return self.shared

    @dataclass(frozen=True)
    class Called(Frozen):
        __call__ = Frozen.get

    @tw.jit
    def kernel(out, VARIANT: tl.constexpr):
        if VARIANT == "attribute":
            out.store([0], frozen.shared)
        else:
            value = frozen.derived if VARIANT == "property" else frozen.get() if VARIANT == "method" else called()
            out.store([0], value)

    frozen, called = Frozen(), Called()
    for value in (3, 3, 3, 4):
        Frozen.shared = value
        kernel[(1,)](out := np.zeros(1), variant)
        assert out == value


SCRIPT = """
import tilework as tw
import tilework.language as tl
OFFSET = tl.constexpr(1)
@tw.jit
def helper(x):
    return x * 10
@tw.jit
def kernel(out):
    out.store([0], helper(2) + OFFSET + options.extra + table[0])
"""


@pytest.mark.parametrize("table", [(0,), [0]], ids=["fixed", "mutable"])
def test_an_edit_to_a_kernel_a_helper_or_a_global_never_runs_stale_code(tmp_path, table):
    options, path = ModuleType("options"), tmp_path / "script.py"
    options.extra = 0

    def define(text):
        path.write_text(text)
        return runpy.run_path(str(path), {"options": options, "table": table})

    def result(kernel):
        for _ in REPEATS:
            kernel[(1,)](out := np.zeros(1, np.int32))
            yield out[0]

    kernel = define(SCRIPT)["kernel"]
    edited = define(SCRIPT.replace("* 10", "* 1000").replace("helper(2)", "helper(3)"))
    names = kernel.__wrapped__.__globals__
    assert set(result(kernel)) == {21}
    assert set(result(edited["kernel"])) == {3001}
    names["OFFSET"] = 2
    assert set(result(kernel)) == {22}
    names["helper"] = edited["helper"]
    assert set(result(kernel)) == {2002}
    options.extra = 500
    assert set(result(kernel)) == {2502}
    if isinstance(table, list):
        table[0] = 10_000
        assert set(result(kernel)) == {12502}
