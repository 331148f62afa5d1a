import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from command_line import invoke
from fault_cases import CASES, build, f32, floats, i8, integers
from tilework.compiler import expressions
from tilework.compiler.expressions import Expr
from tilework.compiler.selection import CPU_LIBRARY, reductions
from tilework.graph import nodes
from tilework.graph.builder import Tensor, constant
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
    plant_wrong_kernel(monkeypatch, "sin", "cos")
    assert "The results part at Sin:b, in the compiled kernels." in findings(layers)


# The phase of a spectrum, as a vocoder takes it. A symmetric frame's imaginary part is nothing but rounding errors.
PHASE = """(float[6,32] x) => (y) {
    frame = Abs(x) real = MatMul(frame, cosines) imaginary = MatMul(frame, sines) ratio = Div(real, imaginary)
    phase = Tanh(ratio) p = MatMul(phase, w) scaled = Mul(p, s) y = Sin(scaled)
}"""


@pytest.fixture
def phase():
    angles = np.outer(np.arange(32), np.arange(1, 9)) * 2 * np.pi / 32
    x = floats(6, 32)
    x[0] += np.roll(x[0, ::-1], 1)
    np.save("x.npy", x)
    weights = {"cosines": f32(np.cos(angles)), "sines": f32(np.sin(angles)), "w": floats(8, 4), "s": f32([1, 2, 3, 4])}
    return saved(PHASE, **weights), "x.npy"


def plant_wrong_kernel(monkeypatch, right, wrong):
    combine = expressions.combine
    monkeypatch.setattr(expressions, "combine", lambda op, *operands: combine(op.replace(right, wrong), *operands))


def plant_wrong_pass(monkeypatch, change):
    """It needs a product and its scale together, so it leaves a node that is tested alone as it is."""

    def fold_scale(node, uses):
        if node.origin == ("Mul:scaled",) and isinstance(product := node.arguments[0], nodes.MatMul):
            return change(Tensor(product))
        return None

    monkeypatch.setattr(affine, "fold_scale", Rule(affine.fold_scale.kinds, fold_scale))


def test_a_division_by_rounding_errors_is_no_fault(succeeds, phase):
    text = succeeds("verify", *phase).stdout
    assert "The model amplifies rounding at Div:ratio" in text
    assert "own inputs that node is within 0," in text
    assert "No fault was found" in text


@pytest.mark.parametrize(
    ("body", "node"),
    [
        ("far = Mul(scaled, huge) y = Sin(far)", "Sin:y"),
        ("q = MatMul(x, ws) y = Sub(scaled, q)", "Sub:y"),
        ("q = MatMul(x, ws) y = Less(scaled, q)", "Less:y"),
    ],
)
def test_other_amplifiers_of_a_right_fold(succeeds, body, node):
    w, s = floats(8, 8), f32(np.linspace(0.3, 1.7, 8))
    model = saved(
        f"(float[9,8] x) => (y) {{ p = MatMul(x, w) scaled = Mul(p, s) {body} }}", w=w, s=s, ws=w * s, huge=f32(1e6)
    )
    assert f"amplifies rounding at {node}" in succeeds("verify", model).stdout


def test_an_infinity_that_only_rounding_causes_is_still_reported():
    w, s = floats(8, 8), f32(np.linspace(0.3, 1.7, 8))
    body = "p = MatMul(x, w) scaled = Mul(p, s) q = MatMul(x, ws) d = Sub(scaled, q) a = Abs(d) m = ReduceMax(a)"
    model = saved(f"(float[9,8] x) => (y) {{ {body} y = Log(m) }}", w=w, s=s, ws=w * s)
    assert "NaN or infinity, which first comes from the rounding at Sub:d." in findings(model)


def test_a_tolerance_finer_than_rounding_blames_no_kernel(succeeds):
    assert "No fault" in succeeds("verify", saved("(float[999] x) => (y) { y = Erf(x) }"), "--tolerance", "0").stdout


def test_a_faulty_pass_after_an_amplifier_is_found(phase, monkeypatch):
    plant_wrong_pass(monkeypatch, lambda product: product)
    text = findings(*phase)
    assert "The results part at Mul:scaled, in the pass fold_affine." in text
    assert "the pass is wrong" in text


