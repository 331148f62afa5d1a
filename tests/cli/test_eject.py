"""`tilework eject`, the commands' `--plugin`, and what `inspect` says of each step."""

import ast
import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilework as tw
from ejecting import STORE, W, X, edit, eject, named, saved, twins
from fault_cases import build, floats, i64
from small_models import assert_matches, model_of, sample

MATRIX = {"x": (np.float32, X.shape)}
OPERATORS = """
import tilework as tw

@tw.jit
def both_signs(x, plus, minus):
    values = x.load([0], [24])
    plus.store([0], values)
    minus.store([0], (-values).to(minus.dtype))

@tw.operator("my", "Signs")
def signs(x):
    plus, minus = x.new_empty(x.shape), x.new_empty(x.shape, "float64")
    both_signs[(1,)](x.reshape(-1), plus.reshape(-1), minus.reshape(-1))
    return plus, minus
"""


def bindings(file):
    return runpy.run_path(str(file))["BINDINGS"]


@pytest.fixture
def custom():
    """A model whose custom operator, which operators.py defines, has two outputs."""
    Path("operators.py").write_text(OPERATORS)
    model = model_of("p, m = my.Signs(x)  c = Cast<to = 1>(m)  d = Sub(p, c)  y = MatMul(d, w)", MATRIX, w=W)
    model.opset_import.append(onnx.helper.make_opsetid("my", 1))
    return saved(model)


def test_the_header_orients_the_reader(succeeds):
    model = model_of("n = Neg(x)  r = ReduceMax(n, axes)  y = Tanh(r)", {"x": (np.float32, ["n", 8])}, axes=i64([1]))
    result = succeeds("eject", saved(model), "Tanh:y", "--precision", "f32")
    assert "Tanh:y is fused into the kernel of ReduceMax:r" in result.stderr
    header = ast.get_docstring(ast.parse(result.stdout))
    expected = [
        "The kernel of the node 'ReduceMax:r' in model.onnx",
        "tilework verify model.onnx --precision f32 --plugin FILE.py",
        "`reduce_rows` was launched on the grid (n,)",
        "x      float32[n, 8] (loaded through: neg)",
        "out    float32[n], stored as float32 after: tanh",
        'OP     "maximum"',
        "Its prologue computes 'Neg:n'.\nIts epilogue computes 'Tanh:y'.",
    ]
    assert [each for each in expected if each not in header] == []


def test_the_file_has_the_comments_and_only_what_the_kernel_uses():
    file = eject(twins(), "first")
    functions = [each.name for each in ast.parse(file.read_text()).body if isinstance(each, ast.FunctionDef)]
    helpers = ["_times_zero", "any_nonfinite", "one_row", "prefetch_next_panel", "prefetch_results", "register_tile"]
    helpers += ["sum_of_rows"]
    assert (functions[0], sorted(functions[1:])) == ("matmul", helpers)
    assert "# Rows past the end repeat the last one" in file.read_text()
    (binding,) = bindings(file)
    assert (binding.node, binding.method, list(binding.config)) == ("first", "cpu.matmul", ["ROWS", "COLUMNS"])
    assert binding.operands == ["float32[3, 8]", "float32[8, 8]"]


def test_padding_is_left_out_unless_the_node_is_fused_into_it():
    inputs = {"x": (np.float32, [1, 1, 4, 4])}
    model = model_of("n = Abs(x)  y = Conv<pads = [1, 1, 1, 1]>(n, w)", inputs, w=sample([2, 1, 3, 3]))
    assert [list(each.kernels) for each in bindings(eject(model, "Conv:y"))] == [["conv"]]
    assert [list(each.kernels) for each in bindings(eject(model, "Abs:n", file="pad.py"))] == [["pad", "conv"]]


def test_a_node_in_a_subgraph_takes_any_size():
    body = "b (int64 i, bool c, float[n,8] s) => (bool d, float[n,8] t) { d = Identity(c) t = MatMul(s, w) }"
    model = build(f'(int64 times, float[n,8] x) => (y) {{ y = Loop<body = {body}>(times, "", x) }}', w=W)
    np.savez("in.npz", times=i64(1), x=X)
    file = edit(eject(model, "MatMul:t", "in.npz"), STORE, STORE.replace("acc", "acc * 2"))
    assert bindings(file)[0].operands == ["float32[?, ?]", "float32[8, 8]"]
    edited = tw.compile(model, plugins=[file])
    for x in (X, floats(7, 8)):
        assert_matches(edited.run({"times": i64(2), "x": x})["y"], 4 * x @ W @ W)


