"""The region evaluator, the text of regions and plans, and how a function grows with the cases that runs call for."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from fault_cases import build, f32, floats, i64
from random_programs import Evaluated
from tilework.executor.host.operators import DEFINITIONS
from tilework.graph.evaluate_regions import NoCase, evaluate_function
from tilework.graph.region_printer import function_text
from tilework.importer.regions.walk import Walk

DOUBLING = """(float[n] x, int64 trips, bool flag) => (all, sums) {
    all, sums = Loop(trips, "", x) <body = step (int64 i, bool go, old) => (go, new, sum) {
        new = If(flag) <
            then_branch = a () => (p) { p = Concat<axis = 0>(old, old) },
            else_branch = b () => (q) { q = Unique(old) }
        >
        sum = ReduceSum<keepdims = 0>(new)
    }>
}"""


def chain(link: str, count: int) -> str:
    """Repeat nodes, with their number in the place of `#` and the next number in the place of `@`."""
    return " ".join(link.replace("#", str(at)).replace("@", str(at + 1)) for at in range(count))


def steps_in(model: Evaluated) -> int:
    return len(list(model.function.body.walk()))


@pytest.mark.parametrize(
    ("trips", "flag", "last", "sums"),
    [
        (2, True, [3, 1, 3] * 4, [14, 28]),
        (2, False, [1, 3], [4, 4]),
        (0, True, [3, 1, 3], []),
        (-1, True, [3, 1, 3], []),
    ],
)
def test_the_evaluator_loops_branches_and_calls_the_host(trips, flag, last, sums):
    feeds = {"x": f32([3, 1, 3]), "trips": i64(trips), "flag": np.array(flag)}
    results = evaluate_function(Evaluated(build(DOUBLING)).function, feeds, DEFINITIONS)
    assert_array_equal(results["all"], f32(last), strict=True)
    assert_array_equal(results["sums"], f32(sums), strict=True)


def test_the_evaluator_shows_what_it_met_where_no_case_fits():
    model = Evaluated(build("(float[n] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"))
    feeds = {"x": floats(6), "shape": i64([-1, 2])}
    with pytest.raises(NoCase) as raised:
        evaluate_function(model.function, feeds, DEFINITIONS)
    assert (raised.value.dimensions, raised.value.values["shape"].tolist()) == ({"n": 6}, [-1, 2])
    assert_array_equal(model.run(feeds)["y"], floats(6).reshape(3, 2), strict=True)
    assert model.misses == 1


def test_the_evaluator_refuses_rows_of_different_shapes():
    body = "body = b (int64 i, bool go) => (go, row) { row = Range(zero, i, one) }"
    model = Evaluated(build(f'(int64 trips) => (y) {{ y = Loop(trips, "") <{body}> }}', zero=i64(0), one=i64(1)))
    with pytest.raises(tw.InputError, match="cannot stack"):
        model.run({"trips": i64(2)})


def test_the_text_of_a_function_nests_its_regions_and_sets_each_variable_before_its_use():
    text = function_text(Evaluated(build(DOUBLING)).function)
    assert text.startswith("function(v0 'x': float32[n], v1 'trips': int64[], v2 'flag': bool[]):\n")
    marks = ["= loop v", "= if v2:", "else:", "= host Unique("]
    lines = [next(line for line in text.splitlines() if mark in line) for mark in marks]
    loop, branch, otherwise, host = (len(line) - len(line.lstrip()) for line in lines)
    assert loop < branch == otherwise < host
    first_mentions = {found[1]: found[2] for found in reversed(list(re.finditer(r"\b(v\d+)( '|: |)", text)))}
    assert [name for name, declaration in first_mentions.items() if not declaration] == []


def test_a_dump_has_the_regions_and_a_plan_whose_calls_name_their_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_DUMP", str(tmp_path))
    tw.compile(build(DOUBLING))
    (plan,) = [each for each in tmp_path.rglob("9-plan.txt") if each.with_name("0-regions.txt").exists()]
    assert plan.with_name("0-regions.txt").read_text() == function_text(Evaluated(build(DOUBLING)).function)
    lines = plan.read_text().splitlines()
    assert [line.partition(":")[0] for line in lines] == list(map(str, range(len(lines))))
    assert any(re.search(r"HOST .*# Unique", line) for line in lines)
    jumps = [(at, int(found[1])) for at, line in enumerate(lines) if (found := re.search(r"JUMP\w* (\d+)", line))]
    assert sum(target < at for at, target in jumps) == 1
    blocks = set(re.findall(r"block-\w+", "\n".join(lines)))
    assert blocks == {each.name for each in plan.parent.glob("block-*")} != set()


def test_cases_of_different_ranks_rejoin_so_that_a_chain_of_them_stays_linear():
    link = """at# = NonMaxSuppression(boxes, s#, most, half, zero)  column# = Gather<axis = 1>(at#, two)
        kept# = Squeeze(column#)  picked# = Gather<axis = 2>(s#, kept#)  total# = ReduceSum<keepdims = 0>(picked#)
        none# = Mul(total#, zero)  s@ = Add(s#, none#)"""
    count, constants = 12, {"most": i64(9), "half": f32(0.5), "zero": f32(0), "two": i64([2])}
    header = f"(float[1,n,4] boxes, float[1,1,n] s0) => ({chain('kept#,', count)} s{count})"
    model = Evaluated(build(f"{header} {{ {chain(link, count)} }}", **constants))
    boxes, before = f32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]]), steps_in(model)
    for scores, kept in (([-1, 2, -1], 1), ([1, 2, 3], [2, 1, 0]), ([-1, -1, -1], []), ([5, -1, -1], 0)):
        results = model.run({"boxes": boxes, "s0": f32([[scores]])})
        for at in range(count):
            assert_array_equal(results[f"kept{at}"], i64(kept), strict=True)
    assert model.misses <= 2 * count
    assert steps_in(model) <= 3 * before


