"""The onnx package's own test cases, for every operator that the importer defines."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from graph_checks import assert_outputs
from tilework import ModelError
from tilework.core import dtypes
from tilework.graph.passes import optimize
from tilework.importer import import_model
from tilework.importer.registry import OPERATORS

# The only reasons for which a case of a defined operator may be refused.
KNOWN_LIMITS = re.compile(
    r"element type \w+ is not supported|only tensors are supported|training_mode|optional output"
    r"|window_size' is not supported|Attention .* too many positional arguments"
)
# Its expected values count taps beyond the padding, against the specification. test_operators.py covers the rule.
WRONG_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases() -> dict[str, list]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")
    by_operator: dict[str, list] = {}
    for case in found:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name and case.name != WRONG_CASE:
            by_operator.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return by_operator


def as_array(value: object) -> np.ndarray:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def import_case(case):
    """The cases pass shapes and axes as inputs, where real models have constants."""
    try:
        return import_model(case.model)
    except ModelError as error:
        if not re.search("data-dependent|set at run time", str(error)):
            raise
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for declared, value in zip(model.graph.input, map(as_array, case.data_sets[0][0]), strict=True):
        if value.dtype == np.int64 or value.size == 1:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
    return import_model(model)


@pytest.mark.parametrize("name", sorted(name for domain, name in OPERATORS if not domain and name != "GlobalLpPool"))
def test_operator_gives_the_expected_outputs(name, cases):
    refusals = []
    for case in cases[name]:
        try:
            graph = import_case(case)
        except ModelError as error:
            refusals.append(str(error))
            continue
        inputs, outputs = case.data_sets[0]
        feeds = {each.name: as_array(value) for each, value in zip(case.model.graph.input, inputs, strict=True)}
        for each in (graph, optimize(graph, activations=dtypes.uint8), optimize(graph, activations=dtypes.int8)):
            assert_outputs(each, feeds, list(map(as_array, outputs)), case.rtol, case.atol)
    assert len(refusals) < len(cases[name])
    assert [refusal for refusal in refusals if not KNOWN_LIMITS.search(refusal)] == []
