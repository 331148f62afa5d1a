"""Small models, compiled and compared with another implementation."""

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import tilework as tw
from small_models import model_of


def make(body: str, feeds: dict, constants: dict, opset: int, named: dict | None = None) -> onnx.ModelProto:
    """Every result whose name starts with `y` is an output. `named` gives some inputs' shapes with named dimensions."""
    model = model_of(
        body, {name: (x.dtype, (named or {}).get(name, x.shape)) for name, x in feeds.items()}, **constants
    )
    model.opset_import[0].version = opset
    if "com.microsoft" in body:
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    del model.graph.output[:]
    model.graph.output.extend(
        onnx.ValueInfoProto(name=y) for node in model.graph.node for y in node.output if y[:1] == "y"
    )
    return model


def by_onnxruntime(model: onnx.ModelProto, feeds: dict) -> list:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def by_reference(model: onnx.ModelProto, feeds: dict) -> list:
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def assert_agrees(
    body: str, feeds: dict, /, *, opset=22, peer=by_onnxruntime, named=None, tolerance=2e-5, **constants
) -> None:
    """Floats may differ by `tolerance` of the largest one."""
    model = make(body, feeds, constants, opset, named)
    results = tw.compile(model).run(feeds)
    for (name, found), wanted in zip(results.items(), peer(model, feeds), strict=True):
        if found.dtype.kind == "f":
            slack = tolerance * np.abs(wanted).max(initial=1e-3, where=np.isfinite(wanted))
            np.testing.assert_allclose(found, wanted, 0, slack, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=name, strict=True)
