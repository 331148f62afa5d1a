import numpy as np
import pytest

from tilework import CompileError
from tilework.core import dtypes
from tilework.core.location import Location
from tilework.tile import ir
from tilework.tile.builder import Builder
from tilework.tile.printer import to_text

ZERO, ONE, HALF, YES = (ir.Constant(x) for x in (np.int64(0), np.int64(1), np.float32(0.5), np.True_))
INDEX = ir.TileType(ir.INDEX)


def tile(dtype, *shape):
    return ir.Variable(ir.TileType(dtype, shape))


def access(memory, index=ZERO, dtype=dtypes.float32):
    return ir.Access(memory, dtype, index, ZERO, ())


def loop(body, initial=(), step=1, stop=ONE, unroll=1):
    carried, results = (tuple(ir.Variable(x.type) for x in initial) for _ in range(2))
    return ir.For(ir.Variable(INDEX), ZERO, stop, step, initial, carried, body, results, unroll)


@pytest.fixture
def builder():
    return Builder("kernel", Location("kernel.py", 7, 0, "kernel"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ir.Elementwise("add", (HALF, ONE)), "add does not take float32 and int64"),
        (lambda: ir.Elementwise("add", (ONE,)), "takes 2 operands"),
        (lambda: ir.Elementwise("where", (ONE, ONE, ONE)), "must be bool"),
        (lambda: ir.Elementwise("add", (ir.Iota(3), ir.Iota(4))), "do not broadcast"),
        (lambda: ir.Elementwise("add", (ir.Iota(3), tile(ir.INDEX, 1, 3))), "do not broadcast"),
        (lambda: ir.Cast(HALF, dtypes.int64, bitwise=True), "cannot read the bits"),
        (lambda: ir.Broadcast(ir.Iota(3), (1,)), "cannot broadcast"),
        (lambda: ir.Rearrange(tile(ir.INDEX, 2, 3), (1, 1)), "does not order"),
        (lambda: ir.Rearrange(tile(ir.INDEX, 2, 3), (1, None)), "does not order"),
        (lambda: ir.Reduce(ir.Iota(3), "add", 1), "cannot reduce axis 1"),
        (
            lambda: ir.Dot(*(tile(dtypes.float32, *shape) for shape in [(2, 3), (4, 5), (2, 5)]), "float32", "float32"),
            "cannot add",
        ),
        (lambda: ir.Dot(*(tile(dtypes.float32, 2, 2) for _ in range(3)), "int8", "int8"), "cannot add packed"),
        (lambda: ir.Load(access(ir.Memory("x", 0)), ONE), "the fill must be one float32"),
    ],
)
def test_a_value_that_breaks_its_rule_cannot_be_made(make, message):
    with pytest.raises(CompileError, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: ir.Store(access(x), ONE), "cannot store int64 as float32"),
        (lambda x: ir.Store(access(x, HALF), HALF), "indices must be int64"),
        (lambda x: ir.Store(access(ir.Memory("stranger", 1)), HALF), "used outside"),
        (lambda x: ir.Store(access(x), tile(dtypes.float32)), "used outside"),
        (lambda x: ir.Prefetch(x, HALF), "expected int64, not float32"),
        (lambda x: ir.Check(ONE, ONE), "expected bool, int64"),
        (lambda x: loop(ir.Block(), step=0), "step cannot be zero"),
        (lambda x: loop(ir.Block(), unroll=0), "must be positive"),
        (lambda x: loop(ir.Block(), stop=HALF), "not int64, int64, float32"),
        (lambda x: loop(ir.Block([], (HALF,)), (ONE,)), "expected int64, not float32"),
        (lambda x: loop(ir.Block(), (ONE,)), "expected int64, not"),
        (lambda x: ir.If(ONE, ir.Block(), ir.Block(), ()), "expected bool"),
        (lambda x: ir.If(YES, ir.Block([], (ONE,)), ir.Block([], (HALF,)), (tile(ir.INDEX),)), "not float32"),
    ],
)
def test_a_function_that_breaks_a_rule_is_refused_at_its_line(builder, make, message):
    builder.append(make(builder.memory_parameter("x", 0)))
    with pytest.raises(CompileError, match=message) as caught:
        builder.finish()
    assert caught.value.location.line == 7


def test_a_value_does_not_outlive_its_block(builder):
    with builder.inside(ir.Block()) as body:
        inner = builder.value(ir.Elementwise("neg", (builder.function.program_ids[0],)))
    builder.append(loop(body))
    builder.append(ir.Check(YES, inner))
    with pytest.raises(CompileError, match="used outside the loop"):
        builder.finish()


def test_equal_values_are_shared_constants_folded_and_unused_ones_dropped(builder):
    me, x = builder.function.program_ids[0], builder.memory_parameter("x", 0)
    two = builder.value(ir.Elementwise("add", (ONE, ONE)))
    first, second = (builder.value(ir.Elementwise("mul", (me, two))) for _ in range(2))
    builder.value(ir.Load(access(x, first), HALF))
    builder.append(ir.Check(YES, second))
    function = builder.finish()
    assert [type(op) for op in function.body.ops] == [ir.Elementwise, ir.Check]
    assert "mul, (%0, int64(2))" in to_text(function)
