"""`OrtValue` and `IOBinding`: on the native driver, on the Python interpreter of plans, and on CUDA."""

import gc
import importlib
import inspect
import itertools
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as real
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework.compat.onnxruntime as ours
from fault_cases import build, f32, floats, i32, i64
from foreign_arrays import Foreign
from tilework.compat.onnxruntime import OrtValue
from tilework.compiler import driver
from tilework.core.symbolic import symbols
from tilework.profiler.sessions import private_tree
from tilework.runtime import discovery

PAIR = build("(float[n,3] x) => (float[n,3] y, float[3,n] z) { y = Neg(x) z = Transpose(x) }")
X = floats(2, 3)
both = pytest.mark.parametrize("ort", [real, ours], ids=["real", "ours"])


class Place:
    """Makes sessions and values on one device."""

    def __init__(self, name):
        self.name, self.copies = name, []

    def session(self, model):
        return ours.InferenceSession(model.SerializeToString(), providers=[f"{self.name.upper()}ExecutionProvider"])

    def value(self, x):
        return OrtValue.ortvalue_from_numpy(np.array(x), self.name)

    def run(self, session, inputs, outputs):
        """An output is an OrtValue, a pair of address and shape for floats, or None to have it allocated."""
        binding = session.io_binding()
        for name, x in inputs.items():
            if isinstance(x, tuple):
                binding.bind_input(name, self.name, 0, np.float32, x[1], x[0])
            else:
                binding.bind_ortvalue_input(name, x if isinstance(x, OrtValue) else self.value(x))
        for name, x in outputs.items():
            if isinstance(x, OrtValue):
                binding.bind_ortvalue_output(name, x)
            else:
                binding.bind_output(name, self.name, 0, *((np.float32, x[1], x[0]) if x else ()))
        session.run_with_iobinding(binding)
        return binding


@pytest.fixture
def cuda(monkeypatch):
    gpus = importlib.import_module("drivers.cuda")
    monkeypatch.setitem(discovery._found, "cuda", gpus.devices())
    yield gpus.devices()[0]
    assert gpus.complaints() == []


@pytest.fixture(params=["native", "python", pytest.param("cuda", marks=pytest.mark.toolchain)])
def place(request, monkeypatch):
    """Its `copies` lists the bound values that have been filled by a copy after a run."""
    found, assign = Place("cuda" if request.param == "cuda" else "cpu"), OrtValue._assign
    monkeypatch.setattr(OrtValue, "_assign", lambda self, source: (found.copies.append(self), assign(self, source)))
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    if request.param == "python":
        with private_tree():  # a profiler takes runs off the native driver
            yield found
    else:
        yield found


@pytest.fixture
def compilations(monkeypatch):
    """The blocks that have been compiled. None comes from the cache."""
    monkeypatch.setattr("tilework.executor.plan_cache.load_block", lambda *_: None)
    found, compile_plan = [], driver.compile_plan
    monkeypatch.setattr(driver, "compile_plan", lambda *given: found.append(compile_plan(*given)) or found[-1])
    return found


# OrtValue


@pytest.mark.parametrize("name", ["OrtValue", "IOBinding", "OrtDevice"])
def test_methods_take_the_same_arguments(name):
    for method in (each for each in dir(getattr(ours, name)) if each[0] != "_"):
        mine, theirs = (inspect.signature(getattr(getattr(ort, name), method)).parameters for ort in (ours, real))
        assert [(x.name, x.kind, x.default) for x in mine.values()] == [
            (x.name, x.kind, x.default) for x in theirs.values() if x.name != "memory_info"
        ]


@pytest.mark.parametrize("x", [X, X.T, i64(3), np.zeros((0, 2), bool), X.astype(np.float16), X.astype(np.float64)])
def test_a_value_is_described_alike(x):
    def described(value):
        names = "shape data_type element_type device_name tensor_size_in_bytes has_value is_tensor is_tensor_sequence"
        return [getattr(value, name)() for name in [*names.split(), "__dlpack_device__"]], value.numpy().tolist()

    assert described(OrtValue.ortvalue_from_numpy(x)) == described(real.OrtValue.ortvalue_from_numpy(x))


@both
def test_a_value_shares_the_memory_that_it_is_made_from(ort):
    x = X.copy()
    for value in (ort.OrtValue.ortvalue_from_numpy(x), *map(ort.OrtValue.from_dlpack, (x, x.__dlpack__()))):
        assert value.data_ptr() == x.ctypes.data == np.from_dlpack(value).ctypes.data
        value.update_inplace(expected := x + 1)
        assert_array_equal(x, expected)
    ort.OrtValue.ortvalue_from_numpy(x).update_inplace(ort.OrtValue.ortvalue_from_numpy(X))
    assert_array_equal(x, X)


