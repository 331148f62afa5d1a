"""libdevice against NumPy, on ordinary, tiny, huge and special values."""

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from tilework.language.extra import libdevice

SIZES = [0, 1e-30, 1e-7, 1e-3, 0.3, 0.5 - 2**-25, 0.5, 0.999, 1, 1.001, 1.5, 2.5, 9, 30, 89, 1e4, 1e30, np.inf, np.nan]
NUMPY_NAMES = {
    **{name: name for name in ("cbrt", "cosh", "expm1", "isinf", "isnan", "log1p", "log10", "rint", "signbit", "sinh")},
    **{f"a{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{"tan": "tan", "trunc": "trunc", "finitef": "isfinite"},
}
UNARY = {name: getattr(np, theirs) for name, theirs in NUMPY_NAMES.items()} | {
    "exp10": lambda x: 10.0**x,
    "rcp_rn": lambda x: 1 / x,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
}
BINARY = {
    "atan2": np.arctan2,
    "copysign": np.copysign,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "hypot": np.hypot,
}
pytestmark = pytest.mark.usefixtures("both_ways")


@tw.jit
def apply_each(operands, out, FUNCTIONS: tl.constexpr):
    at = tl.program_id(0) * 8
    for row, function in enumerate(FUNCTIONS):
        out.store([row, at], function(*[x.load([at], [8]) for x in operands]))


def results(names, *operands, dtype):
    out = np.zeros((len(names), len(operands[0])), dtype)
    apply_each[(tw.cdiv(out.shape[1], 8),)](operands, out, tuple(getattr(libdevice, name) for name in names))
    return out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("table", [UNARY, BINARY], ids=["unary", "binary"])
def test_floats(table, dtype):
    x = np.concatenate([SIZES, np.negative(SIZES)]).astype(dtype)
    operands = [x] if table is UNARY else [np.repeat(x, len(x)), np.tile(x, len(x))]
    limits = np.finfo(dtype)
    for (name, reference), found in zip(table.items(), results(table, *operands, dtype=dtype), strict=True):
        with np.errstate(all="ignore"):
            expected = reference(*(each.astype(np.float64) for each in operands)).astype(dtype)
        np.testing.assert_allclose(found, expected, rtol=6 * limits.eps, atol=limits.tiny, err_msg=name)


def test_integers():
    found = results(["clz", "popc", "ffs", "brev"], np.int32([0, 1, 12, -1]), dtype=np.int64)
    assert found.tolist() == [[32, 31, 28, 0], [0, 1, 2, 32], [0, 1, 3, 1], [0, -(2**31), 3 << 28, -1]]
    names = ["llrint", "llround", "float2int_rz", "float2int_rd", "float2int_ru", "float_as_uint"]
    found = results(names, np.float32([2.5, -2.5]), dtype=np.int64)
    assert found.tolist() == [[2, -2], [3, -3], [2, -2], [2, -3], [3, -2], [0x40200000, 0xC0200000]]
