import os
from fractions import Fraction

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from kernel_checks import ROUNDED_OPS, assert_identical, results_of
from tilework.core import scalar
from tilework.kernels.scores import weight
from tilework.language import math
from tilework.runtime.backend import find_backend

pytestmark = pytest.mark.usefixtures("both_ways")
BLOCK = 1024
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0]
# The greatest error in units of the last place. The library functions get what OpenCL allows a device.
ULPS = {"exp": 2, "log": 2, "tanh": 3, "erf": 3, "sigmoid": 4, "gelu": 4, "sin": 4, "cos": 4, "pow": 16}
FLOAT64_ULPS = {"exp": 3, "log": 3, "tanh": 5, "erf": 16, "sigmoid": 5, "gelu": 16, "sin": 4, "cos": 4, "pow": 16}


@tw.jit
def apply_function(x, y, out, OP: tl.constexpr):
    at = tl.program_id(0) * BLOCK
    operands = [x.load([at], [BLOCK]), y.load([at], [BLOCK])]
    out.store([at], math.scalar_op(OP, *operands[: 1 + (OP == "pow")]))


def sample(dtype):
    """Every exponent, the range where these functions bend, and the ends of exp's."""
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 256, 20_000 * dtype.itemsize, np.uint8).view(dtype)
    ordinary = np.concatenate([SPECIAL, rng.uniform(-7, 7, 30_000), rng.uniform(-110, 110, 10_000)])
    return np.concatenate([ordinary.astype(dtype), anywhere[~np.isnan(anywhere)]])


@pytest.mark.parametrize("dtype", [tl.float16, tl.float32, tl.float64], ids=str)
@pytest.mark.parametrize("op", ROUNDED_OPS)
def test_accuracy_over_the_whole_range(op, dtype):
    x = sample(dtype)
    x = x[x != -np.inf] if op == "gelu" else x  # which has no value there
    y = np.random.default_rng(1).integers(-12, 12, len(x)).astype(dtype) / dtype.type(4)
    out = np.zeros_like(x)
    apply_function[(tw.cdiv(len(x), BLOCK),)](x, y, out, op)
    exact = scalar.compute(op, *[x.astype(np.float64), y.astype(np.float64)][: scalar.OPS[op].arity])
    rounded = scalar.cast(exact, dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(out[~finite], rounded[~finite])

    scale = np.abs(exact)
    if op == "gelu":  # the error in the left tail is small beside x, not beside the vanishing result
        scale = np.maximum(scale, np.minimum(np.abs(x), 1))
    info = np.finfo(dtype)
    ulp = np.ldexp(float(info.eps), np.frexp(np.maximum(scale[finite], info.tiny))[1] - 1)
    errors = np.abs(out[finite] - exact[finite]) / ulp
    if op == "sigmoid":  # subnormal results may become 0
        errors[(exact[finite] < info.tiny) & (out[finite] == 0)] = 0
    limit = 1 if dtype == tl.float16 else (ULPS if dtype == tl.float32 else FLOAT64_ULPS)[op]
    assert errors.max() <= limit, f"at {x[finite][errors.argmax()]!r}"


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("exp", [0.0, -np.inf, np.inf, np.nan, 89, -200], [1.0, 0.0, np.inf, np.nan, np.inf, 0.0]),
        ("log", [1.0, 0.0, -0.0, -1.0, np.inf, np.nan], [0.0, -np.inf, -np.inf, np.nan, np.inf, np.nan]),
        ("tanh", [0.0, -0.0, np.inf, -np.inf, np.nan, 20], [0.0, -0.0, 1.0, -1.0, np.nan, 1.0]),
        ("erf", [0.0, -0.0, np.inf, -np.inf, np.nan, 5], [0.0, -0.0, 1.0, -1.0, np.nan, 1.0]),
        ("sigmoid", [0.0, np.inf, -np.inf, np.nan], [0.5, 1.0, 0.0, np.nan]),
        ("gelu", [0.0, np.inf, np.nan, 100], [0.0, np.inf, np.nan, 100]),
    ],
)
def test_special_values_are_exact(op, x, expected):
    x, expected = np.array(x, np.float32), np.array(expected, np.float32)
    apply_function[(1,)](x, x.copy(), out := np.zeros_like(x), op)
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(np.signbit(out[out == 0]), np.signbit(expected[out == 0]))


def test_powers_and_logarithms_of_two():
    x = np.concatenate([SPECIAL, np.arange(-160, 140), np.random.default_rng(0).uniform(-150, 128, 900)])
    with np.errstate(all="ignore"):
        x, powers = x.astype(np.float32), np.exp2(x.astype(np.float32), dtype=np.float64).astype(np.float32)
        logarithms = np.log2(powers, dtype=np.float64).astype(np.float32)
    found = results_of(lambda x, powers: [tl.math.exp2(x), tl.log2(powers)], x, powers)
    for actual, expected in zip(found, (powers, logarithms), strict=True):
        np.testing.assert_array_equal(actual[:307], expected[:307])  # integers are exact
        np.testing.assert_array_max_ulp(actual[307:], expected[307:], 3)


