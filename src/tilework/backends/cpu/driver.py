"""The CPU's `Driver`: the Python side of `native.driver` and `native.model_entry`."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from tilework.backends.cpu.native import cpython
from tilework.backends.cpu.native import driver as core
from tilework.backends.cpu.native.intrinsics import address_of
from tilework.backends.cpu.native.loading import permanent_code
from tilework.backends.cpu.native.model_entry import ArrayRow, Entry, resume_plan, start_plan
from tilework.backends.cpu.native.ndarrays import numpy_api
from tilework.backends.cpu.native.tensors import Allocator, Tensor
from tilework.backends.cpu.native.types import Ptr
from tilework.backends.cpu.plan_layout import PlanLayout, TableMemory
from tilework.backends.cpu.pool import StepList, pool
from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.runtime.backend import Listener, RunSetup
from tilework.runtime.driver import DrivenBlock, Driver, DriverContext, Result
from tilework.runtime.lifetimes import keep_for_ever
from tilework.runtime.plan import Declared, Operand, Plan
from tilework.runtime.seeds import RunSeed
from tilework.system.stored_types import dtype_named

if TYPE_CHECKING:
    from tilework.backends.cpu.backend import CpuTable

DRIVER_ENTRIES = (
    start_plan,
    resume_plan,
    core.lend,
    core.copy_in,
    core.open_context,
    core.close_context,
    core.begin_run,
    core.abandon_run,
    core.give_sizes,
)
ALLOCATOR = Allocator()  # of every context's arena and large tensors
keep_for_ever(ALLOCATOR)


class _Functions:
    """The driver's native code, linked into this process."""

    def __init__(self) -> None:
        code = self.code = permanent_code(*DRIVER_ENTRIES)
        self.open_context, self.close_context = code.function(core.open_context), code.function(core.close_context)
        self.begin_run, self.abandon_run = code.function(core.begin_run), code.function(core.abandon_run)
        self.lend, self.copy_in = code.function(core.lend), code.function(core.copy_in)
        self.give_sizes = code.function(core.give_sizes)


_functions = functools.cache(_Functions)


class CpuDriver(Driver):
    """A plan's tables, and the kernels of all of its blocks as one list of steps."""

    def __init__(self, plan: Plan, blocks: Sequence[DrivenBlock]) -> None:
        tables = self.tables = [cast("CpuTable", each.table) for each in blocks]  # they keep the weights alive
        weights = [table.weight_addresses for table in tables]
        self.functions = _functions()
        self.layout = PlanLayout(plan, [each.block for each in blocks], weights, TableMemory())
        self.launches = [launch for table in tables for launch in table.launches]
        self.workers = max((table.workers for table in tables), default=1)
        states = {name: slot for name in plan.states if (slot := plan.state_slot(name)) is not None}
        self.inputs = _arrays(plan.inputs, plan.arguments, {})
        self.results = _arrays(plan.outputs, plan.results, states)
        tensors = [(name, x.dtype) for (name, *_), x in zip(plan.outputs, plan.results, strict=False) if x.dtype]
        self.result_places = {name: (at, dtype_named(dtype)) for at, (name, dtype) in enumerate(tensors)}
        self.takes_feeds = all(x.dtype not in (None, dtypes.string.name) for x in (*plan.arguments, *plan.results))
        # The checks are those of the declarations, so they must describe the tensors that the instructions take.
        for (_, dtype, shape, *_), x in zip(plan.inputs, plan.arguments, strict=True):
            self.takes_feeds &= shape is not None and dtype == x.dtype

    def context(self, quiet_bytes: int) -> DriverContext:
        return _Context(self, quiet_bytes)

    @property
    def largest_arena(self) -> int:
        return self.layout.table.largest_arena


def _arrays(
    declarations: Sequence[Declared], operands: Sequence[Operand], states: Mapping[str, int]
) -> "ctypes.Array[ArrayRow]":
    """Describe the inputs or results that are tensors. A plan whose every run misses has no results."""
    rows = []
    for (name, *_), (slot, type_name) in zip(declarations, operands, strict=False):
        if type_name is not None:
            dtype = dtype_named(type_name)
            stored = dtypes.storage(dtype) if dtype == dtypes.string else dtype
            rows.append(ArrayRow(name, stored, slot, stored.itemsize, dtype == dtypes.bool_, states.get(name, -1)))
    return (ArrayRow * len(rows))(*rows)