@pytest.mark.parametrize(("right", "wrong", "node"), [("abs", "neg", "Abs:frame"), ("sin", "cos", "Sin:y")])
def test_a_faulty_kernel_before_or_after_an_amplifier_is_found(phase, monkeypatch, right, wrong, node):
    plant_wrong_kernel(monkeypatch, right, wrong)
    text = findings(*phase)
    assert f"The results part at {node}, in the compiled kernels." in text
    assert "a kernel is wrong" in text


AMPLIFIED = "(float[9,4] x) => (y) { p = MatMul(x, w) scaled = Mul(p, s) far = Mul(scaled, huge) y = Sin(far) }"


def test_a_faulty_kernel_in_the_amplifier_itself_is_found(monkeypatch):
    plant_wrong_kernel(monkeypatch, "sin", "cos")
    model = saved(AMPLIFIED, w=floats(4, 4), s=f32([0.3, 0.7, 1.1, 1.3]), huge=f32(1e6))
    assert "The results part at Sin:y, in the compiled kernels." in findings(model)


@pytest.mark.parametrize("factor", [0.1, 1e30, np.nan])
@pytest.mark.parametrize("when", ["fused", "always"])
def test_a_fault_where_rounding_leaves_no_digit(succeeds, monkeypatch, when, factor):
    """Noise makes one of these equal scores the highest by far."""
    np.save("x.npy", np.full([2, 300], -1e12, np.float32))
    model = saved("(float[2,300] x) => (y) { s = Mul(x, k) y = Softmax(s) }", k=f32(0.3))
    assert "agrees" in succeeds("verify", model, "x.npy").stdout

    class Wrong(reductions.softmax):
        def call(self, flow, config):
            (x,), result = self.operands, super().call(flow, config)
            if when == "fused" and not x.operations:
                return result
            return expressions.combine("mul", result, Expr.number(factor, x.dtype, x.shape))

    monkeypatch.setitem(CPU_LIBRARY, nodes.Softmax, [Wrong])
    if (when, factor) == ("always", 0.1):  # less than the noise, and there is nothing else to compare with
        assert "these inputs cannot check it" in succeeds("verify", model, "x.npy").stdout
    else:
        assert "The results part at Softmax:y, in the compiled kernels." in findings(model, "x.npy")


def test_a_small_fault_is_not_taken_for_the_rounding_that_is_amplified(monkeypatch):
    plant_wrong_pass(monkeypatch, lambda product: product @ constant(f32(np.eye(4) * 2.001)))
    model = saved(AMPLIFIED, w=floats(4, 4), s=f32([2, 2, 2, 2]), huge=f32(1e6))
    assert "The results part at Mul:scaled, in the pass fold_affine." in findings(model)


@pytest.mark.parametrize(
    ("last", "change"),
    [
        ("Cast<to = 7>(p)", lambda y: y + 1000),
        ("Cast<to = 6>(p)", lambda y: y + 1),
        ("Sqrt(p)", lambda y: y * 2),  # noise makes a few NaNs
        ("Reciprocal(p)", lambda y: y * 2),  # and blows a few elements up
    ],
)
def test_a_few_elements_that_rounding_tips_excuse_no_fault_in_the_others(succeeds, monkeypatch, last, change):
    x, w = abs(floats(64, 8)) + 1, abs(floats(8, 32)) * 100
    x[0], w[1] = [1, -1, 0, 0, 0, 0, 0, 0], w[0] + 1e-5
    x[1], w[2] = np.eye(8)[2], 7
    np.save("x.npy", x)
    model = saved(f"(float[64,8] x) => (y) {{ p = MatMul(x, w) y = {last} }}", w=w)
    assert "The results part" not in invoke("verify", model, "x.npy").stdout
    planted = set()

    def wrong(node, uses):
        """It needs the product, as a fusion does."""
        if node not in planted and any(isinstance(each, nodes.MatMul) for each in node.operands):
            planted.add(copy := node.map_operands(lambda each: each))
            return change(Tensor(copy))
        return None

    monkeypatch.setattr(affine, "fold_scale", Rule((nodes.Cast, nodes.Elementwise), wrong))
    assert "the pass is wrong" in findings(model, "x.npy")