def test_a_value_keeps_a_capsules_memory_alive_and_no_longer():
    source = weakref.ref(x := X.copy())
    view = OrtValue.from_dlpack(x.__dlpack__()).numpy()
    del x
    gc.collect()
    assert source() is not None
    del view
    gc.collect()
    assert source() is None


def test_type_codes_are_those_of_onnx():
    refused = set()
    for code in range(1, 27):
        try:
            value = OrtValue.ortvalue_from_shape_and_type([2], code)
        except RuntimeError:
            refused.add(onnx.TensorProto.DataType.Name(code))
            continue
        assert value.numpy().dtype == onnx.helper.tensor_dtype_to_np_dtype(code)
        assert (value.element_type(), value.data_type()) == (
            code,
            f"tensor({onnx.TensorProto.DataType.Name(code).lower()})",
        )
    assert refused == {"STRING", "INT4", "UINT4", "FLOAT4E2M1", "INT2", "UINT2"}


@both
@pytest.mark.parametrize(
    "mistake",
    [
        lambda ort, binding: ort.OrtValue.ortvalue_from_numpy(np.array(["a"])),
        lambda ort, binding: ort.OrtValue.ortvalue_from_numpy([1]),
        lambda ort, binding: ort.OrtValue.ortvalue_from_numpy(X, "cuda", 99),
        lambda ort, binding: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(X, onnx.TensorProto.BFLOAT16),
        lambda ort, binding: ort.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X[:1]),
        lambda ort, binding: binding.bind_cpu_input("other", X),
        lambda ort, binding: binding.bind_input("x", "cpu", 0, np.float32, [-2, 3], X.ctypes.data),
        lambda ort, binding: binding.bind_output("y", "cpu", 0, np.float32, [2, 3], 0),
    ],
)
def test_a_bad_value_or_binding_is_a_runtime_error(ort, mistake):
    with pytest.raises(RuntimeError):
        mistake(ort, ort.InferenceSession(PAIR.SerializeToString()).io_binding())


def test_nothing_is_written_through_another_type_or_in_a_read_only_array():
    with pytest.raises(RuntimeError, match="int32"):
        OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(i32(X))
    with pytest.raises(RuntimeError, match="contiguous"):
        OrtValue.from_dlpack(X.T)
    frozen = OrtValue.ortvalue_from_numpy(np.frombuffer(X.tobytes(), np.float32))
    with pytest.raises(RuntimeError, match="read-only"):
        Place("cpu").session(PAIR).io_binding().bind_ortvalue_output("y", frozen)


# Runs


@both
def test_runs_take_and_give_values(ort):
    session, x = ort.InferenceSession(PAIR.SerializeToString()), ort.OrtValue.ortvalue_from_numpy(X)
    z, y = session.run_with_ort_values(["z", "y"], {"x": x})
    assert_array_equal(z.numpy(), X.T)
    assert_array_equal(session.run(["y"], {"x": y}), [X])
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run_with_ort_values(None, {"x": z})


@both
def test_a_sequence_passes_from_one_run_to_the_next(ort):
    make = build("(float[n] x) => (seq(float[n]) s) { s = SequenceConstruct(x, x) }").SerializeToString()
    join = build("(seq(float[n]) s) => (float[m] y) { y = ConcatFromSequence<axis = 0>(s) }").SerializeToString()
    (s,) = ort.InferenceSession(make).run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(f32([1, 2]))})
    assert (s.is_tensor(), s.is_tensor_sequence(), s.data_type()) == (False, True, "seq(tensor(float))")
    assert ort.InferenceSession(join).run_with_ort_values(None, {"s": s})[0].numpy().tolist() == [1, 2, 1, 2]


@both
def test_a_binding_sees_changed_inputs_and_reuses_its_outputs(ort):
    session, x = ort.InferenceSession(PAIR.SerializeToString()), X.copy()
    (binding := session.io_binding()).bind_cpu_input("x", x)
    for name in "zyz":
        binding.bind_output(name)
    assert [each.has_value() for each in binding.get_outputs()] == [False, False]
    session.run_with_iobinding(binding)
    (z, _), (_, copied) = binding.get_outputs(), binding.copy_outputs_to_cpu()
    x += 1
    session.run_with_iobinding(binding)
    assert_array_equal(z.numpy(), x.T)
    assert_array_equal(copied, -X)


