"""Models for tests of serving: a quick one, and two that take as long as their inputs say."""

import numpy as np

from fault_cases import build, floats

W = floats(64, 64, seed=1)
LAYER = build("(float[n,64] x) => (float[n,64] y) { p = MatMul(x, w) y = Relu(p) }", w=W)
# Adds 1 to x, `iterations` times.
ENDLESS = build(
    """(int64 iterations, float[1] x) => (float[1] y) {
        y = Loop<body = step (int64 i, bool go, float[1] s) => (bool again, float[1] t) {
            again = Identity(go) t = Add(s, one) }>(iterations, , x) }""",
    one=np.ones(1, np.float32),
)
# One plan of many steps. An identity matrix comes out as it went in.
_PRODUCTS = " ".join(f"t{at + 1} = MatMul(t{at}, t0)" for at in range(200))
POWERS = build(f"(float[n,n] t0) => (float[n,n] t200) {{ {_PRODUCTS} }}")


def check_layer(model, rows=3):
    x = floats(rows, 64, seed=rows)
    np.testing.assert_array_equal(model.run({"x": x})["y"], (x @ W).clip(0), strict=True)