def test_a_node_after_a_graph_break(fails):
    model = model_of("u = Unique<axis = 0>(x)  y = Softmax(u)", MATRIX)
    assert [each.operands for each in bindings(eject(model, "Softmax:y"))] == [["float32[?, ?]"]]
    assert "runs on the host" in fails("eject", "model.onnx", "Unique:u")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("MatMul:q", "no node named 'MatMul:q'\nhint: did you mean 'MatMul:p'?\nhint: `tilework inspect` lists"),
        ("Neg:v", "'Neg:v' has no kernel to eject: it was folded away"),
        ("Exp:unused", "no output needs it"),
        ("Transpose:t", "'Transpose:t' has no kernel to eject: it is only a view"),
        ("Concat:y", "is fused into the kernels of 'MatMul:p' and 'MatMul:other'\nhint: eject one of those"),
    ],
)
def test_a_node_with_no_kernel_of_its_own(fails, node, message):
    body = "v = Neg(w)  unused = Exp(x)  t = Transpose(x)  p = MatMul(x, v)  other = MatMul(t, x)"
    assert message in fails("eject", saved(model_of(f"{body}  y = Concat<axis = 0>(p, other)", MATRIX, w=W)), node)


def test_a_custom_operator_is_not_ejected_but_its_neighbour_is(succeeds, fails, custom):
    assert "is a custom operator" in fails("eject", custom, "Signs:p", "--plugin", "operators.py")
    succeeds("eject", custom, "MatMul:y", "--plugin", "operators.py", "--save", "mine.py")
    assert "--plugin operators.py --plugin mine.py" in Path("mine.py").read_text()
    assert_matches(tw.compile(custom, plugins=["operators.py", "mine.py"]).run({"x": X})["y"], 2 * X @ W)


def test_with_other_plugins(fails):
    Path("pin.py").write_text(
        "import tilework\nBINDINGS = [tilework.Binding('first', 'cpu.matmul', config={'ROWS': 17})]"
    )
    assert bindings(eject(twins(), "first", "--plugin", "pin.py"))[0].config["ROWS"] == 17
    assert "already replaces" in fails("eject", "model.onnx", "first", "--plugin", "mine.py")
    assert bindings(eject(twins(), "second", "--plugin", "mine.py", file="other.py"))[0].node == "second"


def test_no_file_is_overwritten(fails):
    file = eject(twins(), "first")
    eject(twins(), "first")  # the same text again is no loss
    edited = edit(file, STORE, "pass").read_text()
    assert "may hold your edits" in fails("eject", "model.onnx", "first", "--save", file)
    assert file.read_text() == edited
    assert "would overwrite the model" in fails("eject", saved(twins(), "model.py"), "first", "--save", "model.py")
    assert "ends in .py" in fails("eject", "model.onnx", "first", "--save", "mine.txt")
    assert "no folder" in fails("eject", "model.onnx", "first", "--save", "absent/mine.py")


@pytest.mark.parametrize(
    "name", ['"""\nraise SystemExit\n"""', "\\", "a'b\"c\\N{x}\r\x00\u2028é", "x" * 200 + '""""\\']
)
def test_names_cannot_inject_code(succeeds, name):
    model = named(model_of("p = MatMul(x, w)  y = Tanh(p)", {"x": (np.float32, [name, 8])}, w=W), name, name * 2)
    path = saved(model, name.replace("\x00", "") + ".onnx")
    Path("mine.py").write_bytes(succeeds("eject", path, name * 2).stdout_bytes)
    plain = succeeds("eject", saved(twins("n")), "first").stdout
    assert [type(each) for each in ast.parse(Path("mine.py").read_bytes()).body] == list(
        map(type, ast.parse(plain).body)
    )
    assert bindings("mine.py")[0].node == name


# --plugin


