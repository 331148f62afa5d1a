"""Adds an ONNX operator in Python: Snake, the activation x + sin(a * x)**2 / a of some audio models.

The command line loads this file with `tilework run model.onnx --plugin examples/custom_operator.py`.
"""

import numpy as np

import tilework as tw
import tilework.language as tl


@tw.jit
def snake_kernel(x, out, alpha, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    values = x.load([start], [BLOCK])
    wave = tl.sin(alpha * values)
    out.store([start], values + wave * wave / alpha)


@tw.operator("com.example", "Snake")
def snake(x, *, alpha=1.0):
    """Runs once, as the model is compiled. `x` has a type and a shape, whose sizes may be symbolic, and no elements."""
    out = x.new_empty(x.shape)
    snake_kernel[(tw.cdiv(x.size, 256),)](x.reshape(-1), out.reshape(-1), alpha, BLOCK=256)
    return out


MODEL = """
<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
snake_then_relu (float[batch, 5] x) => (float[batch, 5] y) {
    waves = com.example.Snake<alpha = 2.0>(x)
    y = Relu(waves)
}
"""


def main():
    import onnx.parser

    # The Relu becomes part of the kernel's store, and one compiled plan serves every batch size.
    model = tw.compile(onnx.parser.parse_model(MODEL))
    for batch in (1, 300):
        x = np.random.default_rng(0).standard_normal((batch, 5), np.float32)
        np.testing.assert_allclose(model.run({"x": x})["y"], np.maximum(x + np.sin(2 * x) ** 2 / 2, 0), atol=1e-6)
    print("The model with our own operator is right.")


if __name__ == "__main__":
    main()
