"""A user's kernels as ONNX operators."""

import numpy as np
import onnx.parser
import pytest

import tilework as tw
import tilework.language as tl
from tilework.compiler import pipeline

FACTOR = 2.0


@pytest.fixture
def steps(monkeypatch):
    """The names of the kernels in the last plan, each with the nodes that it stands for."""
    found, generate_code = [], pipeline.generate_code

    def watched(launches, *arguments):
        found[:] = [(each.name, len(each.origin)) for each in launches]
        return generate_code(launches, *arguments)

    monkeypatch.setattr(pipeline, "generate_code", watched)
    return found


def model_of(body, inputs="float[n, 32] x", outputs="float[?, ?] y"):
    header = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")


def sample(*shape):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)


@tw.jit
def scale_by_array(x, out, size, offset):
    at = [tl.program_id(0) * 3, 0]
    out.store(at, x.load(at, [3, x.shape[1]]) * FACTOR + offset)


@tw.jit
def scale_by_pointer(x, out, size, offset):
    at = tl.program_id(0) * 96 + tl.arange(0, 96)
    tl.store(out + at, tl.load(x + at, at < size) * FACTOR + offset, at < size)


def define_scale(domain, name, kernel=scale_by_array):
    @tw.operator(domain, name)
    def scale(x, *, offset=0):
        out = x.new_empty(x.shape)
        kernel[(tw.cdiv(x.shape[0], 3),)](x, out, x.numel(), offset, num_warps=4)
        return out


@pytest.mark.parametrize("kernel", [scale_by_array, scale_by_pointer], ids=repr)
def test_an_operator_is_one_step_with_its_epilogue_for_any_size(kernel, steps):
    define_scale("my", "Scale", kernel)
    body = "a = my.Scale<offset = 3>(x)\n b = Add(a, bias)\n c = Mul(b, x)\n y = Relu(c)"
    model = tw.compile(model_of(body, "float[n, 32] x, float[32] bias"))
    for rows in (1, 0, 50):
        x, bias = sample(rows, 32), sample(32)
        np.testing.assert_array_equal(model.run({"x": x, "bias": bias})["y"], np.maximum((2 * x + 3 + bias) * x, 0))
    assert steps == [(kernel.__name__, 4)]


def test_a_built_in_operator_can_be_replaced_and_no_plan_goes_stale(monkeypatch, tmp_path):
    onnx.save(model_of("t = Transpose(x)\n y = Relu(t)", "float[32, n] x"), path := tmp_path / "model.onnx")
    x = sample(32, 4)
    np.testing.assert_array_equal(tw.compile(path).run({"x": x})["y"], np.maximum(x.T, 0))
    define_scale("ai.onnx", "Relu")
    np.testing.assert_array_equal(tw.compile(path).run({"x": x})["y"], 2 * x.T)
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    np.testing.assert_array_equal(tw.compile(path).run({"x": x})["y"], 5 * x.T)


def test_several_launches_results_and_atomics(steps):
    @tw.jit
    def summarise(x, peaks, totals, table):
        row = x.load([tl.program_id(0), 0], [32])
        peaks.store([tl.program_id(0)], tl.load(table + tl.argmax(row, 0)))
        tl.atomic_add(totals + tl.arange(0, 32), row)

    @tw.operator("my", "Summary")
    def summary(x, weights=None):
        scaled, peaks, totals = x.new_empty(x.shape), x.new_empty(x.shape[:1], np.int64), x.new_zeros([1, 32])
        scale_by_array[(x.shape[0],)](x, scaled, 0, float(weights.value.sum()))
        scale_by_pointer[(1,)](np.arange(32), table := np.zeros(32, np.int64), 32, 100)
        summarise[lambda meta: meta["x"].shape[:1]](scaled, peaks, totals, table)
        return peaks, totals.reshape(-1, 2)

    body = "w = Constant<value = float[2] {1, 6}>()\n peaks, y = my.Summary(x, w)"
    model = tw.compile(model_of(body, outputs="int64[n] peaks, float[16, 2] y"))
    for rows in (7, 2):
        peaks, totals = model.run({"x": (x := sample(rows, 32))}).values()
        np.testing.assert_array_equal(peaks, 100 + 2 * x.argmax(1))
        np.testing.assert_array_equal(totals, (2 * x + 7).sum(0).reshape(16, 2))
    assert [name for name, _ in steps].count("summarise") == 1


def test_a_kernel_that_writes_to_its_input_changes_a_copy():
    @tw.operator("my", "InPlace")
    def in_place(x):
        scale_by_array[(tw.cdiv(x.shape[0], 3),)](x, x, 0, 0)
        return x

    x = sample(5, 32)
    result = tw.compile(model_of("a = my.InPlace(x)\n y = Add(a, x)")).run({"x": x})["y"]
    np.testing.assert_array_equal([result, x], [3 * sample(5, 32), sample(5, 32)])


