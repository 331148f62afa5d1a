"""Operators that are called on arrays. Each signature becomes a small graph, which is compiled as a model's is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import InputError, ModelError
from tilework.engine.assembly import compile_graph
from tilework.engine.contexts import Trimmer
from tilework.engine.executable import BoundShapes, Executable, checked_threads
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph
from tilework.graph.nodes import Input
from tilework.runtime.backend import Backend, find_backend

Plans = dict[Hashable, tuple[Executable, BoundShapes]]
Definition = Callable[..., Tensor]  # takes the operands and the options, all by name

_REMEMBERED_PLANS = 256
_REMEMBERED_PACKINGS = 16  # each holds the weights again
_PLANS: Plans = {}
_TRIMMER = Trimmer()


class Weights:
    """Made by `prepare_weights`: a copy of an array, and its packed form for each kind of call that it has met."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.dtype, self._array = array.shape, array.dtype, array.copy()
        self._plans: Plans = {}

    def __repr__(self) -> str:
        return f"<prepared weights {self.dtype}{list(self.shape)}>"


def call(
    define: Definition, operands: Mapping[str, Any], options: Mapping[str, Any], device: str | None, threads: int | None
) -> Any:
    """The bias may be None. Prepared weights are constants, and all else is an input of the plan."""
    backend, plans, limit = find_backend(device), _PLANS, _REMEMBERED_PLANS
    signature: list[Any] = [define, backend, threads, *options.values()]
    arrays, constants = dict[str, Any](), dict[str, np.ndarray]()
    for name, x in operands.items():
        if isinstance(x, Weights):
            if constants:
                raise InputError("only one operand can be prepared")
            constants[name], plans, limit = x._array, x._plans, _REMEMBERED_PACKINGS
            signature.append(name)
        elif x is not None or name != "bias":
            array = arrays[name] = resident if (resident := backend.resident(x)) is not None else host_array(name, x)
            signature += name, array.dtype, array.shape
    if (found := plans.get(key := tuple(signature))) is None:
        found = _compile(define, arrays, constants, options, backend, threads)
        if len(plans) >= limit:
            with contextlib.suppress(KeyError, RuntimeError):  # another thread has been quicker
                del plans[next(iter(plans))]
        plans[key] = found
    _TRIMMER.count_request()
    return found[0].run(found[1], list(arrays.values()))[0]


def host_array(name: str, x: Any) -> np.ndarray:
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
) -> tuple[Executable, BoundShapes]:
    threads = checked_threads(threads)
    inputs = tuple(Input(name, x.dtype, tuple(x.shape)) for name, x in arrays.items())
    tensors = {x.name: Tensor(x) for x in inputs} | {name: constant(x) for name, x in constants.items()}
    try:
        result = define(**tensors, **options)
    except ModelError as error:
        raise InputError(str(error)) from None
    executable = Executable(compile_graph(Graph(inputs, {"": result.node}), backend), backend, threads, _TRIMMER)
    return executable, executable.bound_to({})
