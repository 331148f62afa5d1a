"""The onnx package's node tests, through the back end and judged by onnx's own comparison.

`python tests/compat/test_node_cases.py DEVICE` runs them all on a device, and prints what fails.
"""

import contextlib
import copy
import random
import sys
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from tilework.compat import onnx_backend
from tilework.importer import import_model
from tilework.importer.models import NeedsRegions

SHARES = 16
LINES = Path(__file__).with_name("known_failures.txt").read_text().splitlines()
KNOWN = [line for line in LINES if line and line[0] != "#"]


def load_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def failure(case, device):
    def arrays(values):
        return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]

    try:
        model = onnx_backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            Runner.assert_similar_outputs(arrays(outputs), model.run(arrays(inputs)), case.rtol, case.atol)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def listed(case):
    return next((line for line in KNOWN if fnmatchcase(case.name, f"test_{line.lstrip('?')}")), None)


@pytest.fixture(scope="module")
def cases():
    return load_cases()


@pytest.mark.conformance
@pytest.mark.parametrize("share", range(SHARES))
def test_every_case_passes_on_the_cpu_unless_it_is_listed(cases, share):
    surprises = {}
    for case in cases[share * len(cases) // SHARES : (share + 1) * len(cases) // SHARES]:
        problem, line = failure(case, "CPU"), listed(case)
        if bool(problem) != bool(line) and not (line and line[0] == "?"):
            surprises[case.name] = problem or "it passes, so take it off the list"
    assert surprises == {}


def test_the_list_is_short_and_current(cases):
    lines = [line for case in cases if (line := listed(case))]
    assert len(lines) < 0.04 * len(cases)
    assert set(lines) == set(KNOWN)


def retyped(case, dtype):
    """The case's model with floats of another type, and the types that onnx infers for its outputs, if it is valid."""
    model = copy.deepcopy(case.model)
    for each, value in zip(list(model.graph.input), case.data_sets[0][0], strict=True):
        if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            each.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        elif isinstance(value, np.ndarray) and value.dtype == np.int64:  # it may decide a shape
            model.graph.input.remove(each)
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, each.name))
    for each in model.graph.output:
        each.ClearField("type")
    try:
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return None
    codes = {each.name: each.type.tensor_type.elem_type for each in inferred.graph.output}
    return model, {name: onnx.helper.tensor_dtype_to_np_dtype(code) for name, code in codes.items() if code}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_operator_gives_its_declared_types_in_16_bits(cases, dtype):
    single = {case.model.graph.node[0].op_type: case for case in cases if len(case.model.graph.node) == 1}
    found, declared = {}, {}
    for name, case in single.items():
        if not listed(case) and (valid := retyped(case, dtype)):
            with contextlib.suppress(NeedsRegions):
                graph = import_model(valid[0])
                found[name] = {each: graph.types.get(each, graph.outputs[each].dtype) for each in valid[1]}
                declared[name] = valid[1]
    assert sum(np.dtype(dtype) in types.values() for types in declared.values()) > 90
    assert found == declared


@pytest.mark.toolchain
def test_a_sample_passes_on_opencl(cases, monkeypatch):
    monkeypatch.setenv("TILEWORK_BUILD_OPTIONS", "-cl-opt-disable")
    sample = random.Random(0).sample([case for case in cases if not listed(case)], 80)
    assert {case.name: problem for case in sample if (problem := failure(case, "opencl"))} == {}


if __name__ == "__main__":
    every = load_cases()
    failed = 0
    for each in every:
        if problem := failure(each, sys.argv[1]):
            failed += 1
            print(each.name, "(listed)" if listed(each) else problem, flush=True)
    print(f"{len(every) - failed} of {len(every)} pass")
