"""How much working memory a model holds, counted at the allocator."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilework as tw
from fault_cases import build, floats
from tilework.backends.cpu.driver import ALLOCATOR
from tilework.backends.cpu.native.loading import permanent_code
from tilework.backends.cpu.native.system import map_block, unmap_block
from tilework.backends.cpu.native.types import FunctionPtr, Ptr
from tilework.executor.contexts import PERIOD
from working_memory import LARGE, MB, SMALL, A, B, Ledger, check_wide, wide_inside


@pytest.fixture
def ledger(monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    counted, mapped, code = Ledger(), set(), permanent_code(map_block, unmap_block)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
    def mapping(size):
        if counted.held + size > counted.cap:
            return None
        mapped.add(address := int(code.function(map_block)(size)))
        counted.add(size)
        return address

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    def unmapping(address, size):
        if address in mapped:  # or else it is an earlier test's
            mapped.remove(address)
            counted.remove(size)
        code.function(unmap_block)(Ptr(address), size)

    ALLOCATOR.map, ALLOCATOR.unmap = (ctypes.cast(each, FunctionPtr) for each in (mapping, unmapping))
    yield counted
    ALLOCATOR.map = ALLOCATOR.unmap = None


def run_small(model, periods=2):
    for _ in range(periods * (PERIOD + 1)):
        check_wide(model, SMALL)


def test_an_arena_shrinks_after_small_requests_and_grows_again(ledger):
    model = tw.compile(wide_inside())
    for _ in range(2):
        check_wide(model, LARGE)
        assert ledger.held > 8 * MB
        run_small(model)
        assert ledger.held == 0


def test_an_arena_shrinks_to_what_middling_requests_need(ledger):
    model = tw.compile(wide_inside())
    check_wide(model, LARGE)
    for _ in range(3 * PERIOD // 8):
        for rows in [LARGE // 4] + [SMALL] * 7:
            check_wide(model, rows)
    assert 2 * MB < ledger.held < 3 * MB


@pytest.mark.parametrize("gap", [1, 10, PERIOD - 1])
def test_large_and_small_requests_in_turn_map_one_arena(ledger, gap):
    model = tw.compile(wide_inside())
    for number in range(5 * PERIOD):
        check_wide(model, SMALL if number % (gap + 1) else LARGE // 4)
    assert ledger.count == 1


def test_the_old_arena_is_freed_before_a_larger_one_is_mapped(ledger):
    model = tw.compile(wide_inside())
    check_wide(model, LARGE)
    check_wide(model, 3 * LARGE)
    assert 24 * MB < ledger.peak < 25 * MB


def test_room_to_spare_and_other_models_arenas_give_way_to_a_request_that_fits(ledger):
    model, other = tw.compile(wide_inside()), tw.compile(wide_inside())
    ledger.cap = 12 * MB
    for each, rows in [(model, LARGE), (model, LARGE + 100), (other, LARGE), (model, LARGE)]:
        check_wide(each, rows)


def test_a_model_works_after_a_request_that_does_not_fit(ledger):
    model, ledger.cap = tw.compile(wide_inside()), 12 * MB
    check_wide(model, LARGE)
    with pytest.raises(MemoryError):
        check_wide(model, 2 * LARGE)
    check_wide(model, SMALL)
    check_wide(model, LARGE)


def test_the_contexts_of_a_burst_are_freed(ledger, monkeypatch):
    model, together, add = tw.compile(wide_inside(), threads=1), threading.Barrier(4), ledger.add
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as threads:
        patch.setattr(ledger, "add", lambda size: (together.wait(60), add(size)))
        list(threads.map(check_wide, [model] * 4, [LARGE // 4] * 4))
    assert ledger.held > 8 * MB
    for _ in range(3 * PERIOD):
        check_wide(model, LARGE // 4)
    assert 2 * MB < ledger.held < 3 * MB


def test_contexts_that_are_always_busy_shrink_too(ledger):
    model = tw.compile(wide_inside(), threads=1)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check_wide, [model] * 8, [LARGE] * 8))
        list(threads.map(run_small, [model] * 4))
    assert ledger.held == 0


def test_a_plan_that_no_longer_runs_frees_its_arena(ledger):
    proto = wide_inside()
    proto.graph.input.extend(build("(float[1,256] a) => (y) { y = Neg(a) }").graph.input)
    model = tw.compile(proto)
    model.run({"x": floats(LARGE, 1), "a": A})  # giving an initializer takes another plan
    assert ledger.held > 8 * MB
    run_small(model)
    assert ledger.held == 0


def two_plans():
    """A function that runs the general plan, or the one that broadcasts `e`."""
    graph = "(float[n,1] x, float[k,1] e) => (y) { h = MatMul(x, a) p = MatMul(h, b) y = Add(p, e) }"
    model = tw.compile(build(graph, a=A, b=B))

    def run(rows, broadcast):
        x = np.ones((rows, 1), np.float32)
        assert_allclose(model.run({"x": x, "e": x[:1] if broadcast else x})["y"], x @ (A @ B) + 1, 1e-3)

    return run


def test_an_idle_plan_frees_its_arena_before_another_maps_one(ledger):
    run = two_plans()
    for broadcast in (False, True, False):
        for _ in range(2 * PERIOD + 2):
            run(LARGE // 4, broadcast)
    assert ledger.count == 3
    assert ledger.peak < 3 * MB


@pytest.mark.parametrize(("growth", "most"), [(0, 3), (8, 8)])
def test_plans_that_take_turns_keep_their_arenas(ledger, growth, most):
    run = two_plans()
    for number in range(3 * PERIOD):
        run(LARGE // 4 + growth * number, number % 2)
    assert ledger.count <= most


def test_a_branch_that_is_no_longer_taken_frees_its_arena(ledger):
    graph = """(float[n,1] x, bool wide) => (y) { y = If(wide) <
        then_branch = t () => (float[n,1] p) { h = MatMul(x, a) p = MatMul(h, b) },
        else_branch = e () => (float[n,1] q) { q = Neg(x) }> }"""
    model, x = tw.compile(build(graph, a=A, b=B)), floats(LARGE, 1)
    assert_allclose(model.run({"x": x, "wide": True})["y"], x @ (A @ B), 1e-3, 1e-3)
    assert ledger.held > 8 * MB
    for _ in range(3 * PERIOD):
        model.run({"x": x, "wide": False})
    assert ledger.held == 0


def test_a_loop_reuses_its_large_tensors_in_every_iteration_and_run(ledger):
    graph = """(float[n] x, int64 count) => (y) {
        y = Loop(count, , x) <body = l (int64 i, bool go, float[n] v) => (go, float[n] w) { w = Neg(v) }> }"""
    model, x = tw.compile(build(graph)), floats(MB // 4)
    for _ in range(3):
        assert_allclose(model.run({"x": x, "count": np.int64(9)})["y"], -x)
    assert ledger.count == 2
    for _ in range(3 * PERIOD):
        model.run({"x": x[:8], "count": np.int64(9)})
    assert ledger.held == 0


def test_one_block_writes_straight_into_its_results(ledger):
    x = floats(MB)
    assert_allclose(tw.compile(build("(float[n] x) => (y) { y = Neg(x) }")).run({"x": x})["y"], -x)
    assert ledger.count == 0


def test_closing_a_model_frees_its_arena_at_once(ledger):
    gc.disable()
    try:
        with tw.compile(wide_inside()) as model:
            check_wide(model, LARGE)
            assert ledger.held > 8 * MB
        assert ledger.held == 0
    finally:
        gc.enable()


def test_a_long_loop_does_not_age_the_block_before_it(ledger):
    graph = """(float[n,1] x, int64 count) => (y) { h = MatMul(x, a) p = MatMul(h, b)
        y = Loop(count, , p) <body = l (int64 i, bool go, float[n,1] v) => (bool on, float[n,1] w) {
            on = Identity(go) w = Neg(v) }> }"""
    model = tw.compile(build(graph, a=A, b=B))
    for _ in range(3):
        model.run({"x": floats(LARGE // 4, 1), "count": np.int64(3 * PERIOD)})
    assert ledger.count == 1
