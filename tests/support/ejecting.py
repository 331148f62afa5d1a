"""Ejects a model's kernels, edits the file, and looks at what is compiled with it."""

from pathlib import Path

import numpy as np
import onnx

from command_line import invoke
from small_models import model_of, sample
from tilework.api.compile import compile_model
from tilework.inspection.observed import Observer

X, W = sample([3, 8]), sample([8, 8], seed=1)
STORE = "out.store([batch, row, panel * COLUMNS], acc)"  # of the CPU's matmul


def named(model: onnx.ModelProto, *names: str) -> onnx.ModelProto:
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return model


def twins(rows: int | str = 3, w: np.ndarray = W) -> onnx.ModelProto:
    """Two matmuls that would share one kernel. `y` is `x @ w` above `z @ w`."""
    body = "a = MatMul(x, w)  b = MatMul(z, w)  y = Concat<axis = 0>(a, b)"
    inputs = dict.fromkeys("xz", (np.float32, [rows, len(w)]))
    return named(model_of(body, inputs, w=w), "first", "second", "both")


def saved(model: onnx.ModelProto, name: str = "model.onnx") -> str:
    onnx.save(model, name)
    return name


def eject(model: onnx.ModelProto, node: str, *options: str, file: str = "mine.py") -> Path:
    """Run the command, which must succeed. It leaves the model in model.onnx."""
    result = invoke("eject", saved(model), node, "--save", file, *options)
    assert result.exit_code == 0, result.output
    return Path(file)


def edit(file: Path, old: str, new: str) -> Path:
    text = file.read_text(encoding="utf-8")
    assert text.count(old) == 1, old
    file.write_text(text.replace(old, new), encoding="utf-8")
    return file


def line_of(file: Path, text: str) -> int:
    (number,) = [at for at, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1) if text in line]
    return number


def observed(model: onnx.ModelProto, **options):
    """A compiled model, and the compilation of its first plan."""
    return compile_model(model, observer=(seen := Observer()), **options), seen.plans[0].compilation
