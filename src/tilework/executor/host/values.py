"""The part of a run that always happens in Python: host values, host operators, and a plan's errors.

The native driver and the interpreter both hand their `HOST`, `UNBOX` and `MISS` instructions to this.
"""

import functools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.errors import InputError, ModelError
from tilework.core.symbolic import MAX_DIMENSION
from tilework.runtime.backend import host_node
from tilework.runtime.plan import Comparison, HostCall, Op, Operand, Plan, Unboxing
from tilework.runtime.seeds import RunSeed, SeedSeries
from tilework.system import limits
from tilework.system.forks import lazy_imports
from tilework.system.stored_types import StorageCodec, array_from_json, dtype_named


class Miss(Exception):
    """A run has met sizes, types or values at a graph break for which the plan has no code."""

    def __init__(
        self, graph_break: str, dimensions: dict[str, int], values: dict[str, Any], seed: RunSeed | None
    ) -> None:
        super().__init__(graph_break)
        self.graph_break, self.dimensions, self.values = graph_break, dimensions, values
        self.seed = seed  # the run's, if it has taken one


class HostSide(ABC):
    """The host values of one run. A subclass holds its registers and tensors."""

    def __init__(self, plan: Plan, seeds: SeedSeries, seed: RunSeed | None) -> None:
        """`seed` is that of an earlier attempt at this run."""
        self.plan, self.codec = plan, StorageCodec()
        self._seeds, self._seed = seeds, seed
        self.host_values: dict[int, Any] = {}  # by slot
        self._sequence_bound = math.inf  # no sequence takes more bytes than this

    @abstractmethod
    def register(self, number: int) -> int: ...

    @abstractmethod
    def read(self, slot: int, dtype: DType) -> np.ndarray:
        """A slot's tensor in host memory. `dtype` is its type as kernels see it. It must stay valid after the run."""

    @abstractmethod
    def write(self, slot: int, tensor: np.ndarray) -> None:
        """Put a contiguous tensor in a slot."""

    def seed(self) -> RunSeed:
        """The run's seed. It is taken only now, so that the series counts just the runs that draw numbers."""
        self._seed = self._seed or self._seeds.take()
        return self._seed

    def value(self, operand: Operand) -> Any:
        """An operand as a host value. A tensor has its type in the model."""
        if operand.dtype is None:
            return self.host_values[operand.slot]
        dtype = dtype_named(operand.dtype)
        tensor = self.read(operand.slot, dtypes.storage(dtype))
        if tensor.dtype == dtypes.bool_:
            return np.asarray(tensor.view(np.uint8) != 0)  # a caller's array may hold any byte for true
        return self.codec.restored([tensor], [dtype])[0]

    def carry_out(self, op: int, a: int, b: int) -> bool:
        """Carry out a `HOST`, `UNBOX`, `COMPARE` or `MISS` instruction. Returns False if it jumps."""
        match op:
            case Op.HOST:
                self.call(self.plan.host_calls[a])
                return True
            case Op.UNBOX:
                return self.unbox(self.plan.unboxings[b])
            case Op.COMPARE:
                return self.compare(self.plan.comparisons[b])
        self.miss(a)

    def call(self, call: HostCall) -> None:
        """Run a host operator. Whatever is wrong with its inputs becomes an `InputError` that names the node."""
        operator, inputs = _bound_operator(self.plan, call), [each and self.value(each) for each in call.inputs]
        try:
            with host_node(call.name, has_body=False, operator=call.operator), np.errstate(all="ignore"):
                result = operator(*inputs)
        except InputError:
            raise
        except (ModelError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{self.plan.nodes[call.node]} cannot take its inputs: {error}") from None
        for slot, x in zip(call.outputs, result if isinstance(result, tuple) else (result,), strict=False):
            if slot is not None:
                x = self.host_values[slot] = x if x is None or isinstance(x, list | dict) else np.asarray(x, order="C")
                if call.loop is None:
                    self._sequence_bound = math.inf
                elif self._is_too_large(x, inputs):
                    self.fail_by_growth(call.loop)

    def _is_too_large(self, result: Any, inputs: Sequence[Any]) -> bool:
        """Whether a host operator's result is beyond the limit for loops.

        To add up a long sequence after each insertion would take quadratic time, so that is put off while an upper
        bound shows that none can have passed the limit.
        """
        if not isinstance(result, list):
            return _bytes_of(result) > limits.MAX_LOOP_BYTES
        self._sequence_bound += sum(x.nbytes for x in inputs if isinstance(x, np.ndarray))
        if self._sequence_bound <= limits.MAX_LOOP_BYTES:
            return False
        sequences = [each for each in self.host_values.values() if isinstance(each, list)]
        self._sequence_bound = max(map(_bytes_of, sequences))
        return _bytes_of(result) > limits.MAX_LOOP_BYTES

    def unbox(self, unboxing: Unboxing) -> bool:
        """Whether a host value has the expected type. If that is a tensor's, this puts the tensor in its slot."""
        x, result = self.host_values[unboxing.source], unboxing.result
        if result is None or not isinstance(x, np.ndarray):
            return result is None and not isinstance(x, np.ndarray)
        if (x.dtype.name, x.ndim) != (result.dtype, unboxing.rank):
            return False
        if max(x.shape, default=0) > MAX_DIMENSION:
            raise InputError(f"a tensor has the shape {x.shape}, and the limit for an axis is {MAX_DIMENSION:,}")
        self.write(result.slot, np.require(self.codec.stored([x])[0], requirements=["C", "A"]))
        return True

    def compare(self, comparison: Comparison) -> bool:
        """Whether a tensor has the shape and the bits of a constant."""
        expected = array_from_json(comparison.constant)
        found = self.read(comparison.slot, dtypes.storage(expected.dtype))
        return found.shape == expected.shape and found.tobytes() == expected.tobytes()

    def miss(self, number: int) -> NoReturn:
        assert number >= 0, "a check failed outside any speculation"
        graph_break = self.plan.graph_breaks[number]
        dimensions = {name: self.register(at) for name, at in graph_break.dimensions.items()}
        values = {name: self.value(each) for name, each in graph_break.values.items()}
        raise Miss(graph_break.key, dimensions, values, self._seed)

    def fail_by_growth(self, loop: int) -> NoReturn:
        limit = f"{limits.MAX_LOOP_BYTES / 2**30:g} GiB and {MAX_DIMENSION:,} rows"
        raise InputError(f"{self.plan.nodes[loop]} makes a value that outgrows the limit for loops, {limit}")

    def fail_by_rows(self, loop: int, first: Sequence[int], later: Sequence[int]) -> NoReturn:
        problem = f"it cannot stack results of the shapes {tuple(first)} and {tuple(later)}"
        raise InputError(f"{self.plan.nodes[loop]} cannot take its inputs: {problem}")

    def fail_by_scalar(self, node: int, shape: Sequence[int]) -> NoReturn:
        problem = f"a condition or a count must be one element, not a tensor of shape {tuple(shape)}"
        raise InputError(f"{self.plan.nodes[node]} cannot take its inputs: {problem}")


_BOUND: dict[int, dict[int, Callable[..., Any]]] = {}  # by the ids of a plan, for as long as it lives, and of its call


def _bound_operator(plan: Plan, call: HostCall) -> Callable[..., Any]:
    """A call's definition with its attributes and its memo, which are set up at its first run."""
    if id(plan) not in _BOUND:
        _BOUND[id(plan)] = {}
        weakref.finalize(plan, _BOUND.pop, id(plan), None)
    if id(call) not in (bound := _BOUND[id(plan)]):
        with lazy_imports():
            from tilework.executor.host.operators import DEFINITIONS

        define = DEFINITIONS[call.operator]
        keywords = {name: array_from_json(x) if isinstance(x, dict) else x for name, x in call.attributes.items()}
        memo: dict[str, Any] = {"memo": {}} if "memo" in (define.__kwdefaults__ or ()) else {}
        bound[id(call)] = functools.partial(define, **keywords, **memo)
    return bound[id(call)]


def _bytes_of(x: Any) -> int:
    """The bytes in a host value's arrays."""
    return sum(map(_bytes_of, x)) if isinstance(x, list) else x.nbytes if isinstance(x, np.ndarray) else 0


def owned(x: Any, taken: set[int]) -> Any:
    """Return a result that the caller may keep and change: a copy, if it is a view, read-only or among the `taken`.

    `taken` holds the ids of the caller's own arrays, and gains those of the results.
    """
    if isinstance(x, list) and x and type(x[0]) is dict and id(x) not in taken:  # ZipMap's, which are new
        taken.add(id(x))
        return x
    if isinstance(x, list):
        return [owned(each, taken) for each in x]
    if isinstance(x, dict):
        return dict(x)
    if x is not None and (x.base is not None or not x.flags.writeable or id(x) in taken):
        return x.copy()
    taken.add(id(x))
    return x


def borrowed(x: Any) -> Any:
    """View an input that is a host value, so that `owned` copies any result that is still the caller's array."""
    if isinstance(x, list):
        return list(map(borrowed, x))
    if isinstance(x, dict):
        return x  # the feeds have copied it
    if x is not None and x.dtype == dtypes.bool_:
        return np.asarray(x.view(np.uint8) != 0)
    return None if x is None else x.view()
