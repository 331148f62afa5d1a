"""Compiles the two small models that docs/architecture.md follows, and writes each stage's result into a folder.

Run it as `python examples/compiler_stages.py FOLDER`.
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnx.parser

import tilework as tw

CONV = """g (float[n, 16, 32, 32] x) => (float[n, 16, 16, 32] y) {
    [conv] c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, b)
    [scale] d = Mul(c, s)
    [relu] e = Relu(d)
    [nhwc] y = Transpose<perm = [0, 2, 3, 1]>(e)
}"""
ATTENTION = """g (float[1, 4, n, 64] q, float[1, 4, n, 64] k, float[1, 4, n, 64] v) => (float[1, n, 4, 64] y)
<float eighth = {0.125}> {
    [keys] kt = Transpose<perm = [0, 1, 3, 2]>(k)
    [scores] s = MatMul(q, kt)
    [scale] t = Mul(s, eighth)
    [softmax] p = Softmax(t)
    [values] o = MatMul(p, v)
    [heads] y = Transpose<perm = [0, 2, 1, 3]>(o)
}"""


def dump_stages(folder, text, **weight_shapes):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    random = np.random.default_rng(0)
    for name, shape in weight_shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    os.environ["TILEWORK_DUMP"] = str(folder)
    tw.compile(model)
    print(f"{folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")


def main(folder):
    dump_stages(folder / "conv", CONV, w=(32, 16, 3, 3), b=(32,), s=(32, 1, 1))
    dump_stages(folder / "attention", ATTENTION)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "stages"))
