import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from kernel_checks import assert_identical, check_casts, check_exact_ops, extreme_values, plain
from tilework.core import dtypes, scalar
from tilework.system.stored_types import dtype_named

both_ways = pytest.mark.usefixtures("both_ways")  # the other tests' answers come from the interpreter's own table
every_type = pytest.mark.parametrize("dtype", dtypes.SUPPORTED, ids=str)
scalars_and_tiles = pytest.mark.parametrize("shape", [(), (16,)], ids=["scalars", "tiles"])


@every_type
@scalars_and_tiles
def test_exact_operations_on_extreme_values(dtype, shape):
    check_exact_ops(dtype, shape)


@every_type
@scalars_and_tiles
def test_casts_of_extreme_values(dtype, shape):
    check_casts(dtype, shape)


@pytest.mark.parametrize("dtype", [tl.int8, tl.uint32, tl.int64, tl.float32], ids=str)
def test_constant_operands_give_what_loaded_ones_do(dtype):
    @tw.jit
    def kernel(x, out, CONSTANTS: tl.constexpr):
        tile = x.load([0], [4])
        for at, c in enumerate(CONSTANTS):
            quotient = tile / c if tile.dtype.kind == "f" else tile // c
            for row, result in enumerate([quotient, tile % c, c * tile, tl.maximum(tile, c), tl.minimum(c, tile)]):
                out.store([at, row, 0], result, inside=True)

    x = extreme_values(dtype)[[0, 1, -2, -1]]
    constants = np.array([0, 1, -1, 4, x[-1]], x.dtype if dtype.kind == "f" else np.int64).astype(dtype)
    out = np.zeros((len(constants), 5, 4), dtype)
    kernel[(1,)](x, out, list(constants))
    for row, op in enumerate(["div", "rem", "mul", "maximum", "minimum"]):
        np.testing.assert_array_equal(out[:, row], scalar.compute(op, x[None], constants[:, None]), op)


@both_ways
def test_python_operators_mean_what_they_say_on_either_side():
    def expressions(x):
        sums = [x + 3, 3 - x, x * 3, -x, +x, abs(x - 4), ~x, x & 5, 5 | x, x ^ 5, x << 2, 1 << x, x >> 1, 99 >> x]
        return [*sums, x // 2, 99 // x, x % 3, 99 % x, x < 3, x <= 3, x > 3, x <= 3, x == 3, x != 3, x / 2, 840 / x]

    @tw.jit
    def kernel(x, out):
        for row, result in enumerate(expressions(x.load([0], [8]))):
            out.store([row, 0], result, inside=True)

    x = np.arange(1, 9, dtype=np.int32)
    out = np.zeros((len(expressions(x)), 8), np.float32)
    kernel[(1,)](x, out)
    np.testing.assert_array_equal(out, expressions(x))


@both_ways
def test_promotion_and_integer_division():
    @tw.jit
    def kernel(out, i8, u8, i32, f16, f64):
        results = [i8 + 1, i8 + u8, u8 + i32, i32 + f16, f16 * 0.5, i8 * 0.5, i32 / i32, f64 * 0.1, (i8 < 0) + 1]
        wanted = [tl.int8, tl.uint8, tl.int32, tl.float16, tl.float16, tl.float32, tl.float32, tl.float64, tl.int32]
        tl.check([x.dtype for x in results] == wanted)
        for at, result in enumerate([f64 * 0.1, i8 // 2, i8 % 2, i8 - 127]):
            out.store([at], result)

    out = np.zeros(4)
    kernel[(1,)](out, np.int8(-7), np.uint8(1), np.int32(2), np.float16(3), np.float64(3))
    assert out.tolist() == [3 * 0.1, -3, -1, 122]


@both_ways
def test_integer_powers_are_exact_and_signed_shifts_keep_the_sign():
    @tw.jit
    def kernel(out, three, negative, count):
        shifted = negative >> count
        tl.static_assert(shifted.dtype == tl.uint32)
        for at, result in enumerate([three**17, three.to(tl.int64) ** 38, shifted.to(tl.int32), ~count >> count]):
            out.store([at], result)

    kernel[(1,)](out := np.zeros(4, np.int64), 3, -8, np.uint32(1))
    assert out.tolist() == [3**17, 3**38, -4, 2**31 - 1]


def test_scalar_arguments_of_every_type_arrive_whole():
    @tw.jit
    def kernel(out, value):
        out.store([], value)

    for dtype in dtypes.SUPPORTED:
        for value in plain(extreme_values(dtype))[[0, 1, -2, -1]]:
            kernel[(1,)](out := np.zeros((), dtype), value)
            assert_identical(out, np.asarray(value))


@both_ways
def test_bitcasts_keep_every_bit():
    @tw.jit
    def kernel(x, out):
        out.store([0], x.load([0], [45]).to(out.dtype, bitcast=True))

    for dtype in (tl.float16, tl.float32, tl.float64):
        x = extreme_values(dtype)
        kernel[(1,)](x, out := np.zeros(len(x), f"u{dtype.itemsize}"))
        np.testing.assert_array_equal(out, x.view(out.dtype))


@both_ways
def test_bfloat16_is_rounded_after_every_operation():
    @tw.jit
    def kernel(singles, x, out, iterations):
        at = tl.arange(0, 300)
        tl.store(out + at, tl.load(singles + at))
        a = total = tl.load(x + at, at < 290, other=0.1)
        for _ in range(iterations):
            total = total * 1.7 + a
        mixed = [a + 1, tl.exp(a), a / a, a + at, a + a.to(tl.float16), tl.sum(a), tl.flip(a)]
        wanted = [tl.bfloat16, tl.bfloat16, tl.float32, tl.float32, tl.float16, tl.float32, tl.bfloat16]
        tl.static_assert([each.dtype for each in mixed] == wanted and x.dtype.element_ty.is_bf16())
        for row, result in enumerate([total, tl.flip(a), a.to(tl.int16, bitcast=True).to(a.dtype, bitcast=True)], 1):
            out.store([row, 0], result)

    bfloat16, rng = dtype_named("bfloat16"), np.random.default_rng(0)
    ties = (rng.integers(0, 2**16, 100, np.uint32) << 16 | 0x8000).view(np.float32)
    singles = np.concatenate([extreme_values(tl.float32), ties, rng.standard_normal(300, np.float32)])[:300]
    x, out = rng.standard_normal(300).astype(bfloat16), np.zeros((4, 300), bfloat16)
    for _ in range(3):
        kernel[(1,)](singles, x, out, 2)
    x[290:], factor = 0.1, bfloat16.type(1.7)
    with np.errstate(all="ignore"):
        expected = [singles.astype(bfloat16), (x * factor + x) * factor + x, x[::-1], x]
    assert_identical(out.astype(np.float32), np.array(expected).astype(np.float32))
