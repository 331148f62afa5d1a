"""A kernel is found in the cache without being traced, and is never taken for another."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from small_models import compiled, model_of, sample
from tilework.backends.cpu import lower
from tilework.compiler import codegen
from tilework.compiler.fingerprints import fingerprint
from tilework.kernels import movement
from tilework.kernels.cpu.winograd import Patches
from tilework.kernels.geometry import Geometry
from tilework.language.context import builder
from tilework.language.strided import row_major
from tilework.runtime.backend import UntracedKernel, find_backend


@pytest.fixture
def traced(monkeypatch, tmp_path):
    """The names of the kernels that are traced, from an empty cache on."""
    names, trace = [], codegen.trace

    def watched(kernel, *others):
        names.append(kernel._name)
        return trace(kernel, *others)

    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    monkeypatch.setattr(codegen, "trace", watched)
    return names


def test_another_model_with_the_same_layer_traces_nothing(traced):
    x = sample([5, 8])
    for seed, rows in enumerate(["n", "batch"]):
        traced.clear()
        w = sample([8, 16], seed=seed + 1)
        y = compiled("y = MatMul(x, w)", {"x": (np.float32, [rows, 8])}, w=w).run({"x": x})["y"]
        np.testing.assert_allclose(y, x @ w, rtol=1e-5, atol=1e-5)
        assert bool(traced) == (seed == 0)


def test_layers_that_differ_only_in_a_named_size_share_a_kernel(traced):
    inputs = {"a": (np.float32, ["n", 3]), "b": (np.float32, ["m", 3])}
    body = "p = Softmax<axis = 0>(a) q = Softmax<axis = 0>(b) y = Concat<axis = 0>(p, q)"
    feeds = {"a": sample([2, 3]), "b": sample([7, 3], seed=1)}
    y = compiled(body, inputs).run(feeds)["y"]
    np.testing.assert_allclose(y, np.vstack([np.exp(x) / np.exp(x).sum(0) for x in feeds.values()]), rtol=1e-5)
    assert traced.count("softmax") == 1


def test_one_named_size_is_not_taken_for_two(traced):
    for names, shape in (("n", "n"), (3, 3)), (("n", "m"), (2, 5)):
        x = sample(shape)
        np.testing.assert_array_equal(compiled("y = Transpose(x)", {"x": (x.dtype, names)}).run({"x": x})["y"], x.T)


def test_padding_with_zero_is_not_taken_for_padding_with_minus_zero(traced):
    for fill in np.float32([0.0, -0.0]):
        model = compiled("y = Pad(x, pads, fill)", {"x": (np.float32, [4])}, pads=[1, 0], fill=fill)
        assert np.signbit(model.run({"x": sample([4])})["y"][0]) == np.signbit(fill)


def test_values_that_python_calls_equal_or_prints_alike_differ():
    patches = Patches((1,), False, 4, 4, 8, 4, 8, 4, (1, 1))
    window = Geometry(*[(1,)] * len(Geometry._fields))
    nans = np.uint64([0x7FF8 << 48, 0xFFF8 << 48]).view(np.float64).tolist()
    values = [
        *(1, 1.0, True, "1", b"1", np.int32(1), np.uint32(1), np.float32(1), np.float64(1), np.True_),
        *(0.0, -0.0, np.float32(0), np.float32(-0.0), None, "None", "?", *nans),
        *((1, 2), (1.0, 2), ((1,), 2), ((1, 2),), (12,), ("1,2",), ("1", "2"), (), ((),), range(1, 2)),
        *(np.dtype("int8"), np.dtype("uint8"), "int8", movement.copy, movement.transpose, tl.maximum, tl.minimum),
        *(patches, dataclasses.replace(patches, roots=(1.0,)), window, tuple(window)),
    ]
    prints = list(map(fingerprint, values))
    assert [each.foreign for each in prints] == [()] * len(values)
    assert len({each.text for each in prints}) == len(values)


def test_what_a_user_defines_is_foreign_whatever_it_is_called():
    @dataclasses.dataclass(frozen=True)
    class Record:
        x: int

    class Pair(NamedTuple):
        x: int

    class Count(int): ...

    @functools.wraps(movement.copy.__wrapped__)
    def impostor(x, out): ...

    Record.__module__, Record.__qualname__ = Patches.__module__, Patches.__qualname__
    kernels = [tw.jit(impostor), movement.copy._arranged(dict, movement.copy._hints), impostor]
    for value in Record(1), Pair(1), Count(1), frozenset([1]), *kernels:
        assert fingerprint((1, (value,))).foreign == (id(value),)


def test_a_users_records_that_python_calls_equal_get_code_of_their_own(tmp_path):
    (plugin := tmp_path / "mine.py").write_text("""
from typing import NamedTuple

import tilework as tw

class Gain(NamedTuple):
    factor: float

@tw.jit
def scaled(x, out, GAIN):
    out.store([0, 0], 1.0 / (x.load([0, 0], [1, 4]) * GAIN.factor))

BINDINGS = [
    tw.Binding(node, "softmax", config={"GAIN": Gain(factor)}, kernels={"softmax": scaled})
    for node, factor in (("Softmax:p", 0.0), ("Softmax:q", -0.0))
]
""")
    body = "p = Softmax(a)  q = Softmax(b)  y = Concat<axis = 0>(p, q)"
    model = tw.compile(model_of(body, dict.fromkeys("ab", (np.float32, [1, 4]))), plugins=[plugin])
    y = model.run(dict.fromkeys("ab", np.ones((1, 4), np.float32)))["y"]
    assert y.tolist() == [[np.inf] * 4, [-np.inf] * 4]


def test_kernels_with_equal_tile_ir_are_lowered_once(traced, monkeypatch):
    @tw.jit
    def fill(out):
        out.store([0], tl.full([4], 7, tl.float32))

    def declare():
        return {"out": row_major(builder().memory_parameter("out", 0), tl.float32, [4])}

    lowered, real = [], lower.lower
    monkeypatch.setattr(lower, "lower", lambda *given: lowered.append(real(*given)) or lowered[-1])
    kernels = [UntracedKernel(lambda: codegen.trace(fill, declare, [1, 1, 1])) for _ in range(3)]
    assert len(set(binaries := find_backend("cpu").compile_all(kernels))) == len(lowered) == 1
    assert (len(binaries), traced) == (3, ["fill"] * 3)
