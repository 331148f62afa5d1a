"""The onnx package's node tests, through the back end and judged by onnx's own comparison.

`python tests/compat/test_node_cases.py DEVICE` runs them all on a device, and prints what fails.
"""

import random
import sys
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from tilework.compat import onnx_backend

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