@both
@pytest.mark.parametrize("outputs", [{}, {"other": X}, {"y": floats(3, 3)}, {"y": floats(6)}, {"y": i32(X)}])
def test_outputs_that_do_not_fit_are_a_runtime_error_and_stay_as_they_were(ort, outputs):
    (options := ort.SessionOptions()).log_severity_level = 4
    session, buffers = (
        ort.InferenceSession(PAIR.SerializeToString(), options),
        {k: x.copy() for k, x in outputs.items()},
    )
    (binding := session.io_binding()).bind_cpu_input("x", X)
    for name, x in buffers.items():
        binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(x))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert_array_equal(list(buffers.values()), list(outputs.values()))
    with pytest.raises(ValueError, match="session"):
        ort.InferenceSession(PAIR.SerializeToString()).run_with_iobinding(binding)


BRANCHES = build("""(bool c, float[n,m] x) => (float[?,?] y, float[n,m] same) {
    same = Identity(x)
    y = If<then_branch = a () => (float[?,?] p) { p = Neg(x) },
           else_branch = b () => (float[?,?] q) { q = Transpose(x) }>(c) }""")


def test_kernels_write_in_the_bound_buffers(place):
    y, z = place.value(np.zeros((2, 3), np.float32)), place.value(np.zeros((3, 2), np.float32))
    binding = place.run(place.session(PAIR), {"x": X}, {"y": y, "z": (z.data_ptr(), (3, 2))})
    assert [each.data_ptr() for each in binding.get_outputs()] == [y.data_ptr(), z.data_ptr()]
    assert_array_equal(y.numpy(), -X)
    assert_array_equal(z.numpy(), X.T)
    assert place.copies == []


@pytest.mark.parametrize("condition", [True, False])
def test_a_branch_writes_in_the_bound_buffer(place, condition):
    x, session = floats(300, 400), place.session(BRANCHES)
    expected = -x if condition else x.T
    y, same = place.value(np.zeros(expected.shape, np.float32)), place.value(np.zeros_like(x))
    place.run(session, {"c": condition, "x": x}, {"y": y, "same": same})
    assert_array_equal(y.numpy(), expected)
    assert_array_equal(same.numpy(), x)
    assert y not in place.copies
    if place.name == "cpu":  # the driver would copy by itself, from a tensor of its own
        context = session._model._open()[0].general.loaded.driven.contexts._idle
        assert all(each.context.needed < x.nbytes for each in context)


def test_an_allocated_output_is_on_its_device_and_follows_the_shape(place):
    session = place.session(PAIR)
    binding = place.run(session, {"x": X}, {"y": None})
    binding.bind_output("z")
    for x in (X, floats(5, 3), floats(0, 3)):
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        assert [each.device_name() for each in binding.get_outputs()] == [place.name, "cpu"]
        assert [each.tolist() for each in binding.copy_outputs_to_cpu()] == [(-x).tolist(), x.T.tolist()]


def test_an_output_can_be_the_next_input_in_the_same_binding(place):
    session, x = place.session(build("(float[n,n] x) => (float[n,n] y) { y = MatMul(x, x) }")), floats(40, 40) / 6
    binding = place.run(session, {"x": x}, {"y": None})
    binding.bind_ortvalue_input("x", binding.get_outputs()[0])
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert_allclose(binding.copy_outputs_to_cpu()[0], np.linalg.matrix_power(x, 8), atol=1e-3)


def test_types_that_numpy_lacks_are_bound_by_their_bits(place):
    session = place.session(build("(bfloat16[n] x) => (bfloat16[n] y, bfloat16[n] z) { y = Neg(x) z = Abs(x) }"))
    x = f32([1.5, -2, 3]).astype(ml_dtypes.bfloat16)
    y = OrtValue.ortvalue_from_shape_and_type([3], onnx.TensorProto.BFLOAT16, place.name)
    given = OrtValue.ortvalue_from_numpy_with_onnx_type(x.view(np.uint16), onnx.TensorProto.BFLOAT16)
    for value in (given, place.value(x)):
        found = place.run(session, {"x": value}, {"y": y, "z": None}).copy_outputs_to_cpu()
        assert [(each.dtype, each.tolist()) for each in found] == [(x.dtype, [-1.5, 2, -3]), (x.dtype, [1.5, 2, 3])]


