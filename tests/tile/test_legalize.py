"""Typed dots, and their legalization for targets with and without an instruction for float16."""

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from tilework.core.errors import CompileError
from tilework.language.context import builder
from tilework.language.jit import trace
from tilework.language.strided import StridedArray
from tilework.tile import ir
from tilework.tile.interpreter import interpret
from tilework.tile.legalize import legalize_dots
from tilework.tile.printer import to_text
from tilework.tile.verify import verify

X = np.random.default_rng(0).integers(-200, 200, (8, 8)).astype(np.float16)  # their sums overflow float16


@tw.jit
def twice_the_square(x, out, TYPE: tl.constexpr):
    tile = x.load([0, 0], [8, 8]).to(TYPE)
    acc = tl.zeros([8, 8], tl.float32)
    for _ in range(2):
        acc = tl.dot(tile, tile, acc)
    out.store([0, 0], acc)


def traced(dtype) -> ir.Function:
    def array(name: str, group: int, element) -> StridedArray:
        return StridedArray(builder().memory_parameter(name, group), element, [8, 8], [8, 1])

    def arguments():
        return {"x": array("x", 0, tl.float16), "out": array("out", 1, tl.float32), "TYPE": dtype}

    return trace(twice_the_square, arguments, [1, 1, 1])


def only_dot(function: ir.Function) -> ir.Dot:
    (dot,) = [op for op in function.body.walk() if isinstance(op, ir.Dot)]
    return dot


@pytest.mark.parametrize(
    ("dtype", "name"), [(tl.float16, "float16"), (tl.bfloat16, "bfloat16"), (tl.float32, "float32")]
)
def test_a_dot_carries_the_types_of_its_elements(dtype, name):
    dot = only_dot(function := traced(dtype))
    assert (dot.a_type, dot.b_type, dot.dtype) == (name, name, np.float32)
    assert f" of {name}, " in to_text(function)


@pytest.mark.parametrize("is_legal", [False, True])
@pytest.mark.parametrize("dtype", [tl.float16, tl.float32])
def test_float16_operands_are_narrow_exactly_where_that_is_legal(dtype, is_legal):
    function = traced(dtype)
    before = to_text(function)
    legal = legalize_dots(function, lambda dot: is_legal)
    verify(legal)
    assert only_dot(legal).a.dtype == (np.float16 if is_legal else np.float32)
    assert sum(isinstance(op, ir.Cast) and op.dtype == np.float32 for op in legal.body.walk()) == (not is_legal)
    assert to_text(function) == before

    out = np.zeros((8, 8), np.float32)
    interpret(legal, (1, 1, 1), [x.view(np.uint8).ravel() for x in (X, out)])
    np.testing.assert_array_equal(out, 2 * X.astype(np.int64) @ X.astype(np.int64))


@pytest.mark.parametrize(
    ("tiles", "elements"),
    [
        (("float16", "float16", "float16"), ("float16", "float16")),
        (("float16", "float32", "float32"), ("float16", "float32")),
        (("float32", "float32", "float32"), ("float16", "float16")),
        (("int32", "int32", "int32"), ("uint8", "int8")),
        (("int32", "int32", "int32"), ("int16", "int8")),
        (("int32", "int32", "int64"), ("int8", "int8")),
    ],
)
def test_tiles_must_hold_the_elements_that_a_dot_names(tiles, elements):
    with pytest.raises(CompileError, match="cannot add"):
        ir.Dot(*(ir.Variable(ir.TileType(np.dtype(name), (2, 2))) for name in tiles), *elements)
