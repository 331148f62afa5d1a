"""Checks the random models of program_generator.py: compiled, beside the region evaluator and ONNX Runtime.

`python tests/support/random_programs.py 2000` checks that many, and `2000 3000` that range. With `--evaluator` first,
nothing is compiled, which checks only the importer but is several times as fast.
"""

import sys
from collections import Counter
from unittest import mock

import numpy as np
import onnx
import onnxruntime

import tilework as tw
from program_generator import RandomProgram, with_shadowed_names
from tilework.compiler import driver
from tilework.executor.host.operators import DEFINITIONS
from tilework.graph.evaluate_regions import NoCase, evaluate_function
from tilework.importer import models
from tilework.importer.loading import NO_CUSTOM_OPERATORS
from tilework.importer.regions.cases import Cases

REQUESTS = 3
MOST_MISSES = 60  # for one request


class Evaluated:
    """Runs a model in the region evaluator, and imports it again whenever a run calls for another case."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._opened, self._cases = models.open_model(model, {}, None, (), {}, NO_CUSTOM_OPERATORS), Cases({})
        self.function, self.misses = models.import_function(*self._opened, self._cases), 0

    def run(self, feeds: dict) -> dict:
        for _ in range(MOST_MISSES):
            try:
                return evaluate_function(self.function, feeds, DEFINITIONS)
            except NoCase as miss:
                self._cases, self.misses = Cases(self._cases.current, miss), self.misses + 1
            self.function = models.import_function(*self._opened, self._cases)
        raise AssertionError("the run keeps missing")


def by_onnx_runtime(model: onnx.ModelProto, requests: list[dict]) -> list[list | None]:
    """Its results for each request, or None where it fails, as on some empty tensors and nested SequenceMaps."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_mem_reuse = 1, 4, False
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    results = [None] * len(requests)
    for at, feeds in enumerate(requests):
        try:
            results[at] = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
        except (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.RuntimeException):
            continue
    return results


def assert_same(found: object, expected: object, where: str) -> None:
    if isinstance(expected, list):
        assert isinstance(found, list), where
        assert len(found) == len(expected), where
        for a, b in zip(found, expected, strict=True):
            assert_same(a, b, where)
    else:
        np.testing.assert_array_equal(found, expected, where, strict=True)


def is_one_graph(model: onnx.ModelProto) -> bool:
    try:
        models.import_model(model)
    except models.NeedsRegions:
        return False
    return True


def check_random_program(seed: int, compiles: bool = True) -> int:
    """The region evaluator, the compiled model and a second one from the cache all give what ONNX Runtime does.

    Returns how many of the requests ONNX Runtime could run. The others are compared with the evaluator alone.
    """
    program = RandomProgram(seed)
    model = with_shadowed_names(program.model) if seed % 2 else program.model
    requests = [program.feeds() for _ in range(REQUESTS)]
    references, evaluated = by_onnx_runtime(program.model, requests), Evaluated(model)
    compiled = tw.compile(model) if compiles else None
    answers = [list(evaluated.run(feeds).values()) for feeds in requests]
    for at, (feeds, reference, expected) in enumerate(zip(requests, references, answers, strict=True)):
        if reference is not None:
            assert_same(expected, reference, f"request {at}, evaluated")
        if compiled:
            assert_same(list(compiled.run(feeds).values()), expected, f"request {at}, compiled")
    if compiled:
        # A cached plan has the cases of the last request. Which variant of one graph serves it depends on the others.
        at = 0 if is_one_graph(model) else -1
        with mock.patch.object(driver, "compile_plan", side_effect=AssertionError("it is not in the cache")):
            assert_same(list(tw.compile(model).run(requests[at]).values()), answers[at], "from the cache")
    return sum(each is not None for each in references)


if __name__ == "__main__":
    outcomes, numbers = Counter(), [int(each) for each in sys.argv[1:] if each != "--evaluator"]
    for number in range(*numbers):
        try:
            referenced = check_random_program(number, "--evaluator" not in sys.argv)
            outcomes.update({"seeds agree": 1, "requests that ONNX Runtime cannot run": REQUESTS - referenced})
        except Exception as error:
            outcomes["seeds fail"] += 1
            print(number, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
    print(dict(outcomes))
