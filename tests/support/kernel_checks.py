"""Checks of the tile language against NumPy. They only launch kernels, so they run on any device or CPU level."""

import itertools
import math

import numpy as np

import tilework as tw
import tilework.language as tl
from tilework.core import dtypes, scalar
from tilework.language.tiles import apply

ROUNDED_OPS = ("exp", "log", "sin", "cos", "tanh", "erf", "sigmoid", "gelu", "pow")


def extreme_values(dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return np.array([0, 1, 2, 128, 255], np.uint8).view(bool)
    if dtype.kind in "iu":
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        numbers = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, bits + 1, high // 2 + 1, high - 1, high]
        numbers += [2049, 2051, 65519, 65520, 2**24 + 1, 2**53 + 2**29 + 1]  # near ties of each float type
        return np.array([n for n in numbers if low <= n <= high], dtype)
    info = np.finfo(dtype)
    numbers = [0.0, 0.5, 1.0, 1.5, 2.5, 127.9, 128.5, 255.5, 32768.0, 65519.99, 65520.0, 2.0**31, 2.0**32, 2.0**63]
    # Rounding these to float32 first would make a tie, which then goes the wrong way in float16.
    numbers += [2.0**64, 1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-11 - 2.0**-40, 2.0**-25 + 2.0**-60]
    numbers += [float(info.smallest_subnormal), float(info.tiny), float(info.max), np.inf]
    with np.errstate(over="ignore"):
        return np.array([*numbers, *(-n for n in numbers), np.nan]).astype(dtype)


def plain(x: np.ndarray) -> np.ndarray:
    """A bool of any byte as 0 or 1."""
    return x.view(np.uint8) != 0 if x.dtype == bool else x


def assert_identical(actual: np.ndarray, expected: np.ndarray, what: str = "", signed_zeros: bool = True) -> None:
    """Bit for bit, except that all NaNs are alike."""
    np.testing.assert_array_equal(actual, expected, what, strict=True)
    if actual.dtype == bool:
        np.testing.assert_array_equal(actual.view(np.uint8), expected.astype(np.uint8), what)
    elif actual.dtype.kind == "f" and signed_zeros:
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]), what)


def results_of(function, *arrays: np.ndarray) -> list[np.ndarray]:
    """Run a function from tiles to a list of tiles as a kernel."""

    def write(tiles, out):
        kinds[:] = [(tile.dtype, tile.shape) for tile in tiles]
        for row, tile in enumerate(tiles):
            flat = (out + row * out.shape[1]).to(tl.pointer_type(tile.dtype))
            strides = [math.prod(tile.shape[axis + 1 :]) for axis in range(len(tile.shape))]
            tl.make_tensor_descriptor(flat, tile.shape, strides, tile.shape).store([0] * len(strides), tile)

    @tw.jit
    def kernel(inputs, out):
        write(function(*[x.load([0] * len(shape), shape) for x, shape in zip(inputs, shapes, strict=True)]), out)

    kinds, shapes, out = [], [x.shape for x in arrays], np.zeros((20, 4 * max(x.size for x in arrays) + 99), np.int64)
    kernel[(1,)](arrays, out)
    return [row.view(dtype)[: math.prod(shape)].reshape(shape) for row, (dtype, shape) in zip(out, kinds, strict=False)]


@tw.jit
def _apply_ops(a, b, results, flags, OPS: tl.constexpr, SHAPE: tl.constexpr):
    at = tl.program_id(0) * (SHAPE[0] if SHAPE else 1)
    x, y = a.load([at], SHAPE), b.load([at], SHAPE)
    for row, op in enumerate(OPS):
        operands = [x < y, x, y] if op == "where" else [x, y][: scalar.OPS[op].arity]
        (flags if scalar.OPS[op].compares else results).store([row, at], apply(op, *operands))


