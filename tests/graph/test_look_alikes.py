"""For every rewrite, a graph that it changes, and one nearly the same that it must leave alone."""

import pytest

from fault_cases import build, f32, floats, i8, i32, i64, integers, u8
from graph_checks import checked, optimized
from tilework.graph import rewrite

INPUTS = "float[4,4] x, int32[4,4] n, uint8[4,4] u, int8[4,4] i, int64[2] at"
FEEDS = {"x": floats(4, 4), "n": i32(integers(-9, 9, 4, 4)), "at": i64([3, 0])}
FEEDS |= {"u": u8(integers(0, 255, 4, 4)), "i": i8(integers(-128, 127, 4, 4))}
CONSTANTS = {
    **{name: f32(value) for name, value in {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3}.items()},
    **{"root2": f32(2**0.5), "s": f32(1 / 16), "t": f32(7 / 16), "z": u8(0), "z9": u8(9), "iz": i8(0), "k": i32(5)},
    **{
        "row": f32([1, 2, 4, 8]),
        "column": f32([[1], [2], [4], [8]]),
        "w": floats(4, 4, seed=1),
        "bq": i32([1, 2, 3, 4]),
    },
    **{"wq": i8(integers(-9, 9, 4, 4)), "ss": f32(1 / 256), "first": i64([0]), "last": i64([-1]), "pair": i64([0, 1])},
    **{"flat": i64([16]), "square": i64([4, 4]), "cube": i64([2, 4, 4]), "wide": i64([2, 8]), "split": i64([2, 2, 4])},
    **{"tall": i64([8, 4]), "pads": i64([1, 0, 0, 1]), "nothing": f32([[0] * 4] * 4), "pairs": i64([8, 2])},
}
PRODUCT = "d = DequantizeLinear(u, s, z9) v = DequantizeLinear(wq, s, iz) p = MatMul(d, v)"
ATTEND = "r = MatMul(x, x) b = Add(r, {}) p = Softmax(b) y = MatMul(p, x)"
NORM = """m = ReduceMean(x, last) c = Sub(x, m) q = Mul(c, {}) v = ReduceMean(q, last)
    g = Add(v, s) d = Sqrt(g) y = Div(c, d)"""