def test_a_misaligned_buffer_is_served_by_a_copy(place):
    whole = place.value(np.frombuffer(b"." + X.tobytes() + bytes(X.nbytes), np.uint8))
    start = whole.data_ptr() + 1
    place.run(place.session(PAIR), {"x": (start, (2, 3))}, {"y": (start + X.nbytes, (2, 3))})
    assert whole.numpy().tobytes() == b"." + X.tobytes() + (-X).tobytes()


# Buffers that overlap


def test_any_overlap_gives_the_results_of_separate_buffers(place):
    text = """(float[4,4] a, float[4,4] b) => (float[4,4] p, float[4,4] q) {
        t = Transpose(a) p = MatMul(t, b) q = Identity(a) }"""
    session, memory = place.session(build(text)), floats(64)
    for b, p, q in itertools.product((0, 16), (0, 8, 16, 32), (0, 16, 24, 48)):
        if abs(p - q) >= 16:
            whole, expected = place.value(memory), memory.copy()
            a_, b_, p_, q_ = ((whole.data_ptr() + 4 * at, (4, 4)) for at in (0, b, p, q))
            place.run(session, {"a": a_, "b": b_}, {"p": p_, "q": q_})
            expected[p : p + 16] = (memory[:16].reshape(4, 4).T @ memory[b : b + 16].reshape(4, 4)).ravel()
            expected[q : q + 16] = memory[:16]
            assert_allclose(whole.numpy(), expected, atol=1e-5, err_msg=f"{b, p, q}")


def test_a_present_that_is_longer_than_the_past_may_start_where_that_does(place):
    session = place.session(
        build("(float[2,n] past, float[2,1] x) => (float[2,m] y) { y = Concat<axis = 1>(past, x) }")
    )
    whole = place.value(f32([1, 2, 3, 4, 0, 0]))
    place.run(session, {"past": (whole.data_ptr(), (2, 2)), "x": f32([[8], [9]])}, {"y": (whole.data_ptr(), (2, 3))})
    assert whole.numpy().tolist() == [1, 2, 8, 3, 4, 9]


# Caches


def writes_only_rows(compilation):
    """Whether nothing but scatters writes in the caches, and no launch writes anything else that grows with them."""
    written = [(x.name, y.leaves[0].source) for x in compilation.launches for y in x.written]
    whole = {(name, source.kind) for name, source in written if "room" in symbols(source.size)}
    return whole == {("scatter", "input")}


APPEND = """(float[b,2,room,8] past, float[b,2,1,8] row, int64[b] at) => (float[b,2,room,8] present, float[b,2,1,8] y) {
    present = TensorScatter(past, row, at)
    y = ReduceSum(present, axes)
}"""


def test_a_cache_is_updated_in_place(place, compilations):
    session, expected = place.session(build(APPEND, 24, axes=i64([2]))), floats(2, 2, 6, 8)
    cache = place.value(expected)
    for step in range(3):
        row = floats(2, 2, 1, 8, seed=step)
        feeds = {"past": cache, "row": row, "at": i64([step, step + 2])}
        binding = place.run(session, feeds, {"present": cache, "y": None})
        expected[0, :, step], expected[1, :, step + 2] = row[:, :, 0]
        assert_array_equal(cache.numpy(), expected)
        assert_allclose(binding.copy_outputs_to_cpu()[1], expected.sum(2, keepdims=True), atol=1e-5)
    assert (len(compilations), writes_only_rows(compilations[-1]), place.copies) == (2, True, [])
    with pytest.raises(RuntimeError, match="out of range"):
        place.run(session, feeds | {"at": i64([6, 6])}, {"present": cache})
    place.run(session, feeds | {"row": row + 1}, {"present": None})  # with a buffer of its own, the past stays
    assert_array_equal(cache.numpy(), expected)


