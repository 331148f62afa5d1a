"""Models that are not one graph: control flow, sequences, and sizes, ranks or axes that depend on data."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from fault_cases import build, f32, floats, i64
from tilework.api.compile import compile_model
from tilework.inspection.observed import Observer
from tilework.system import limits


def watched(text, opset=19, **constants):
    """A model, and the list that receives each plan that is made for it."""
    observer = Observer()
    return compile_model(build(text, opset, **constants), observer=observer), observer.plans


def same(results, *expected):
    assert len(results) == len(expected)
    for found, wanted in zip(results.values(), expected, strict=True):
        assert_array_equal(found, wanted, strict=True)


def test_a_size_from_data_is_a_dimension_and_everything_is_compiled_before_the_first_run(forbid_compiling):
    model = tw.compile(
        build("(float[n,2] x) => (int64[2,?] at, float[?] y) { at = NonZero(x) t = Transpose(at) y = GatherND(x, t) }")
    )
    forbid_compiling()
    for x in (floats(9, 2).clip(0), floats(40, 2).clip(0), f32([[0, 0]]), floats(0, 2), f32([[0, np.nan]])):
        same(model.run({"x": x}), np.array(x.nonzero()), x[x != 0])


def test_shape_inputs_are_dimensions_too():
    model, plans = watched("(float[n] x, int64[2] shape) => (float[?,?] y) { r = Reshape(x, shape) y = Transpose(r) }")
    for shape in ([2, 6], [4, 3], [5, 7], [-1, 2], [-1, 5]):
        x = floats(abs(np.prod(shape)) * (3 if -1 in shape else 1))
        same(model.run({"x": x, "shape": i64(shape)}), x.reshape(shape).T)
    assert len(plans) == 2  # one with -1, and one without
    with pytest.raises(tw.InputError, match=r"cannot reshape \(12,\) to \(5, 5\)"):
        model.run({"x": floats(12), "shape": i64([5, 5])})


def test_slice_bounds_of_every_kind_need_only_a_few_plans():
    model, plans = watched("(float[n] x, int64[1] a, int64[1] b) => (float[?] y) { y = Slice(x, a, b) }")
    x = floats(9)
    for a, b in [(a, b) for a in range(0, 14) for b in (-3, -4, 4, 5, 6, 20, 21)] + [(2, 2**63 - 1), (-(2**63), -1)]:
        same(model.run({"x": x, "a": i64([a]), "b": i64([b])}), x[a:b])
    assert len(plans) <= 12


def test_an_input_that_decides_an_axis_is_specialised_and_data_is_not():
    model, plans = watched("(float[n,3] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    for seed, axis in enumerate([0, 1, 0, 1]):
        x = floats(4 + seed, 3, seed=seed)
        same(model.run({"x": x, "axes": i64([axis])}), x.sum(axis))
    assert len(plans) == 2


def test_an_input_of_unknown_rank_gets_a_plan_for_each():
    model, plans = watched("(float[] x) => (float[] y) { y = Relu(x) }")
    assert model.inputs[0].shape is None
    for shape in [(2,), (3,), (4,), (5,), (), (2, 2)]:
        same(model.run({"x": np.asarray(floats(*shape))}), np.asarray(floats(*shape).clip(0)))
    assert len(plans) == 3


def test_weights_of_open_shape_are_specialised():
    model = tw.compile(build("(float[1,1,n] x, float[1,1,k] w) => (float[1,1,?] y) { y = Conv(x, w) }"))
    for taps in (2, 3):
        x, w = floats(1, 1, 8), floats(1, 1, taps, seed=1)
        same(model.run({"x": x, "w": w}), np.correlate(x[0, 0], w[0, 0])[None, None])


def test_what_follows_branches_of_different_rank_is_specialised_for_each():
    model = tw.compile(
        build("""(bool flag, float[2,3] x) => (float[] y) {
            t = If(flag) <
                then_branch = a () => (float[2,3] p) { p = Neg(x) },
                else_branch = b () => (float q) { q = ReduceSum<keepdims = 0>(x) }
            >
            y = Add(t, t)
        }""")
    )
    x = floats(2, 3)
    for flag in (True, False, True):
        same(model.run({"flag": np.array(flag), "x": x}), np.asarray(-2 * x if flag else 2 * x.sum()))


def test_a_branch_on_a_size_is_inlined_with_one_plan_for_each_outcome():
    model, plans = watched(
        """(float[n] x) => (float[n] y) {
            n = Size(x)
            long = Greater(n, limit)
            y = If(long) <then_branch = a () => (float[n] p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>
        }""",
        limit=i64(8),
    )
    for n in (20, 3, 8, 9, 5, 2):
        same(model.run({"x": floats(n)}), -floats(n) if n > 8 else abs(floats(n)))
    assert (len(plans), model.host_nodes) == (2, [])


def test_a_branch_that_is_not_taken_cannot_fail_the_run():
    model = tw.compile(
        build("""(bool flag, float[3] x, int64 at) => (float y) {
            y = If(flag) <
                then_branch = a () => (float p) { p = Gather(x, at) },
                else_branch = b () => (float q) { q = ReduceMax<keepdims = 0>(x) }
            >
        }""")
    )
    same(model.run({"flag": False, "x": f32([1, 5, 2]), "at": 7}), f32(5))
    with pytest.raises(tw.InputError, match="index 7 is out of range"):
        model.run({"flag": True, "x": f32([1, 5, 2]), "at": 7})


def test_a_state_that_grows_compiles_once_however_long_the_loop():
    model, plans = watched("""(int64 trips, float[2] x) => (float[?] all) {
        all = Loop(trips, "", x) <body = step (int64 i, bool go, float[?] old) => (bool go, float[?] new) {
            real = Cast<to = 1>(i)
            more = Add(x, real)
            new = Concat<axis = 0>(old, more)
        }>
    }""")
    x = floats(2)
    same(model.run({"trips": 50, "x": x}), np.concatenate([x, *(x + i for i in range(50))]))
    same(model.run({"trips": 0, "x": x}), x)
    assert len(plans) == 1


def test_nested_loops_read_outer_values_and_stop_on_their_condition():
    model = tw.compile(
        build(
            """(float[2] x, int64 trips) => (float[2] last, float[?,2] seen) {
            last, seen = Loop("", yes, x) <body = outer (int64 i, bool go, float[2] s) => (bool more, t, float[2] u) {
                t = Loop(trips, "", s) <body = inner (int64 j, bool on, float[2] v) => (on, w) { w = Add(v, x) }>
                u = Identity(t)
                peak = ReduceMax<keepdims = 0>(t)
                more = Less(peak, limit)
            }>
        }""",
            yes=np.array(True),
            limit=f32(20),
        )
    )
    same(model.run({"x": f32([1, 2]), "trips": 3}), f32([10, 20]), f32([[4, 8], [7, 14], [10, 20]]))


def test_no_steps_give_empty_stacks_of_the_right_shape():
    body = "body = b (int64 i, bool go) => (bool go, float[3] seen) { seen = Neg(x) }"
    looped = tw.compile(build(f'(int64 trips, float[3] x) => (y) {{ y = Loop(trips, "") <{body}> }}'))
    same(looped.run({"trips": 0, "x": floats(3)}), floats(0, 3))
    body = "body = b (float[3] row) => (seen) { seen = Concat<axis = 0>(row, row) }"
    scanned = tw.compile(build(f"(float[n,3] x) => (y) {{ y = Scan(x) <num_scan_inputs = 1, {body}> }}"))
    same(scanned.run({"x": floats(0, 3)}), floats(0, 6))


def test_scan_follows_its_axes_and_directions():
    model = tw.compile(
        build("""(float[2] start, float[2,n] x) => (float[2] total, float[2,n] running) {
            total, running = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [1], scan_output_directions = [1],
                body = b (float[2] s, float[2] row) => (t, u) { t = Add(s, row) u = Identity(t) }
            >
        }""")
    )
    x = floats(2, 5)
    same(model.run({"start": f32([0, 0]), "x": x}), x.sum(1), x.cumsum(1)[:, ::-1])


def test_a_sequence_of_known_length_is_no_work_for_the_host():
    model, plans = watched(
        """(float[n,6] x) => (float[n,2] y) {
            parts = SplitToSequence<axis = 1>(x, two)
            a = SequenceAt(parts, zero)
            b = SequenceAt(parts, two)
            y = Sub(a, b)
        }""",
        two=i64(2),
        zero=i64(0),
    )
    x = floats(4, 6)
    same(model.run({"x": x}), x[:, :2] - x[:, 4:])
    assert (len(plans), model.host_nodes) == (1, [])


def test_sequences_and_optionals_as_inputs_and_outputs():
    model = tw.compile(
        build("""(seq(float[?]) parts, optional(float[2]) extra, int64 at) => (seq(float[?]) more, bool had) {
            had = OptionalHasElement(extra)
            one = SequenceAt(parts, at)
            negated = Neg(one)
            more = SequenceInsert(parts, negated)
        }""")
    )
    assert [(x.kind, x.optional) for x in model.inputs] == [("sequence", False), ("tensor", True), ("tensor", False)]
    parts = [floats(2), floats(5)]
    results = model.run({"parts": parts, "at": -1})
    assert [x.tolist() for x in results["more"]] == [x.tolist() for x in (*parts, -parts[1])]
    assert not results["had"]
    assert not any(np.shares_memory(a, b) for a, b in zip(parts, results["more"], strict=False))
    assert model.run({"parts": parts, "at": 0, "extra": floats(2)})["had"]
    with pytest.raises(tw.InputError, match=r"SequenceAt .* position 2 is out of range"):
        model.run({"parts": parts, "at": 2})
    with pytest.raises(tw.InputError, match="takes a list of arrays"):
        model.run({"parts": floats(2, 2), "at": 0})


def test_results_belong_to_the_caller():
    branches = "then_branch = a () => (x, c, x) {}, else_branch = b () => (x, c, x) {}"
    model = tw.compile(build(f"(bool flag, float[2] x) => (p, q, r) {{ p, q, r = If(flag) <{branches}> }}", c=f32([7])))
    x = floats(2)
    for result in model.run({"flag": True, "x": x}).values():
        result += 1
    same(model.run({"flag": True, "x": x}), floats(2), f32([7]), floats(2))


def test_what_follows_a_host_operator_compiles_once():
    model, plans = watched("(int64[n] x) => (int64[?] y) { u = Unique(x) y = Neg(u) }")
    for x in ([3, 1, 3], [5, 6, 7, 8, 5], [2], []):
        same(model.run({"x": i64(x)}), -np.unique(i64(x)))
    assert len(plans) == 1


def test_an_unsupported_node_in_a_subgraph_fails_the_compile():
    branches = "then_branch = a () => (p) { p = acme.Twiddle(x) }, else_branch = b () => (q) { q = Neg<speed = 1>(x) }"
    with pytest.raises(tw.ModelError, match=r"2 nodes(.|\n)*(Twiddle(.|\n)*speed|speed(.|\n)*Twiddle)"):
        tw.compile(build(f"(bool flag, float[2] x) => (y) {{ y = If(flag) <{branches}> }}"))


def test_blocks_are_kept_in_the_disk_cache(forbid_compiling):
    source = build("(float[n] x, bool[n] keep) => (float[?] y) { t = Mul(x, w) y = Compress(t, keep) }", w=f32([3.25]))
    tw.compile(source)
    forbid_compiling()
    same(tw.compile(source).run({"x": f32([1, 2, 4]), "keep": [True, False, True]}), f32([3.25, 13]))


def test_a_scan_of_nothing_has_the_shape_that_its_body_gives_for_these_inputs():
    model = tw.compile(
        build(
            """(int64[n,m,2] x, int64[1] axes) => (y) {
            y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [1], body = b (row) => (sums) {
                head = Slice(row, zero, three)
                sums = ReduceSum<keepdims = 0>(head, axes)
            }>
        }""",
            zero=i64([0]),
            three=i64([3]),
        )
    )
    for n, m, axis in [(0, 1, 1), (1, 2, 1), (0, 5, 1), (1, 5, 0), (0, 2, 1), (0, 4, 0)]:
        x = np.arange(n * m * 2).reshape(n, m, 2)
        same(model.run({"x": x, "axes": i64([axis])}), x[:, :3].sum(axis + 1).T)


def test_an_error_in_a_scan_names_the_scan():
    scan = "Scan(a, b) <num_scan_inputs = 2, body = step (p, q) => (r) { r = Add(p, q) }>"
    model = tw.compile(build(f"(float[n] a, float[m] b) => (y) {{ y = {scan} }}"))
    with pytest.raises(tw.InputError, match=r"Scan \(ai.onnx\) 'Scan:y': its scanned inputs have different lengths"):
        model.run({"a": floats(2), "b": floats(3)})


def test_an_invalid_constant_in_a_branch_fails_only_the_runs_that_take_it():
    branches = "then_branch = a () => (p) { p = Reshape(c, two) }, else_branch = b () => (q) { q = Neg(x) }"
    model = tw.compile(
        build(f"(bool flag, float[2] x) => (y) {{ y = If(flag) <{branches}> }}", c=floats(3), two=i64([2]))
    )
    with pytest.raises(tw.InputError, match=r"cannot reshape \(3,\) to \(2,\)"):
        model.run({"flag": True, "x": floats(2)})
    same(model.run({"flag": False, "x": floats(2)}), -floats(2))


def test_a_loop_with_only_a_count_ignores_its_condition_and_passes_it_on():
    body = "body = b (int64 i, bool go) => (stop, seen) { stop = Not(go) seen = Identity(go) }"
    model = tw.compile(build(f'(int64 trips) => (y) {{ y = Loop(trips, "") <{body}> }}'))
    same(model.run({"trips": 3}), np.array([True, False, True]))


@pytest.mark.parametrize("trips", [2, 0])
def test_states_and_stacks_keep_the_types_that_kernels_lack(trips):
    model = tw.compile(
        build(
            """(int64 trips, bfloat16[2] x, string[1] text, int4[2] small) => (last, all, texts, smalls, distinct) {
            last, all, texts, smalls, distinct = Loop(trips, "", x) <
                body = b (int64 i, bool go, old) => (go, new, new, text, small, bfloat16[2] u) {
                    new = Add(old, old)
                    u = Unique(x)
                }
            >
        }""",
            21,
        )
    )
    x, text, small = np.array([1, 2.5], ml_dtypes.bfloat16), np.array(["a"], object), np.array([-3, 2], ml_dtypes.int4)
    doubled = np.array([[1, 2.5], [2, 5], [4, 10]], x.dtype)
    stacks = [np.stack([each, each])[:trips] for each in (text, small, x)]
    same(
        model.run({"trips": trips, "x": x, "text": text, "small": small}), doubled[trips], doubled[1:][:trips], *stacks
    )


def test_sequences_of_one_length_leave_a_branch_with_no_work_for_the_host():
    model = tw.compile(
        build(
            """(bool flag, float[2] x, float[n] z) => (y) {
            both = If(flag) <
                then_branch = a () => (p) { p = SequenceConstruct(x, z) },
                else_branch = b () => (q) { q = SequenceConstruct(z, x) }
            >
            y = ConcatFromSequence<axis = 0>(both)
        }"""
        )
    )
    same(model.run({"flag": True, "x": f32([1, 2]), "z": f32([3])}), f32([1, 2, 3]))
    same(model.run({"flag": False, "x": f32([1, 2]), "z": f32([3])}), f32([3, 1, 2]))
    assert model.host_nodes == []


def test_a_sequence_that_grows_in_a_loop_is_stopped_near_the_limit(monkeypatch):
    body = "body = b (int64 i, bool go, old) => (go, new) { new = SequenceInsert(old, x) }"
    text = f'(float[25] x, int64 trips) => (y) {{ none = SequenceEmpty() y = Loop(trips, "", none) <{body}> }}'
    model = tw.compile(build(text))
    monkeypatch.setattr(limits, "MAX_LOOP_BYTES", 16_000)
    with pytest.raises(tw.InputError, match="outgrows the limit for loops"):
        model.run({"x": floats(25), "trips": 172})
    assert_array_equal(model.run({"x": floats(25), "trips": 160})["y"], [floats(25)] * 160)


def test_a_sequence_holds_one_element_type():
    model = tw.compile(build("(seq(float[?]) parts, int64[1] x) => (y) { y = SequenceInsert(parts, x) }"))
    with pytest.raises(tw.InputError, match="holds another type than int64"):
        model.run({"parts": [floats(1)], "x": i64([1])})


def test_a_new_case_never_takes_in_weights_that_have_changed_since_the_model_was_loaded(tmp_path):
    source = build("(float[n] x) => (y) { u = Unique(x) y = Mul(u, w) }", w=f32([2, 3]))
    onnx.save(source, path := tmp_path / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    model = tw.compile(path)
    (tmp_path / "weights").write_bytes(f32([5, 6]).tobytes())
    with pytest.raises(tw.InputError, match="weights has changed since the model was loaded"):
        model.run({"x": f32([1])})
    same(model.run({"x": f32([1, 2])}), f32([2, 6]))
    same(tw.compile(path).run({"x": f32([1])}), f32([5, 6]))


def test_a_warm_start_has_the_cases_of_an_earlier_process_and_imports_neither_onnx_nor_the_compiler(tmp_path):
    text = """(float[n] x, int64 trips, int64[1] axes) => (y, words) {
        all = Loop(trips, "", x) <body = step (int64 i, bool go, old) => (go, new) { new = Concat<axis = 0>(old, x) }>
        distinct, first, back, counts = Unique(all)
        table = Mul(counts, column)
        y = ReduceSum<keepdims = 0>(table, axes)
        words = Cast<to = 8>(y)
    }"""
    onnx.save(build(text, column=i64([[1], [10]])), path := tmp_path / "m.onnx")
    requests = [{"x": [5.0, 7.0, 5.0], "trips": 1, "axes": [axis]} for axis in (0, 1)]
    model = tw.compile(path)
    for feeds in requests:
        model.run(feeds)
    script = f"""
import sys, tilework
model = tilework.compile({str(path)!r})
print([[x.tolist() for x in model.run(feeds).values()] for feeds in {requests}])
print([name for name in ("onnx", "tilework.compiler", "tilework.importer", "tilework.graph") if name in sys.modules])
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert lines.splitlines() == [str([[[44, 22], ["44", "22"]], [[6, 60], ["6", "60"]]]), "[]"]


def test_a_run_that_misses_on_a_random_value_meets_it_again():
    model = tw.compile(
        build("""(float[8] x, int64 trips) => (scales, lengths) {
            scales, lengths = Loop(trips, "") <body = b (int64 i, bool go) => (go, scale, length) {
                scale = RandomUniform<low = 1.0, high = 3.0, shape = [1]>()
                longer = Resize(x, "", scale)
                length = Shape(longer)
            }>
        }""")
    )
    results = model.run({"x": floats(8), "trips": 2})
    assert results["scales"][0] != results["scales"][1]
    assert_array_equal(results["lengths"], np.floor(8 * results["scales"]))


@pytest.mark.parametrize("rows", ["2", "n"])
@pytest.mark.parametrize(("split", "shape"), [(1, (3,)), ([1, 1], (1, 3))])
def test_parts_of_one_row_lose_their_axis_as_pytorch_expects_of_unbind(rows, split, shape):
    text = (
        f"(float[{rows},3] x) => (y) {{ parts = SplitToSequence<keepdims = 0>(x, split) y = SequenceAt(parts, one) }}"
    )
    model = tw.compile(build(text, split=i64(split), one=i64(1)))
    same(model.run({"x": floats(2, 3)}), floats(2, 3)[1].reshape(shape))