class _Context(DriverContext):
    """A native context, which is freed with this object, and the builtins that run it."""

    def __init__(self, driver: CpuDriver, quiet_bytes: int) -> None:
        self._driver, self._steps = driver, StepList(driver.launches, driver.workers)
        functions, table, shared = driver.functions, driver.layout.table, pool()
        opened = functions.open_context(
            table, address_of(shared.state), address_of(self._steps.run), address_of(ALLOCATOR)
        )
        if not opened:
            raise MemoryError("cannot allocate the state of a run")
        self._functions, self._native = functions, core.Context.from_address(int(opened))
        weakref.finalize(self, functions.close_context, self._native).atexit = False
        self._native.quiet_bytes, self._memory = quiet_bytes, self._native.memory
        self._held: list[np.ndarray | None] = [None] * (table.input_count + len(driver.results))
        entry = Entry(
            context=opened,
            inputs=ctypes.addressof(driver.inputs),
            results=ctypes.addressof(driver.results),
            result_count=len(driver.results),
            takes_feeds=driver.takes_feeds,
            is_one_block=driver.layout.is_one_block,
            held=self._held,
            start_workers=functools.partial(shared.start_workers, driver.workers),
            array_type=np.ndarray,
            numpy=numpy_api(),
            recyclers=[None] * len(driver.results),
        )
        self.start = cpython.builtin(functions.code, start_plan, entry)
        self.resume = cpython.builtin(functions.code, resume_plan, entry)

    def prepare(self, registers: Sequence[int], tensors: Mapping[int, np.ndarray], loop_limit: int) -> None:
        self._functions.begin_run(self._native, loop_limit)
        for number, value in enumerate(registers):
            _word(self._native.registers, number).value = value
        for at, (slot, tensor) in enumerate(tensors.items()):
            self._held[at] = tensor
            self._pass(self._functions.lend, slot, tensor)

    def offer(self, destinations: Mapping[str, np.ndarray]) -> None:
        first, places = len(self._held) - len(self._driver.results), self._driver.result_places
        for name, x in destinations.items():
            if name in places and x.dtype == places[name][1]:
                self._held[first + places[name][0]] = x

    def watched(self, listener: Listener, setup: RunSetup, work: Callable[[], Result]) -> Result:
        (table,) = self._driver.tables
        return self._steps.watched(watch, work) if (watch := listener.watch(table, setup)) else work()

    def abandon(self) -> None:
        self._functions.abandon_run(self._native)
        self._held[:] = [None] * len(self._held)

    @property
    def needed(self) -> int:
        return self._memory.needed

    @property
    def position(self) -> int:
        return self._native.position

    @property
    def failure(self) -> tuple[int, int]:
        return self._native.launched, self._steps.run.status.detail

    def go_to(self, position: int) -> None:
        self._native.position = position

    def register(self, number: int) -> int:
        return _word(self._native.registers, number).value

    def shape(self, slot: int) -> tuple[int, ...]:
        tensor = self._tensor(slot)
        return tuple(_word(tensor.shape, axis).value for axis in range(tensor.rank))

    def read(self, slot: int, dtype: DType) -> np.ndarray:
        array, tensor = np.empty(self.shape(slot), dtype), self._tensor(slot)
        assert array.nbytes == tensor.size
        ctypes.memmove(array.ctypes.data, tensor.data, tensor.size)
        return array

    def write(self, slot: int, tensor: np.ndarray) -> None:
        self._pass(self._functions.copy_in, slot, tensor)

    def bind(self, block: int, values: np.ndarray) -> None:
        self._functions.give_sizes(self._native, block, Ptr(values.ctypes.data), len(values))

    def give_seed(self, seed: RunSeed) -> None:
        self._native.entropy, self._native.run_number, self._native.has_seed = *seed, True

    def _pass(self, function: Callable[..., bool], slot: int, x: np.ndarray) -> None:
        shape = (ctypes.c_int64 * x.ndim)(*x.shape)
        if not function(self._native, slot, Ptr(x.ctypes.data), x.nbytes, x.ndim, Ptr(ctypes.addressof(shape))):
            raise MemoryError(f"cannot allocate {x.nbytes} bytes")

    def _tensor(self, slot: int) -> Tensor:
        address = _word(self._native.slots, slot).value
        assert address, "the slot is empty"
        return Tensor.from_address(address)


def _word(words: "ctypes.c_void_p | ctypes.Array[ctypes.c_int64]", index: int) -> ctypes.c_int64:
    """An element of a native array of int64s or pointers."""
    return ctypes.c_int64.from_address(
        (ctypes.cast(words, ctypes.c_void_p).value or 0) + index * ctypes.sizeof(ctypes.c_int64)
    )