def test_the_smaller_functions():
    def all_of(x):
        swizzled = tl.swizzle2d(tl.arange(0, 3)[:, None], tl.arange(0, 2), 3, 2, 2)
        halves = [(x / 3).to(tl.float16, fp_downcast_rounding=mode) for mode in ("rtne", "rtz")]
        return [tl.rsqrt(x.abs()), tl.fma(x, x, 1), tl.clamp(x, 0, 5), tl.fdiv(1, x), *halves, *swizzled]

    found = results_of(all_of, np.float32([-1, 4, 2**20]))
    np.testing.assert_allclose(found[:4], [[1, 0.5, 2**-10], [2, 17, 2**40], [0, 4, 5], [-1, 0.25, 2**-20]], 3e-7)
    np.testing.assert_array_equal(found[4:6], np.float16([[-1 / 3, 4 / 3, np.inf], [-1 / 3, 4 / 3, 65504]]))
    np.testing.assert_array_equal(found[6:], [[[0, 1], [0, 1], [2, 2]], [[0, 0], [1, 1], [0, 1]]])


def test_integers_and_python_numbers_are_computed_as_float32():
    @tw.jit
    def kernel(out, n):
        for at, result in enumerate([tl.sqrt(n), tl.exp(1), tl.pow(n, 0.5), tl.floor(n / 2), tl.round(2.5)]):
            tl.check(result.dtype == tl.float32)
            out.store([at], result)

    kernel[(1,)](out := np.zeros(5), 9)
    np.testing.assert_allclose(out, [3, np.e, 3, 4, 2], rtol=3e-7)


def test_exp_of_nonpositive_numbers_has_no_subnormal_results():
    x = np.append(np.linspace(-86, 0, 173), [-100, -np.inf]).astype(np.float32)
    (found,) = results_of(lambda x: [tl.exp_nonpositive(x)], x)
    np.testing.assert_allclose(found, np.where(x < -88, 0, np.exp(x.astype(np.float64))), rtol=3e-7)


def test_the_weight_of_an_attention_score_is_as_exact_as_the_score_and_zero_below_its_cutoff():
    kept = np.append(np.random.default_rng(0).uniform(-75.8, 0, 1000), -np.logspace(-9, 0, 200)).astype(np.float32)
    (found,) = results_of(lambda x: [weight(x)], kept)
    errors = np.abs(found / np.exp(kept.astype(np.float64)) - 1)
    assert (errors <= 3e-7 + np.abs(np.spacing(kept))).all()

    (found,) = results_of(lambda x: [weight(x)], np.float32([0, -0.0, np.nan, -76, -88, -200, -3e38, -np.inf]))
    np.testing.assert_array_equal(found, [1, 1, np.nan, 0, 0, 0, 0, 0])


def test_a_rounded_product_is_not_fused_with_the_sum_after_it():
    def remainder(x, square):
        return [tl.mul_rn(x, x) - square]

    x = np.random.default_rng(0).uniform(1, 2, 64).astype(np.float32)
    assert not results_of(remainder, x, x * x)[0].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_gives_the_error_of_a_product_that_is_also_used_by_itself(dtype):
    def error_of_product(x, y):
        product = x * y
        return [tl.fma(x, y, -product), product]

    x, y = np.random.default_rng(0).uniform(1, 2, (2, 37)).astype(dtype)
    error, product = results_of(error_of_product, x, y)
    exact = [Fraction(a) * Fraction(b) - Fraction(c) for a, b, c in np.transpose([x, y, product]).tolist()]
    lacks_it = os.environ["TILEWORK_INTERPRET"] == "0" and find_backend(None).target.name == "sse4"
    assert all(exact)
    assert error.tolist() == ([0] * len(x) if lacks_it else exact)


@pytest.mark.parametrize(
    ("dtype", "a", "b", "c", "expected"),
    [
        (np.float32, 1 + 2**-12, 1 + 2**-12, 2**-80, 1 + 2**-11 + 2**-23),  # in float64 it would be a tie
        (np.float32, 1 + 2**-12, 1 + 2**-12, -(2**-80), 1 + 2**-11),
        (np.float32, 2.0**127, 2, -(2.0**127), 2.0**127),
        (np.float32, np.inf, 1, 1, np.inf),
        (np.float64, 2.0**1023, 2, -(2.0**1023), 2.0**1023),
        (np.float64, 2.0**1023, -4, 1, -np.inf),
        (np.float64, 2.0**1023, 4, -np.inf, -np.inf),
        (np.float64, np.inf, 0, 1, np.nan),
        (np.float64, -0.0, 1, -0.0, -0.0),
    ],
)
def test_the_reference_fma_rounds_once(dtype, a, b, c, expected):
    assert_identical(scalar.compute("fma", *(np.array(x, dtype) for x in (a, b, c))), np.array(expected, dtype))
