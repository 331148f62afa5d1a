"""The CPU's native fast path for repeated launches: when it is taken, and that it does what the full path would."""

import _thread
import gc
import sys
import weakref
from types import ModuleType

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from runtime_checks import in_forked_child
from tilework import profiler
from tilework.backends.cpu.pool import pool
from tilework.language import launcher

options = ModuleType("options")


@pytest.fixture(autouse=True)
def full_paths(monkeypatch):
    """A list that gets an item for each launch that takes the full path."""
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    monkeypatch.delenv("TILEWORK_INTERPRET", raising=False)
    taken, launch = [], launcher.Launcher.launch
    monkeypatch.setattr(launcher.Launcher, "launch", lambda *all: taken.append(0) or launch(*all))
    return taken


@pytest.fixture
def axpy(full_paths):
    """A kernel that has a fast path for vectors of float64, a float and an int32."""

    @tw.jit
    def axpy(x, y, a, n=5, BLOCK: tl.constexpr = 1000):
        tl.check(n != 13, n)
        at = tl.program_id(0) * BLOCK
        y.store([at], a * x.load([at], [BLOCK]) + n)

    axpy[(1,)](np.ones(4), np.ones(4), 2.0)
    full_paths.clear()
    return axpy


def test_arguments_bind_as_in_python(axpy, full_paths):
    x, y = np.arange(4.0), np.zeros(4)
    for arguments, keywords, n in [
        ((x, y, 2.0), {}, 5),
        ((x, y, 2.0, -(2**31), int("1000")), {}, -(2**31)),
        ((), {"n": 0, "a": 2.0, "y": y, "x": x, "num_warps": 4}, 0),
        ((x, y), {"a": 2.0, "".join(["BL", "OCK"]): 1000}, 5),
    ]:
        assert axpy[(1,)](*arguments, **keywords).name == "axpy"
        np.testing.assert_array_equal(y, 2 * x + n)
    assert not full_paths


@pytest.mark.parametrize(
    ("count", "keywords", "message"),
    [(2, {}, "missing"), (6, {}, "too many"), (3, {"a": 2.0}, "multiple values"), (3, {"m": 1}, "unexpected keyword")],
)
def test_a_wrong_call_is_explained(axpy, count, keywords, message):
    with pytest.raises(tw.InputError, match=message):
        axpy[(1,)](*[np.ones(4), np.ones(4), 2.0, 5, 1000, 0][:count], **keywords)


@pytest.mark.parametrize("grid", [(3,), [3, 1], (np.int64(3), 1, 1), lambda named: (named["n"] - 2,), (0,), (3, 0)])
def test_every_form_of_grid(axpy, full_paths, grid):
    axpy[grid](np.ones(4000), y := np.zeros(4000), 2.0)
    assert np.count_nonzero(y == 7) == np.count_nonzero(y) == (3000 if callable(grid) else 1000 * np.prod(grid))
    assert not full_paths


@pytest.mark.parametrize("grid", [(), 3, (1, 1, 1, 1), (-1,), (-1, -1), (1.0,), (2**70,), (2**16, 2**16), (0, 2**40)])
def test_a_wrong_grid_is_explained(axpy, grid):
    with pytest.raises(tw.InputError, match="a grid is a tuple"):
        axpy[grid](np.ones(4), np.ones(4), 2.0)


def test_an_exception_from_the_grid_is_passed_on(axpy):
    with pytest.raises(KeyError, match="absent"):
        axpy[lambda named: named["absent"]](np.ones(4), np.ones(4), 2.0)


def test_a_grid_function_may_launch_the_same_kernel(axpy, full_paths):
    def grid(named):
        gc.collect()
        axpy[(1,)](np.ones(4), inner, 3.0)
        return (1,)

    inner, outer = np.zeros((2, 4))
    axpy[grid](np.ones(4), outer, 2.0, 0)
    assert (inner.tolist(), outer.tolist(), full_paths) == ([8] * 4, [2] * 4, [])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.frombuffer(bytes(32)), "read-only"),
        (np.zeros(33, np.uint8)[1:].view(np.float64), "aligned"),
        (np.zeros(4, ">f8"), "plain numbers"),
        (bytearray(32), "must be an array"),
    ],
)
def test_an_unfit_array_is_refused(axpy, y, message):
    with pytest.raises(tw.InputError, match=message):
        axpy[(1,)](np.ones(4), y, 2.0)


def test_a_stride_that_is_not_whole_elements_is_refused(axpy):
    for _ in range(3):
        axpy[(1,)](np.ones(8)[::2], np.ones(4), 2.0)
    with pytest.raises(tw.InputError, match="aligned"):
        axpy[(1,)](np.zeros(4, "f8,i4")["f0"], np.ones(4), 2.0)


def test_another_rank_is_traced_anew(axpy):
    with pytest.raises(tw.CompileError):
        axpy[(1,)](np.ones((1, 4)), np.ones(4), 2.0)


