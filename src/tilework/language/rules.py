"""The rules for numbers that the function being traced follows. Each `@jit` function has its own."""

import enum
from collections.abc import Sequence
from contextvars import ContextVar

from tilework.core.dtypes import DType
from tilework.tile import ir


class Rules(enum.Enum):
    """How closely a function follows Triton. The manual's table of differences has the details."""

    # For Tilework's own kernels, and those that take their place in a plan. Python numbers never have a type.
    LIBRARY = enum.auto()
    # For `tilework.jit`. Named numbers have types, and literals widen comparisons, `maximum` and `minimum`.
    TILEWORK = enum.auto()
    # For `triton.jit`. Also, `maximum` and its kin skip NaN, and reductions give Triton's types.
    TRITON = enum.auto()


current_rules: ContextVar[Rules] = ContextVar("rules", default=Rules.LIBRARY)
# The results in this trace that a typed number has widened, each with the type of the tile that met the number.
widened: ContextVar[dict[ir.Value, DType]] = ContextVar("widened")


def follows_triton() -> bool:
    return current_rules.get() is Rules.TRITON


def earlier_type(value: ir.Value) -> DType | None:
    """The narrower type that a value would have if numbers had no types, or None if it would have its own.

    It may be converted back where only that type will do, as when a loop carries `x = tl.maximum(x, 0.0)` in float16.
    Triton refuses such a kernel, so this changes none of its results.
    """
    marks, found, seen, waiting = widened.get({}), set(), set(), [value]
    while waiting:
        if (x := waiting.pop()) in seen or x.dtype != value.dtype:
            continue
        seen.add(x)
        if x in marks:
            found.add(marks[x])
        elif isinstance(x, ir.Load | ir.Dot | ir.Variable):  # it is wide in its own right
            return None
        waiting += x.operands
    return found.pop() if len(found) == 1 else None


def pass_on_earlier_type(sources: Sequence[ir.Value], variable: ir.Value) -> None:
    """Give a loop's or branch's variable the earlier type of the values that it takes, if they share one."""
    match list({earlier_type(x) for x in sources}) if widened.get({}) else []:
        case [narrow] if narrow is not None and narrow.itemsize < variable.dtype.itemsize:
            widened.get()[variable] = narrow