def test_cases_that_leave_different_work_rejoin_too():
    link = """kept# = Compress(x#, keep)  count# = Size(kept#)  many# = Greater(count#, one)
        y# = If(many#) <then_branch = a () => (p) { p = Unique(x#) }, else_branch = b () => (q) { q = Neg(x#) }>
        x@ = Abs(y#)"""
    model = Evaluated(build(f"(float[n] x0, bool[m] keep) => (x10) {{ {chain(link, 10)} }}", one=i64(1)))
    for keep, expected in [([1, 0, 0], [3, 1, 2]), ([1, 1, 0], [1, 2, 3])] * 3:
        assert_array_equal(model.run({"x0": f32([3, 1, 2]), "keep": np.array(keep, bool)})["x10"], f32(expected))
    assert steps_in(model) <= 20 * 10


def test_a_new_case_leaves_those_further_down_in_use():
    text = """(float[n] x, int64[1] start) => (y) {
        part = Slice(x, start, end)  total = ReduceSum(part)  whole = Cast<to = 7>(total)
        axes = Unique(whole)  y = ReduceSum<keepdims = 0>(table, axes)
    }"""
    model = Evaluated(build(text, end=i64([99]), table=(table := f32([[1, 2], [3, 4]]))))
    for start, misses in ((1, 2), (-1, 3), (-2, 4)):
        assert_array_equal(model.run({"x": f32([0, 0, 1]), "start": i64([start])})["y"], table.sum(1), strict=True)
        assert model.misses <= misses


def test_nested_loops_whose_states_grow_do_not_double_the_work_with_each_level(monkeypatch):
    depth, nodes = 10, "out0 = Neg(x)"
    for at in range(1, depth + 1):
        body = f"(int64 i, bool go, old) => (go, new) {{ {nodes} new = Concat<axis = 0>(old, out{at - 1}) }}"
        nodes = f'out{at} = Loop(trips, "", x) <body = step {body}>'
    scopes, convert = [], Walk.scope
    monkeypatch.setattr(Walk, "scope", lambda walk, builder: scopes.append(builder) or convert(walk, builder))
    model = Evaluated(build(f"(float[1] x, int64 trips) => (out{depth}) {{ {nodes} }}"))
    assert len(scopes) <= depth**2
    assert_array_equal(model.run({"x": f32([2]), "trips": i64(1)})[f"out{depth}"], f32([2] * depth + [-2]))
