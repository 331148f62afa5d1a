"""Lays a launch's guards out as a table for `native.launch`, and wraps that entry as a Python function."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tilework.backends.cpu.native import cpython
from tilework.backends.cpu.native.intrinsics import address_of
from tilework.backends.cpu.native.launch import (
    IGNORED,
    BoundArgument,
    CallFrame,
    Expected,
    GuardTable,
    LookupRow,
    ParameterRow,
    VariableRow,
    guarded_launch,
)
from tilework.backends.cpu.native.loading import NativeCode, permanent_code
from tilework.backends.cpu.native.pool import run_steps
from tilework.backends.cpu.pool import StepList, pool
from tilework.runtime.backend import LAUNCH_HEADER, FailedCheck, hook
from tilework.runtime.guards import (
    ArgumentGuard,
    ArrayGuard,
    BoolGuard,
    ConstantGuard,
    FloatGuard,
    IntegerGuard,
    LaunchGuards,
)


def guarded_function(guards: LaunchGuards, new_steps: Callable[[], StepList]) -> Callable[..., Any]:
    """Return the function that `LaunchTable.guarded` describes. `new_steps` makes a list of the one launch."""
    return cpython.builtin(_code(), guarded_launch, _OwningTable(guards, new_steps))


@functools.cache
def _code() -> NativeCode:
    return permanent_code(guarded_launch)


class _OwningTable(GuardTable):
    """A `GuardTable` that keeps alive all that it points to."""

    def __init__(self, guards: LaunchGuards, new_steps: Callable[[], StepList]) -> None:
        self._new_steps, self._slots, self._owned = new_steps, LAUNCH_HEADER, list[object]()
        parameters = []
        for name, guard in guards.arguments.items():
            fields, slots = _describe(guard)
            default = {"default": guards.defaults[name]} if name in guards.defaults else {}
            parameters.append(ParameterRow(name=name, slot=self._slots, **fields, **default))
            self._slots += slots
        variables = [
            VariableRow(os.fsencode(name), None if value is None else os.fsencode(value))
            for name, value in guards.environment.items()
        ]
        positions = {name: at for at, name in enumerate(guards.arguments)}
        super().__init__(
            parameters=self._array(ParameterRow, len(parameters), *parameters),
            parameter_count=len(parameters),
            positions=positions | dict.fromkeys(guards.ignored_keywords, IGNORED),
            lookups=self._array(LookupRow, len(guards.lookups), *guards.lookups),
            lookup_count=len(guards.lookups),
            variables=self._array(VariableRow, len(variables), *variables),
            variable_count=len(variables),
            hook=hook,
            allows_listener=guards.allows_listener,
            program_cost=guards.program_cost,
            result=guards.result,
            fail=guards.fail,
            pool=address_of(pool().state),
            run_steps=pool().code.address(run_steps),
            add_frame=self._add_frame,
            dtype_name="dtype",
            listener_name="listener",
        )

    def _array(self, element: Any, length: int, *items: object) -> int:
        """Make an array that lives as long as the table, and return its address."""
        self._owned.append(array := (element * length)(*items))
        return ctypes.addressof(array)

    def _add_frame(self) -> None:
        """Make a frame for one more call at a time. If two threads do so at once, one's frame may go unused."""
        steps, arguments = self._new_steps(), self._array(ctypes.c_int64, self._slots)
        frame = CallFrame(
            next=self.frames,
            bound=self._array(BoundArgument, self.parameter_count),
            arguments=arguments,
            run=address_of(steps.run),
            run_in_python=functools.partial(_run, steps, arguments),
        )
        self._owned.append(frame)
        self.frames = address_of(frame)


def _run(steps: StepList, arguments: int) -> None:
    with contextlib.suppress(FailedCheck):  # the entry finds it in the run's status
        steps.run_at(arguments)


def _describe(guard: ArgumentGuard) -> tuple[dict[str, Any], int]:
    """Return the fields of a guard's row, and how many values its argument gives the kernel."""
    fields: dict[str, Any]
    match guard:
        case ArrayGuard(dtype, rank, unit_stride, group, is_written, view):
            fields = {"expected": Expected.ARRAY, "python_type": np.ndarray, "dtype": dtype, "rank": rank}
            fields |= {"unit_stride": unit_stride, "group": group, "is_written": is_written}
            return fields | ({"view": view} if view else {}), 2 + 2 * rank
        case IntegerGuard((lowest, highest), (first, last)):
            fields = {"expected": Expected.INTEGER, "python_type": int, "lowest": lowest, "highest": highest}
            return fields | {"first_excluded": first, "last_excluded": last}, 1
        case FloatGuard():
            return {"expected": Expected.FLOAT, "python_type": float}, 1
        case BoolGuard():
            return {"expected": Expected.BOOL, "python_type": bool}, 1
        case ConstantGuard(value, spelling, is_immutable):
            fields = {"expected": Expected.CONSTANT, "python_type": type(value), "value": value}
            return fields | {"is_immutable": is_immutable} | ({} if spelling is None else {"spelling": spelling}), 0