def attention_model(dtype, total):
    """Two layers. `total` makes the total length, from the mask's shape as exporters do, or from the data."""
    kind, caches = "float" if dtype == np.float32 else "float16", ["k0", "v0", "k1", "v1"]
    pasts, presents = (
        ", ".join(f"{kind}[b,2,{n},8] {side}_{x}" for x in caches) for side, n in (("past", "room"), ("present", "t"))
    )
    heads = "com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>"
    model = build(
        f"""({kind}[b,s,32] q, {kind}[b,s,16] k, {kind}[b,s,16] v, int32[b] last, int64[b,t] mask, {pasts})
        => ({kind}[b,s,32] y, {presents}) {{
            {total}
            h, present_k0, present_v0 = {heads}(q, k, v, past_k0, past_v0, last, total)
            y, present_k1, present_v1 = {heads}(h, v, k, past_k1, past_v1, last, total)
        }}""",
        one=i64(1),
        one32=i32(1),
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model, caches


FROM_SHAPE = "shape = Shape(mask) length = Gather(shape, one) total = Cast<to = 6>(length)"
FROM_DATA = "most = ReduceMax<keepdims = 0>(last) total = Add(most, one32)"


@pytest.mark.parametrize(("dtype", "total"), [(np.float32, FROM_SHAPE), (np.float16, FROM_DATA)], ids=["shape", "data"])
def test_grouped_query_attention_shares_its_past_and_present(place, compilations, dtype, total):
    model, names = attention_model(dtype, total)
    session, peer = place.session(model), real.InferenceSession(model.SerializeToString())
    caches = {name: place.value(np.full((1, 2, 7, 8), np.nan, dtype)) for name in names}
    pasts, length, tolerance = [np.zeros((1, 2, 0, 8), dtype)] * 4, 0, 1e-5 if dtype == np.float32 else 4e-3
    for count in (4, 1, 1, 1, 1):
        length += count
        feeds = {
            x: floats(1, count, n, seed=length + ord(x)).astype(dtype) for x, n in zip("qkv", (32, 16, 16), strict=True)
        }
        feeds |= {"last": i32([length - 1]), "mask": np.ones((1, length), np.int64)}
        bound = (
            feeds | {f"past_{x}": caches[x] for x in names},
            {"y": None} | {f"present_{x}": caches[x] for x in names},
        )
        if length > 7:
            break
        y, *pasts = peer.run(None, feeds | {f"past_{x}": past for x, past in zip(names, pasts, strict=True)})
        assert_allclose(place.run(session, *bound).copy_outputs_to_cpu()[0], y, atol=tolerance)
        for cache, past in zip(caches.values(), pasts, strict=True):
            assert_array_equal(cache.numpy()[:, :, :length], past)
            assert np.isnan(cache.numpy()[:, :, length:]).all()
    (updating,) = (each for each in compilations if each.graph.states)
    assert (len(updating.graph.states), place.copies) == (4, [])
    assert writes_only_rows(updating)
    with pytest.raises(RuntimeError, match="shared cache"):
        place.run(session, *bound)


def test_a_present_that_a_run_has_allocated_grows_when_it_is_bound_as_the_past():
    model, names = attention_model(np.float32, FROM_DATA)
    session, row = Place("cpu").session(model), floats(1, 1, 16)
    binding, pasts = session.io_binding(), [OrtValue.ortvalue_from_numpy(floats(1, 2, 0, 8))] * 4
    for name in names:
        binding.bind_output(f"present_{name}")
    for step in range(3):
        for name, x in {
            "q": floats(1, 1, 32),
            "k": row + step,
            "v": row,
            "last": i32([step]),
            "mask": i64([[1]]),
        }.items():
            binding.bind_cpu_input(name, x)
        for name, past in zip(names, pasts, strict=True):
            binding.bind_ortvalue_input(f"past_{name}", past)
        session.run_with_iobinding(binding)
        pasts = binding.get_outputs()
    assert_array_equal(pasts[0].numpy(), row.reshape(1, 2, 1, 8) + f32([[0], [1], [2]]))


def test_a_run_allocates_nothing_of_the_size_of_its_cache():
    place, (model, names) = Place("cpu"), attention_model(np.float32, FROM_DATA)
    session, caches = place.session(model), {x: place.value(np.zeros((1, 2, 50_000, 8), np.float32)) for x in names}
    feeds = {
        "q": floats(1, 1, 32),
        "k": floats(1, 1, 16),
        "v": floats(1, 1, 16),
        "last": i32([3]),
        "mask": i64([[1] * 4]),
    }
    binding = place.run(
        session, feeds | {f"past_{x}": caches[x] for x in names}, {f"present_{x}": caches[x] for x in names}
    )
    tracemalloc.start()
    try:
        session.run_with_iobinding(binding)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_a_recorded_request_has_the_cache_as_it_was(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWORK_RECORD", str(tmp_path))
    place, past = Place("cpu"), floats(1, 2, 6, 8)
    feeds = {"past": (cache := place.value(past)), "row": floats(1, 2, 1, 8, seed=1), "at": i64([3])}
    place.run(place.session(build(APPEND, 24, axes=i64([2]))), feeds, {"present": cache})
    with np.load(next(tmp_path.glob("*/requests/0.npz"))) as request:
        assert_array_equal(request["past"], past)


COUNT = 'new = ScatterElements<reduction = "add">(counts, at, one)'


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("y = Sub(new, counts)", lambda old, new: new - old),
        ("y = Identity(counts)", lambda old, new: old),
        # The rank comes from data, so the first runs miss after the scatter, and start again.
        (
            "size = Slice(at, zero, two) n = ConstantOfShape(size) s = ReduceSum<keepdims = 0>(n) y = Add(new, s)",
            lambda old, new: new,
        ),
        ("u = Unique(new) s = ReduceMin(u) y = Add(counts, s)", lambda old, new: old + new.min()),
        (
            "c = Cast<to = 9>(one) y = If<then_branch = a () => (float[4] p) { p = Identity(counts) }, "
            "else_branch = b () => (float[4] q) { q = Neg(new) }>(c)",
            lambda old, new: old,
        ),
    ],
    ids=["reads both", "gives the old", "misses later", "host operator", "branch"],
)
def test_a_cache_whose_old_value_is_needed_is_updated_once_and_last(place, rest, expected):
    text = f"(float[4] counts, int64[k] at, float[k] one) => (float[4] new, float[4] y) {{ {COUNT} {rest} }}"
    session, old = place.session(build(text, zero=i64([0]), two=i64([2]))), f32([5, 6, 7, 8])
    counts = place.value(old)
    for at in ([1], [2, 3], [0]) if "If" not in rest else ([1], [2]):
        feeds = {"counts": counts, "at": i64(at), "one": f32([1] * len(at))}
        y = place.run(session, feeds, {"new": counts, "y": None}).copy_outputs_to_cpu()[1]
        new = old + np.isin(range(4), at)
        assert (counts.numpy().tolist(), y.tolist()) == (new.tolist(), expected(old, new).tolist())
        old = new


