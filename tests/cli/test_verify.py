import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from command_line import invoke
from fault_cases import CASES, build, f32, floats, i8, integers
from tilework.engine import fusion
from tilework.graph.passes import affine
from tilework.graph.rewrite import Rule

LAYERS = """(float[n,4] x) => (float[n,4] y) {
    a = Tanh(x) p = MatMul(a, w) scaled = Mul(p, s) b = Sin(scaled) c = MatMul(b, w) y = Add(c, a)
}"""


def saved(text, **constants):
    onnx.save(build(text, **constants), "model.onnx")
    return "model.onnx"


@pytest.fixture
def layers():
    return saved(LAYERS, w=floats(4, 4), s=f32([1, 2, 3, 4]))


def findings(*arguments):
    result = invoke("verify", *arguments)
    assert result.exit_code == 1, result.output
    return result.stdout


def test_a_right_model(succeeds, layers):
    assert "agrees with the unoptimized graph, within 0.001" in succeeds("verify", layers, "--dim", "n=9").stdout


def test_a_faulty_pass_is_named_with_its_node(layers, monkeypatch):
    def fold_scale(node, uses):
        return node.arguments[0] if node.origin == ("Mul:scaled",) else None

    monkeypatch.setattr(affine, "fold_scale", Rule(affine.fold_scale.kinds, fold_scale))
    assert "The results part at Mul:scaled, in the pass fold_affine." in findings(layers)


def test_a_faulty_kernel_is_named_with_its_node(layers, monkeypatch):
    combine = fusion.formulas.combine
    monkeypatch.setattr(fusion.formulas, "combine", lambda op, *operands: combine(op.replace("sin", "cos"), *operands))
    assert "The results part at Sin:b, in the compiled kernels." in findings(layers)


def test_the_source_of_a_nan_is_named_and_a_harmless_infinity_is_not():
    body = "far = Div(x, zero) fine = Tanh(far) small = Sub(fine, two) root = Sqrt(small) y = Add(root, x)"
    model = saved(f"(float[4] x) => (y) {{ {body} }}", zero=f32(0), two=f32(2))
    assert "NaN or infinity, which first comes from Sqrt:root." in findings(model)
    np.save("x.npy", f32([1, np.nan, 2, 3]))
    assert "comes from the input 'x'" in findings(model, "x.npy")


def test_every_segment_of_a_loop_is_checked(succeeds):
    model, feeds, _ = CASES["loop_stacks_scan_outputs"]()
    onnx.save(model, "model.onnx")
    np.savez("in.npz", **feeds)
    assert "in 3 runs of its segments" in succeeds("verify", "model.onnx", "in.npz").stdout
    assert "On the host\n  Loop" in succeeds("inspect", "model.onnx", "in.npz").stdout


def test_inspect_gives_steps_memory_and_reasons(succeeds, layers):
    report = json.loads(succeeds("inspect", layers, "--json", "--dim", "n=1000").stdout)
    (plan,) = report["plans"]
    assert [(x["name"], x["dtype"], x["shape"]) for x in report["inputs"]] == [("x", "float32", ["n", 4])]
    assert [(step["kernel"], step["layout"], step["nodes"]) for step in plan["steps"]] == [
        ("elementwise", "(4*n,)", ["Tanh:a"]),
        ("matmul", "(n, 4)", ["MatMul:p", "Mul:scaled", "Sin:b"]),
        ("matmul", "(n, 4)", ["MatMul:c", "Add:y"]),
    ]
    assert 32_000 <= plan["arena_bytes"] < 34_000
    assert "Tanh:a: its result is stored: several nodes" in succeeds("inspect", layers).stdout


@pytest.mark.parametrize(("axis", "text"), [(1, "int8 -> float32"), (0, "Not in int8\n  MatMul:y: the scale of the")])
def test_inspect_says_what_runs_in_int8(succeeds, axis, text):
    body = f"d = DequantizeLinear(x, s) v = DequantizeLinear<axis = {axis}>(w, t) y = MatMul(d, v)"
    model = saved(f"(uint8[3,4] x) => (y) {{ {body} }}", s=f32(0.5), t=f32([1, 2, 3, 4]), w=i8(integers(-9, 9, 4, 4)))
    assert text in succeeds("inspect", model).stdout


def test_run_takes_and_saves_strings_sequences_and_narrow_types(succeeds):
    body = "parts = SplitToSequence(x) same = Equal(words, words) twice = StringConcat(words, words)"
    Path("in.json").write_text(json.dumps({"x": [1.5, -2], "words": ["a", "é"]}))
    succeeds(
        "run",
        saved(f"(bfloat16[2] x, string[2] words) => (parts, twice) {{ {body} }}", opset=24),
        "in.json",
        "--save",
        "out.json",
    )
    assert json.loads(Path("out.json").read_text()) == {"parts.0": [1.5], "parts.1": [-2], "twice": ["aa", "éé"]}


@pytest.mark.parametrize("command", ["run", "bench"])
def test_a_plugin_defines_an_operator(command, fails):
    """In a process of its own, since a definition stays."""
    opsets = '<ir_version: 10, opset_import: ["": 21, "com.example": 1]>'
    onnx.save(onnx.parser.parse_model(f"{opsets} m (float[2,5] x) => (y) {{ y = com.example.Snake(x) }}"), "model.onnx")
    assert "not a Python file" in fails(command, "model.onnx", "--plugin", "absent.py")
    plugin = Path(__file__).parents[2] / "examples" / "custom_operator.py"
    subprocess.run([sys.executable, "-m", "tilework", command, "model.onnx", "--plugin", plugin], check=True)