def test_run_takes_an_edit(succeeds):
    edit(eject(twins(), "second"), STORE, STORE.replace("acc", "-acc"))
    np.savez("in.npz", x=X, z=X)
    succeeds("run", "model.onnx", "in.npz", "--plugin", "mine.py", "--save", "y.npy")
    assert_matches(np.load("y.npy"), np.concatenate([X @ W, -X @ W]))


@pytest.mark.parametrize("command", ["bench", "verify", "inspect", "tune", "profile", "cache warm"])
def test_every_command_gives_bindings_to_its_compile(fails, command):
    eject(twins(), "first")
    assert "no node named 'first'" in fails(*command.split(), "relu.onnx", "--plugin", "mine.py")


def test_commands_with_no_single_compile_take_only_operators(succeeds, fails, custom):
    Path("script.py").write_text("import tilework\ntilework.compile('model.onnx')")
    succeeds("profile", "script.py", "--plugin", "operators.py")
    eject(twins(), "first")
    for command in (["profile", "script.py"], ["quantize", "model.onnx"]):
        assert "has BINDINGS, which hold for one model" in fails(*command, "--plugin", "mine.py")


def test_a_plugin_may_import_its_operators(succeeds, custom, monkeypatch, folder):
    Path("operators.py").rename("operators_of_a_plugin.py")
    Path("plugin.py").write_text("import operators_of_a_plugin")
    monkeypatch.syspath_prepend(folder)
    assert "y: float32 (3, 8)" in succeeds("run", custom, "--plugin", "plugin.py").stdout


# inspect


def test_inspect_shows_costs_methods_and_plugins(succeeds):
    inputs = {"x": (np.float32, ["n", 64])}
    model = model_of(
        "p = MatMul(x, w)  q = MatMul(p, v)  y = Softmax(q)", inputs, w=sample([64, 64]), v=sample([64, 8])
    )
    Path("pin.py").write_text("import tilework\nBINDINGS = [tilework.Binding('MatMul:q', 'cpu.matmul')]")
    arguments = "inspect", "model.onnx", "--dim", "n=500", "--plugin", eject(model, "MatMul:p"), "--plugin", "pin.py"
    steps = json.loads(succeeds(*arguments, "--json").stdout)["plans"][0]["steps"]
    assert steps[0]["operations"] == 2 * 500 * 64 * 64
    assert steps[0]["cost"] == pytest.approx(8 * steps[1]["cost"], rel=0.01)
    heading, *rows = [line.split()[:6] for line in succeeds(*arguments).stdout.split("arena\n")[1].splitlines()]
    assert heading == ["step", "kernel", "method", "plugin", "cost", "share"]
    assert [row[2:4] for row in rows] == [["cpu.matmul", "kernel"], ["cpu.matmul", "config"], ["softmax", "-"]]
    total = sum(step["cost"] for step in steps)
    assert [row[5] for row in rows] == [f"{step['cost'] / total:.1%}" for step in steps]
    assert rows[0][4] == f"{steps[0]['cost'] / 1000:.1f}k"


def test_inspect_gives_each_reason_once(succeeds):
    body = " ".join(f"a{n} = Tanh(x{n})  p{n} = MatMul(a{n}, w)  x{n + 1} = Add(p{n}, a{n})" for n in range(5))
    model = saved(model_of(f"{body}  y = Neg(x5)", {"x0": (np.float32, X.shape)}, w=W))
    text = succeeds("inspect", model).stdout
    assert text.count("its result is stored") == 1
    assert "  5 nodes (Tanh:a0, Tanh:a1, Tanh:a2, ...): its result is stored" in text
    assert len(json.loads(succeeds("inspect", model, "--json").stdout)["plans"][0]["not_fused"]) == 5


def test_inspect_a_custom_operator_with_several_outputs(succeeds, custom):
    arguments = "inspect", custom, "--plugin", "operators.py"
    step = json.loads(succeeds(*arguments, "--json").stdout)["plans"][0]["steps"][0]
    assert (step["kernel"], step["stores"], step["nodes"]) == ("both_signs", "float32 and float64", ["Signs:p"])
    assert "float32 and float64" in succeeds(*arguments).stdout
