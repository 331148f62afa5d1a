"""Operators that are called on arrays. Each signature becomes a small graph, which is compiled as a model's is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from tilework.api.compile import options_from_environment
from tilework.compiler.pipeline import compile_graph
from tilework.core import dtypes
from tilework.core.errors import InputError, ModelError
from tilework.core.options import Precision
from tilework.core.target import GpuTarget
from tilework.executor.contexts import Trimmer
from tilework.executor.loaded_block import BoundShapes, LoadedBlock, checked_threads
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph
from tilework.graph.nodes import Input
from tilework.runtime.backend import Backend, find_backend
from tilework.system.bounded_cache import BoundedCache

Plans = BoundedCache[Hashable, tuple[LoadedBlock, BoundShapes]]
Definition = Callable[..., Tensor]  # takes the operands and the options, all by name

_REMEMBERED_PLANS = 256
_REMEMBERED_PACKINGS = 16  # each holds the weights again
_PLANS: Plans = BoundedCache(_REMEMBERED_PLANS)
_TRIMMER = Trimmer()


class PreparedWeights:
    """The result of `prepare_weights`: a copy of an array, and a plan with its packed form for each kind of call."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.dtype, self._array = array.shape, array.dtype, array.copy()
        self._plans: Plans = BoundedCache(_REMEMBERED_PACKINGS)

    def __repr__(self) -> str:
        return f"<prepared weights {self.dtype}{list(self.shape)}>"


def call(
    define: Definition, operands: Mapping[str, Any], options: Mapping[str, Any], device: str | None, threads: int | None
) -> Any:
    """Run an operator on arrays, compiling it at the first call with these types, shapes and options.

    Prepared weights become constants, and every other operand is an input of the plan. The bias may be None.
    """
    backend, plans = find_backend(device), _PLANS
    signature: list[Any] = [define, backend, threads, *options.values()]
    arrays, constants = dict[str, Any](), dict[str, np.ndarray]()
    for name, x in operands.items():
        if isinstance(x, PreparedWeights):
            if constants:
                raise InputError("only one operand can be prepared")
            constants[name], plans = x._array, x._plans
            signature.append(name)
        elif x is not None or name != "bias":
            array = arrays[name] = resident if (resident := backend.resident(x)) is not None else host_array(name, x)
            signature += name, array.dtype, array.shape
    if (found := plans.get(key := tuple(signature))) is None:
        found = _compile(define, arrays, constants, options, backend, threads)
        plans.put(key, found)
    _TRIMMER.count_request()
    return found[0].run(found[1], list(arrays.values()))[0]


def host_array(name: str, x: Any) -> np.ndarray:
    """Convert an argument to a contiguous, aligned NumPy array of numbers, or raise `InputError`."""
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if array.dtype not in dtypes.SUPPORTED:
        raise InputError(f"{name} must be an array of numbers, not of {array.dtype}")
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy(order="C")


def _compile(
    define: Definition,
    arrays: Mapping[str, Any],
    constants: Mapping[str, np.ndarray],
    options: Mapping[str, Any],
    backend: Backend,
    threads: int | None,
) -> tuple[LoadedBlock, BoundShapes]:
    """Build the operator's graph for these operands' types and shapes, then compile and load it."""
    threads = checked_threads(threads)
    inputs = tuple(Input(name, x.dtype, tuple(x.shape)) for name, x in arrays.items())
    tensors = {x.name: Tensor(x) for x in inputs} | {name: constant(x) for name, x in constants.items()}
    try:
        result = define(**tensors, **options)
    except ModelError as error:
        raise InputError(str(error)) from None
    precision = Precision(device_multiplies_halves=isinstance(backend.target, GpuTarget))
    graph = Graph(inputs, {"": result.node}, precision=precision)
    compiled = compile_graph(graph, backend, options_from_environment()).compiled
    loaded = LoadedBlock(compiled, backend, threads, _TRIMMER)
    return loaded, loaded.bound_to({})
