"""The rules for numbers that the function being traced follows. Each `@jit` function has its own."""

import enum
from contextvars import ContextVar

from tilework.core import dtypes
from tilework.core.dtypes import DType


class Rules(enum.Enum):
    """How closely a function follows Triton. The manual's table of differences has the details."""

    # For Tilework's own kernels, and those that take their place in a plan. Python numbers never have a type.
    LIBRARY = enum.auto()
    # For `tilework.jit`. Named numbers have types, and literals widen comparisons, `maximum` and `minimum`.
    TILEWORK = enum.auto()
    # For `triton.jit`. Also, `maximum` and its kin skip NaN, and reductions give Triton's types.
    TRITON = enum.auto()


current_rules: ContextVar[Rules] = ContextVar("rules", default=Rules.LIBRARY)
# The types of the tiles that a typed number has widened so far in this trace.
widened_types: ContextVar[set[DType]] = ContextVar("widened_types")


def follows_triton() -> bool:
    return current_rules.get() is Rules.TRITON


def may_narrow(wide: DType, narrow: DType) -> bool:
    """Whether a `wide` tile may be converted back, where only a `narrow` one will do.

    It may if a typed number could be what widened it, as when a loop carries `x = tl.maximum(x, 0.0)` in float16.
    Triton refuses such a kernel, so this changes none of its results.
    """
    is_promotion = (
        wide in (dtypes.int32, dtypes.uint32, dtypes.float32, dtypes.float64) and narrow.itemsize < wide.itemsize
    )
    return is_promotion and dtypes.is_float(wide) == dtypes.is_float(narrow) and narrow in widened_types.get(())