# The rule, a body with a gap, what fills the gap to make the rule apply, and what fills it to make a look-alike.
PAIRS = [
    ("drop_idle", "y = Transpose<perm = {}>(x)", "[0, 1]", "[1, 0]"),
    ("merge_views", "a = Reshape(x, wide) b = {}(a) y = Reshape(b, flat)", "Identity", "Neg"),
    (
        "transpose_before_merging_axes",
        "a = Reshape(x, split) b = Neg(a) c = Reshape(b, {}) d = Transpose(c) y = Reshape(d, flat)",
        "square",
        "pairs",
    ),
    ("rejoin_slices", "a, b = Split<num_outputs = 2>(x) y = Concat<axis = 0>({})", "a, b", "b, a"),
    ("slice_for_one_index", "y = Gather(x, {})", "last", "pair"),
    ("broadcast_after_view", "a = Expand(x, cube) y = {}", "Transpose(a)", "Reshape(a, tall)"),
    ("broadcast_after_arithmetic", "a = Expand(x, cube) y = {}(a)", "Neg", "Softmax"),
    ("shrink_attention_bias", ATTEND, "nothing", "w"),
    ("constant_last", "y = {}(three, x)", "Mul", "Sub"),
    ("drop_neutral_operand", "y = {}", "Mul(x, one)", "Add(x, zero)"),
    ("drop_neutral_operand", "e = Exp(x) y = {}", "Div(e, one)", "Div(one, e)"),
    ("prefer_add_and_multiply", "y = Div(x, {})", "two", "three"),
    ("merge_integer_offsets", "{}", "a = Add(n, k) y = Add(a, k)", "a = Add(x, t) y = Add(a, t)"),
    ("merge_casts", "a = Cast<to = {}>(n) y = Cast<to = 1>(a)", "7", "2"),
    ("fold_known", "d = DequantizeLinear(wq, s) c = Add(d, {}) a = Neg(c) y = Mul(a, x)", "w", "x"),
    ("fold_quantized_constant", "d = DequantizeLinear({}, s) y = Add(d, x)", "wq", "i"),
    ("layer_norm", NORM, "c", "x"),
    (
        "layer_norm_through_float64",
        """m = ReduceMean(x, last) a = Sub(x, m) c = Cast<to = 11>(a) q = Mul(c, c) v = ReduceMean(q, last)
        e = Cast<to = 11>(s) g = Add(v, e) d = Sqrt(g) r = Div(c, d) y = Cast<to = {}>(r)""",
        "10",
        "1",
    ),
    ("gelu", "d = Div(x, {}) e = Erf(d) a = Add(e, one) p = Mul(x, a) y = Mul(p, half)", "root2", "three"),
    ("softmax", "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) r = ReduceSum(e, {}) y = Div(e, r)", "last", "first"),
    ("attention", "r = MatMul(x, x) p = Softmax<axis = {}>(r) y = MatMul(p, x)", "1", "0"),
    ("fold_scale", "p = MatMul(x, w) y = Mul(p, {})", "row", "column"),
    ("merge_biases", "p = MatMul(x, w) a = Add(p, row) b = Add(a, row) y = Mul(b, {})", "x", "a"),
    ("view_before_dequantize", "d = DequantizeLinear<axis = 1>(i, {}) y = Reshape(d, flat)", "s", "row"),
    ("gather_before_dequantize", "d = DequantizeLinear<axis = 0>(wq, {}) y = Gather(d, at)", "s", "row"),
    ("cancel_pair", "d = DequantizeLinear(u, s, z) y = QuantizeLinear(d, s, {})", "z", "z9"),
    ("cancel_pair", "d = DequantizeLinear(u, s, z) y = QuantizeLinear(d, s, {})", "z", "iz"),
    (
        "quantize_before_movement",
        "d = DequantizeLinear(u, s, z) p = Pad(d, pads) y = QuantizeLinear(p, {}, z)",
        "s",
        "t",
    ),
    (
        "integer_matmul",
        "d = DequantizeLinear(u, s) v = DequantizeLinear<axis = {}>(wq, row) y = MatMul(d, v)",
        "1",
        "0",
    ),
    ("integer_bias", PRODUCT + " b = DequantizeLinear(bq, {}) y = Add(p, b)", "ss", "s"),
    ("byte_matmul", "a = Cast<to = 6>({}) b = Cast<to = 6>(i) y = MatMul(a, b)", "u", "x"),
    ("retype_dequantize", "q = QuantizeLinear(x, t, iz) d = DequantizeLinear({}, s, iz) y = Neg(d)", "q", "i"),
    ("retype_at_source", "q = QuantizeLinear(x, t, iz) y = MatMulInteger({}, wq)", "q", "i"),
    ("drop_saturated_bound", "r = Relu(x) y = QuantizeLinear(r, t, {})", "z", "z9"),
    ("fold_division", PRODUCT + " a = {}(p) y = QuantizeLinear(a, t, z9)", "Relu", "Abs"),
    (
        "fold_scale_into_dequantize",
        "d = DequantizeLinear(u, s, z9) v = DequantizeLinear(i, t, iz) p = MatMul(d, v) y = Div({})",
        "p, three",
        "p, row",
    ),
    ("function_of_a_byte", "d = DequantizeLinear(u, s, z9) r = Div(d, {}) y = QuantizeLinear(r, t, z)", "three", "row"),
]


def model_of(body):
    return build(f"({INPUTS}) => (y) {{ {body} }}", **CONSTANTS)


@pytest.fixture
def rules(monkeypatch):
    """For each rule that a pass has tried, whether it has changed anything."""
    changed, start = {}, rewrite._Rewriter.__init__

    def watched(rule):
        def apply(node, uses):
            outcome = rule.apply(node, uses)
            result = getattr(outcome, "node", outcome)
            changed[apply.__name__] |= isinstance(result, rewrite.Node) and result is not node
            return outcome

        apply.__name__ = rule.apply.__name__
        changed.setdefault(apply.__name__, False)
        return rewrite.Rule(rule.kinds, apply)

    monkeypatch.setattr(
        rewrite._Rewriter, "__init__", lambda self, graph, given: start(self, graph, [*map(watched, given)])
    )
    return changed


@pytest.mark.parametrize("applies", [True, False], ids=["match", "look-alike"])
@pytest.mark.parametrize(("rule", "body", "match", "look_alike"), PAIRS, ids=[pair[0] for pair in PAIRS])
def test_rule(rule, body, match, look_alike, applies, rules):
    checked(model_of(body.format(match if applies else look_alike)), **FEEDS)
    assert rules[rule] == applies


def test_every_rule_has_a_look_alike(rules):
    optimized(model_of("y = Neg(x)"))
    assert set(rules) == {pair[0] for pair in PAIRS}