def check_exact_ops(dtype: np.dtype, shape: tuple[int, ...], without: str = "") -> None:
    """Every operation that has one right answer, on every pair of extreme values."""
    inexact = (*ROUNDED_OPS, "fma", without)  # how `fma` rounds depends on the processor
    ops = [op for op, rule in scalar.OPS.items() if dtype.kind in rule.kinds and op not in inexact]
    values = extreme_values(dtype)
    a, b = np.repeat(values, len(values)), np.tile(values, len(values))
    results, flags = np.zeros((len(ops), len(a)), dtype), np.zeros((len(ops), len(a)), bool)
    _apply_ops[(tw.cdiv(len(a), shape[0] if shape else 1),)](a, b, results, flags, ops, shape)
    x, y = plain(a), plain(b)
    for row, op in enumerate(ops):
        operands = [scalar.compute("lt", x, y), x, y] if op == "where" else [x, y][: scalar.OPS[op].arity]
        actual = (flags if scalar.OPS[op].compares else results)[row]
        assert_identical(actual, scalar.compute(op, *operands), op, signed_zeros=op not in ("maximum", "minimum"))


@tw.jit
def _cast_to_all(x, b, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64, SHAPE: tl.constexpr):
    at = tl.program_id(0) * (SHAPE[0] if SHAPE else 1)
    value = x.load([at], SHAPE)
    for out in (b, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64):
        if out is not None:
            out.store([at], value.to(out.dtype))


def check_casts(dtype: np.dtype, shape: tuple[int, ...], without: np.dtype | None = None) -> None:
    x = extreme_values(dtype)
    outs = [None if without is not None and to == without else np.zeros(len(x), to) for to in dtypes.SUPPORTED]
    _cast_to_all[(tw.cdiv(len(x), shape[0] if shape else 1),)](x, *outs, shape)
    for out in outs:
        if out is not None:
            assert_identical(out, scalar.cast(plain(x), out.dtype), f"{dtype} to {out.dtype}")


@tw.jit
def _product(a, b, out, SIZES: tl.constexpr, PACKED: tl.constexpr = False, PAIRS_FIT: tl.constexpr = False):
    rows, depth, columns = SIZES
    row, column = tl.program_id(0) * rows, tl.program_id(1) * columns
    acc = out.load([row, column], [rows, columns])
    for k in range(0, a.shape[1], depth):
        x, y = a.load([row, k], [rows, depth]), b.load([k, column], [depth, columns])
        acc = tl.dot(x, y, acc, packed=PACKED, pairs_fit=PAIRS_FIT)
    out.store([row, column], acc)


def check_dot(dtype: np.dtype, sizes: tuple[int, int, int]) -> None:
    """Ragged on every axis. Floats hold small integers, so that any order of summing is exact."""
    rng, (rows, depth, columns) = np.random.default_rng(0), (2 * size - size // 2 for size in sizes)
    low, high = (-8, 8) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    wide = dtype if dtype.itemsize >= 4 else dtypes.float32 if dtype.kind == "f" else dtypes.int32
    a, b, out = (
        rng.integers(low, high, shape, endpoint=True).astype(kind)
        for shape, kind in (((rows, depth), dtype), ((depth, columns), dtype), ((rows, columns), wide))
    )
    expected = out + a.astype(wide) @ b.astype(wide)
    _product[(2, 2)](a, b, out, sizes)
    np.testing.assert_array_equal(out, expected)


def packed_product(a: np.ndarray, b: np.ndarray, sizes: tuple[int, int, int], pairs_fit: bool) -> np.ndarray:
    a_words, b_words = (np.ascontiguousarray(x).view(f"{x.dtype.kind}4") for x in (a, b.T))
    out = np.zeros((len(a), b.shape[1]), np.int32)
    grid = tw.cdiv(len(a), sizes[0]), tw.cdiv(b.shape[1], sizes[2])
    _product[grid](a_words, b_words.T.copy(), out, sizes, True, pairs_fit)
    return out


def check_packed_dot(sizes: tuple[int, int, int], pairs_fit: bool) -> None:
    rng = np.random.default_rng(0)

    def operand(dtype: np.dtype, shape: tuple[int, int], quarter_range: bool) -> np.ndarray:
        info = np.iinfo(dtype)
        x = rng.integers(info.min, info.max, shape, dtype, endpoint=True)
        x[:2], x[-2:], x[:, :2] = info.max, info.min, info.max
        return x // 4 if quarter_range else x

    for a_type, b_type in itertools.product([dtypes.uint8, dtypes.int8], repeat=2):
        a, b = operand(a_type, (sizes[0] + 5, 28), False), operand(b_type, (28, sizes[2] + 3), pairs_fit)
        expected = a.astype(np.int32) @ b.astype(np.int32)
        np.testing.assert_array_equal(packed_product(a, b, sizes, pairs_fit), expected, f"{a_type} by {b_type}")