def test_a_failed_assertion_names_the_node():
    @tw.jit
    def positive(x, out):
        out.store([0, 0], x.load([0, 0], [32]))
        tl.device_assert(x.load([0, 0]) > 0)

    @tw.operator("my", "Positive")
    def define(x):
        positive[(1,)](x, out := x.new_empty([1, 32]))
        return out

    model = tw.compile(model_of("y = my.Positive(x)"))
    model.run({"x": np.ones((1, 32), np.float32)})
    with pytest.raises(tw.InputError, match=r"in the node .*Positive"):
        model.run({"x": np.zeros((1, 32), np.float32)})


@tw.jit
def sized(x, out, BLOCK: tl.constexpr):
    out.store([0, 0], x.load([0, 0], [BLOCK]))


@pytest.mark.parametrize(
    ("define", "error", "message"),
    [
        (lambda x: x.new_empty(x.shape), tw.ModelError, "no kernel writes to its result"),
        (lambda x: None, tw.ModelError, "must return tensors"),
        (lambda x: x.reshape(5), tw.ModelError, r"cannot reshape .*test_operators.py, line \d+"),
        (lambda x: x.new_empty([-2]), tw.ModelError, "a shape must be a tuple of sizes"),
        (lambda x: tw.next_power_of_2(x.size), tw.ModelError, "depends on a named dimension"),
        (lambda x: sized[(1,)](x, x, x.shape[0]), tw.ModelError, "BLOCK is a constexpr, but n depends on"),
        (lambda x: sized[(1,)](x.new_empty([2, 2]), x, 2), tw.ModelError, "reads a tensor that no kernel has written"),
        (lambda x: sized[1](x, x, 2), tw.ModelError, "a grid must be a tuple"),
        (lambda x: sized[(1,)](x, np.zeros((2, 2)), 2), tw.ModelError, "writes to 'out', a NumPy array"),
        (lambda x, other: x, tw.ModelError, "do not fit the operator"),
        (lambda x: sized[(1,)](x, x, 0), tw.CompileError, r"(?s)positive constants.*in sized"),
    ],
)
def test_mistakes_in_a_definition_are_explained(define, error, message):
    tw.operator("my", "Wrong")(define)
    with pytest.raises(error, match=message):
        tw.compile(model_of("y = my.Wrong(x)"))


def test_a_plugin_file_is_loaded_or_its_fault_reported(tmp_path):
    source, path = model_of("y = my.Same(x)"), tmp_path / "plugin.py"
    with pytest.raises(tw.InputError, match="is not a Python file"):
        tw.compile(source, plugins=[path])
    path.write_text("import tilework as tw\ntw.operator('my', 'Same')(lambda x: x)\n1 / 0\n")
    with pytest.raises(tw.InputError, match=r"ZeroDivisionError.*plugin.py, line 3"):
        tw.compile(source, plugins=[path])
    path.write_text(path.read_text().replace("1 / 0", "1 / 1"))
    np.testing.assert_array_equal(tw.compile(source, plugins=[path]).run({"x": sample(2, 32)})["y"], sample(2, 32))
    with pytest.raises(tw.ModelError, match="Same"):
        tw.compile(source)


@tw.jit
def add_row(x, row, out):
    at = [tl.program_id(0), 0]
    out.store(at, x.load(at, [1, 32]) + row.load([0], [32]))


def test_a_launch_takes_a_numpy_array_as_it_is_then():
    @tw.operator("my", "AddTwice")
    def add_twice(x):
        row = np.empty(32, np.float32)
        for factor in (1, 10):
            row[:] = factor * np.arange(32)
            add_row[(x.shape[0],)](x, row, x := x.new_empty(x.shape))
        return x

    x = sample(3, 32)
    assert (tw.compile(model_of("y = my.AddTwice(x)")).run({"x": x})["y"] == x + 11 * np.arange(32)).all()


@tw.jit
def add_strided_row(x, row, out, stride):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(out + at, tl.load(x + at) + tl.load(row + tl.arange(0, 32) * stride))


def test_a_strided_numpy_array_is_read_only_as_an_array():
    x, row = sample(3, 32), np.arange(64, dtype=np.float32)[::2]

    @tw.operator("my", "AddStrided")
    def add_strided(x, *, by_pointer):
        out, grid = x.new_empty(x.shape), (x.shape[0],)
        add_strided_row[grid](x, row, out, 2) if by_pointer else add_row[grid](x, row, out)
        return out

    assert (tw.compile(model_of("y = my.AddStrided<by_pointer = 0>(x)")).run({"x": x})["y"] == x + row).all()
    with pytest.raises(tw.ModelError, match="takes the address of 'row'"):
        tw.compile(model_of("y = my.AddStrided<by_pointer = 1>(x)"))
