"""Guards: the conditions under which a call from Python may repeat an earlier launch of a kernel.

The language writes them down, and a back end that can check them quickly offers `LaunchTable.guarded`. Each argument's
guard also says which values that argument gives the kernel's parameters.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tilework.core.dtypes import DType


@dataclass(frozen=True)
class ArrayGuard:
    """An aligned NumPy array. It gives the address of its first element, 0, its sizes, and its strides in elements."""

    dtype: DType
    rank: int
    unit_stride: bool  # whether its last axis is contiguous, as that of an empty array is taken to be
    group: int  # a written array must not overlap an array of another group
    is_written: bool
    view: Callable[[Any], np.ndarray | None] | None  # makes a NumPy array of another library's, if those are allowed


@dataclass(frozen=True)
class IntegerGuard:
    """An `int` that is in one range and outside another, each given by its first and last. It gives an int64."""

    within: tuple[int, int]
    outside: tuple[int, int] = (0, -1)


@dataclass(frozen=True)
class FloatGuard:
    """A `float`. It gives a float32."""


@dataclass(frozen=True)
class BoolGuard:
    """A `bool`. It gives 0 or 1."""


@dataclass(frozen=True)
class ConstantGuard:
    """A value that equals this one and has its type, and its `repr` too if there is a `spelling`. It gives nothing."""

    value: Any
    spelling: str | None
    is_immutable: bool  # so the same object needs no comparing


ArgumentGuard = ArrayGuard | IntegerGuard | FloatGuard | BoolGuard | ConstantGuard


@dataclass(frozen=True)
class LaunchGuards:
    """Everything that a call must satisfy to repeat a launch, and what the launch then needs."""

    arguments: Mapping[str, ArgumentGuard]  # in the order of the Python function's parameters
    defaults: Mapping[str, Any]
    ignored_keywords: Collection[str]
    lookups: Sequence[tuple[Callable[[str], Any], str, Any]]  # `getter(name) is value` must hold for each
    environment: Mapping[str, str | None]  # None for a variable that must be unset
    allows_listener: bool
    program_cost: int
    result: object  # what a call returns after it has launched
    fail: Callable[[int, tuple[int, ...]], NoReturn]  # raises the error for a failed check's detail and the grid