def test_inputs_may_be_read_only_empty_or_adjacent(axpy, full_paths):
    whole = np.arange(8.0)
    axpy[(1,)](whole[:4], whole[4:], 2.0)
    assert whole[4:].tolist() == [5, 7, 9, 11]
    axpy[(1,)](np.frombuffer(bytes(32)), whole[4:], 2.0)
    axpy[(1,)](np.zeros(0), whole[:0], 2.0)
    assert (whole.tolist(), full_paths) == ([0, 1, 2, 3, 5, 5, 5, 5], [])


def test_scalars_keep_their_kinds(full_paths):
    @tw.jit
    def kernel(out, n, real, flag):
        out.store([0], n)
        out.store([1], real)
        out.store([2], flag)

    out = np.zeros(3)
    for n in (1, 7, 2**31, -(2**31) - 1, 2**62):
        for real, flag in [(0.1, True), (0.1, True), (0.1, True), (-1e39, False), (np.inf, True)]:
            kernel[(1,)](out, n, real, flag)
            assert out.tolist() == [n, float(np.float32(0.1)) if real == 0.1 else real * np.inf, flag]
    assert len(full_paths) == 3
    with pytest.raises(tw.InputError, match="fits in 64 bits"):
        kernel[(1,)](out, 2**64, 0.1, True)


def test_constants_that_compare_equal_or_were_changed_are_told_apart(full_paths):
    @tw.jit
    def kernel(out, VALUES: tl.constexpr):
        out.store([0], VALUES[0])

    changing, out = [0.0], np.ones(1)
    for values in [(0.0,), (-0.0,), changing, changing]:
        for _ in range(3):
            full_paths.clear()
            kernel[(1,)](out, values)
            assert repr(out.item()) == repr(values[0])
        assert not full_paths
        changing[0] += 1


def test_a_deleted_global_is_explained():
    @tw.jit
    def kernel(out):
        out.store([0], options.value)

    options.value = 3
    for _ in range(3):
        kernel[(1,)](np.zeros(1))
    del options.value
    with pytest.raises(tw.CompileError, match="value"):
        kernel[(1,)](np.zeros(1))


@pytest.mark.parametrize("name", ["TILEWORK_DEVICE", "TILEWORK_CPU", "TILEWORK_INTERPRET"])
def test_a_changed_variable_leaves_the_fast_path(axpy, full_paths, monkeypatch, name):
    monkeypatch.setenv(name, "")
    axpy[(1,)](np.ones(4), np.ones(4), 2.0)
    assert full_paths


def test_a_failed_check_is_reported_and_forgotten(axpy, full_paths):
    with pytest.raises(tw.InputError, match="a check in axpy failed, reporting 13"):
        axpy[(1,)](np.ones(4), np.ones(4), 2.0, 13)
    axpy[(1,)](np.ones(4), np.ones(4), 2.0)
    assert not full_paths


def test_a_failed_check_is_reported_under_the_profiler(axpy, full_paths, tmp_path):
    profiler.start(str(tmp_path / "profile"))
    try:
        with pytest.raises(tw.InputError, match="reporting 13"):
            axpy[(1,)](np.ones(4), np.ones(4), 2.0, 13)
    finally:
        profiler.finalize()
    assert not full_paths


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array, before=lambda: None):
        self._before, self.__dlpack__ = before, array.__dlpack__

    def __dlpack_device__(self):
        self._before()
        return 1, 0


def test_ctrl_c_in_a_guard_is_not_taken_for_a_failed_guard(axpy, full_paths):
    for _ in range(3):
        full_paths.clear()
        axpy[(1,)](Foreign(np.ones(4)), np.ones(4), 2.0)
    with pytest.raises(KeyboardInterrupt):
        axpy[(1,)](Foreign(np.ones(4), _thread.interrupt_main), np.ones(4), 2.0)
    assert not full_paths


def test_no_reference_is_kept(axpy):
    x, y, grid, real = np.ones(4), np.ones(4), [1], float("2.5")
    calls = [(x, y, real), (Foreign(x), y, real), (x, y, real, 1)] * 3

    def counts():
        for arguments in calls:
            compiled = axpy[lambda named: grid](*arguments)
        gc.collect()
        return [sys.getrefcount(each) for each in (x, y, grid, real, compiled, x.dtype, Foreign)]

    assert counts() == counts()


def test_a_fast_path_goes_with_its_kernel():
    @tw.jit
    def kernel(out):
        out.store([0], 1)

    alive = [weakref.ref(kernel[(1,)](np.zeros(1))) for _ in range(3)]
    kernel = None
    gc.collect()
    assert alive[0]() is None


def test_a_forked_child_starts_its_own_workers(axpy, full_paths):
    def check():
        axpy[(100,)](np.ones(100_000), y := np.zeros(100_000), 2.0)
        assert (y == 7).all()
        assert (pool().started, full_paths) == (pool().size, [])

    axpy[(1,)](np.ones(4), np.ones(4), 2.0)
    in_forked_child(check)