def test_a_cache_that_another_input_overlaps_is_not_updated_during_the_run(place):
    text = f"(float[4] counts, int64[4] at, float[4] one) => (float[4] new) {{ {COUNT} }}"
    counts = place.value(f32([1, 2, 3, 4]))
    place.run(place.session(build(text)), {"counts": counts, "at": i64([1, 2, 3, 0]), "one": counts}, {"new": counts})
    assert counts.numpy().tolist() == [5, 3, 5, 7]


# Between devices


@pytest.mark.toolchain
def test_bound_buffers_on_a_gpu_never_cross_to_the_host(cuda, monkeypatch):
    place, queue = Place("cuda"), type(cuda.queue())
    session, x, y = place.session(PAIR), OrtValue.from_dlpack(Foreign(cuda, X)), place.value(np.zeros_like(X))
    binding = place.run(session, {"x": x}, {"y": y})
    with monkeypatch.context() as patch:
        for transfer in ("read", "write", "copy"):
            patch.setattr(queue, transfer, None)
        patch.setattr(cuda, "allocate", None)
        session.run_with_iobinding(binding)
    assert_array_equal(y.numpy(), -X)


@pytest.mark.toolchain
@pytest.mark.parametrize(("runs_on", "lies_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_cache_on_another_device_than_the_sessions_is_updated_by_a_copy(cuda, runs_on, lies_on):
    session, place, expected = (
        Place(runs_on).session(build(APPEND, 24, axes=i64([2]))),
        Place(lies_on),
        floats(1, 2, 6, 8),
    )
    cache, row = place.value(expected), floats(1, 2, 1, 8, seed=1)
    binding = place.run(session, {"past": cache, "row": row, "at": i64([3])}, {"present": cache, "y": None})
    expected[:, :, 3:4] = row
    assert_array_equal(cache.numpy(), expected)
    assert binding.get_outputs()[1].device_name() == lies_on


@pytest.mark.toolchain
def test_values_on_an_amd_gpu_are_used_in_place(monkeypatch):
    monkeypatch.setitem(discovery._found, "hip", importlib.import_module("drivers.hip").devices())
    monkeypatch.setattr(OrtValue, "_assign", None)
    x, y = (OrtValue.ortvalue_from_numpy(X, "gpu", 0, ours.OrtDeviceVendorId.AMD) for _ in range(2))
    Place("hip").run(Place("rocm").session(PAIR), {"x": x}, {"y": y})
    assert_array_equal(y.numpy(), -X)