def test_tipped_integers_are_not_said_to_agree(succeeds):
    w, s = floats(8, 64), f32(np.linspace(3e4, 17e4, 64))
    model = saved("(float[64,8] x) => (y) { p = MatMul(x, w) scaled = Mul(p, s) y = Cast<to = 7>(scaled) }", w=w, s=s)
    text = succeeds("verify", model).stdout
    assert "y: integers, NaNs or infinities differ, because of that rounding" in text
    assert not re.search(r"\binf\b|results agree", text)


def test_a_chaotic_node_is_not_called_right(succeeds):
    graph = "(float[300,1,4] x) => (y) { y = RNN<hidden_size = 32>(x, w, r) }"
    text = succeeds("verify", saved(graph, w=floats(1, 32, 4) / 100, r=floats(1, 32, 32))).stdout
    assert "these inputs cannot check it" in text
    assert "is within" not in text


@pytest.mark.parametrize("winograd", ["0", "1"])
def test_a_difference_after_a_winograd_convolution_gets_a_hint(monkeypatch, winograd):
    monkeypatch.setenv("TILEWORK_WINOGRAD", winograd)
    body = "t = Tanh(x) c = Conv<pads = [1, 1, 1, 1]>(t, w) far = Mul(c, huge) y = Sin(far)"
    w = f32(np.random.default_rng(0).standard_normal((64, 64, 3, 3)))
    model = saved(f"(float[1,64,24,24] x) => (y) {{ {body} }}", w=w, huge=f32(1e3))
    assert ("TILEWORK_WINOGRAD=0" in invoke("verify", model, "--device", "cpu").stderr) == (winograd == "1")


def test_the_source_of_a_nan_is_named_and_a_harmless_infinity_is_not():
    body = "far = Div(x, zero) fine = Tanh(far) small = Sub(fine, two) root = Sqrt(small) y = Add(root, x)"
    model = saved(f"(float[4] x) => (y) {{ {body} }}", zero=f32(0), two=f32(2))
    assert "NaN or infinity, which first comes from Sqrt:root." in findings(model)
    np.save("x.npy", f32([1, np.nan, 2, 3]))
    assert "comes from the input 'x'" in findings(model, "x.npy")


def test_every_block_of_a_loop_is_checked(succeeds):
    model, feeds, _ = CASES["loop_stacks_scan_outputs"]()
    onnx.save(model, "model.onnx")
    np.savez("in.npz", **feeds)
    assert "in 3 runs of its blocks" in succeeds("verify", "model.onnx", "in.npz").stdout
    assert "On the host" not in succeeds("inspect", "model.onnx", "in.npz").stdout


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


def test_one_long_cell_keeps_the_columns_of_inspect_aligned(succeeds):
    results = " ".join(
        f"y{at} = Softmax(x{at // 11})" if at % 11 == 0 else f"y{at} = Softmax(y{at - 1})" for at in range(12)
    )
    model = saved(f"(float[2,4] x0, float[a_dimension_with_a_long_name,4] x1) => (y10, y11) {{ {results} }}")
    heading, *rows = re.findall(r"^  (?:step|\d+) .*", succeeds("inspect", model).stdout, re.MULTILINE)
    assert [row.index("Softmax:") for row in rows] == [heading.index("nodes")] * 12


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
def test_a_plugin_defines_an_operator(command, succeeds, fails):
    opsets = '<ir_version: 10, opset_import: ["": 21, "com.example": 1]>'
    onnx.save(onnx.parser.parse_model(f"{opsets} m (float[2,5] x) => (y) {{ y = com.example.Snake(x) }}"), "model.onnx")
    assert "not a Python file" in fails(command, "model.onnx", "--plugin", "absent.py")
    plugin = Path(__file__).parents[2] / "examples" / "custom_operator.py"
    succeeds(command, "model.onnx", "--plugin", plugin)
    assert "Snake" in fails(command, "model.onnx")  # the definition has not stayed
