"""`@operator`: a user's kernels as an ONNX operator.

The decorated function is host code, as it would be written around any launch: it makes its results, which is the shape
rule, and launches kernels on them. It runs once, while the model is read, on tensors that have no elements yet. Each
launch becomes a node of the graph.
"""

from __future__ import annotations

import functools
import math
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tilework.compiler.selection.custom import METHOD, ArrayArgument, TracedLaunch, UserLaunch
from tilework.core import dtypes, symbolic
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError, InputError, ModelError, TileworkError
from tilework.core.options import PROCESS_OPERATORS, Configuration
from tilework.core.symbolic import Shape, Size, Symbolic
from tilework.core.target import GRID_AXES, MAX_PROGRAMS
from tilework.graph import builder, nodes
from tilework.language.context import setting
from tilework.language.jit import Kernel, recorder
from tilework.language.launch import Grid, Hints
from tilework.system.shortage import raise_if_out_of_memory

if TYPE_CHECKING:
    from tilework.language.tuning import Alternative, Autotuner, Config

Definition = TypeVar("Definition", bound=Callable[..., Any])
PLUGIN_OPERATORS = "__tilework_operators__"  # a plugin has a table of its own, under this name among its globals


@dataclass(eq=False)
class _Contents:
    """The current value of a tensor, which its reshaped views share. A launch that writes to one replaces it."""

    tensor: builder.Tensor | None


class Tensor:
    """An operator's input or result, in row-major order. A size in `shape` may be an expression in named dimensions."""

    def __init__(self, contents: _Contents, dtype: DType, shape: Shape) -> None:
        self._contents, self.dtype, self.shape = contents, dtype, shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return symbolic.product(self.shape)

    @property
    def value(self) -> np.ndarray | None:
        """The elements, if they are a constant of the model."""
        held = self._contents.tensor.value if self._contents.tensor else None
        return None if held is None else held.reshape([symbolic.evaluate(size, {}) for size in self.shape])

    def numel(self) -> Size:
        return self.size

    def stride(self, axis: int) -> Size:
        return symbolic.product(self.shape[range(self.ndim)[axis] + 1 :])

    def reshape(self, *shape: Any) -> Tensor:
        """A view of the same elements. One size may be -1."""
        sizes = _sizes(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape, "a shape", -1)
        rest = symbolic.product(size for size in sizes if size != -1)
        missing = symbolic.exact_div(self.size, rest) if -1 in sizes and rest != 0 else None
        sizes = tuple(missing if size == -1 and missing is not None else size for size in sizes)
        if -1 in sizes or symbolic.product(sizes) != self.size:
            raise ModelError(f"cannot reshape {self.shape} to {sizes}")
        return Tensor(self._contents, self.dtype, sizes)

    def new_empty(self, shape: Sequence[Size], dtype: Any = None) -> Tensor:
        """A tensor for a kernel to fill, by default of this one's type."""
        element = self.dtype if dtype is None else np.dtype(dtype)
        if element not in dtypes.SUPPORTED:
            raise ModelError(f"a tensor cannot hold {element}")
        return Tensor(_Contents(None), element, _sizes(shape, "a shape"))

    def new_zeros(self, shape: Sequence[Size], dtype: Any = None) -> Tensor:
        made = self.new_empty(shape, dtype)
        made._contents.tensor = builder.constant(np.zeros((1,) * made.ndim, made.dtype)).broadcast(made.shape)
        return made

    def __repr__(self) -> str:
        return f"<tensor {self.dtype}{list(self.shape)}>"


def _sizes(values: Any, what: str, least: int = 0) -> Shape:
    def is_size(x: Any) -> bool:
        return isinstance(x, Symbolic) or (isinstance(x, Integral) and int(x) >= least)

    if not isinstance(values, Sequence) or not all(map(is_size, values)):
        raise ModelError(f"{what} must be a tuple of sizes, not {values!r}")
    return tuple(x if isinstance(x, Symbolic) else int(x) for x in values)


def checked_grid(grid: Any) -> Shape:
    """A user's grid as sizes, which may be symbolic."""
    sizes = _sizes(grid, "a grid")
    if not 1 <= len(sizes) <= GRID_AXES or math.prod(n for n in sizes if isinstance(n, int)) > MAX_PROGRAMS:
        raise ModelError(f"a grid has 1 to 3 sizes, and at most {MAX_PROGRAMS} programs, not {grid!r}")
    return sizes


class _Recorder:
    """Turns the launches in one call of an operator's function into nodes of the graph."""

    def __init__(self) -> None:
        self._autotuned = Counter[str]()  # launches so far, by kernel name

    def takes(self, arguments: Iterable[Any]) -> bool:
        """Whether a launch involves a tensor of the model. Any other runs at once, as it would outside an operator."""
        return any(isinstance(x, Tensor) for x in arguments)

    def record(self, kernel: Kernel[..., Any], grid: Grid, given: dict[str, Any], keywords: dict[str, Any]) -> None:
        traced, tensors = _traced(kernel, grid, given, keywords, {})
        _add_nodes(UserLaunch([traced]), tensors)

    def record_autotuned(self, autotuner: Autotuner, grid: Grid, alternatives: Sequence[Alternative]) -> None:
        """Trace each configuration, skipping those that fail. If all do, raises the first one's error."""
        traces: list[TracedLaunch] = []
        errors: list[TileworkError] = []
        constants: dict[int, Tensor] = {}
        tensors: dict[_Contents, Tensor] = {}
        for configs, kernel, given, keywords in alternatives:
            try:
                traced, own = _traced(kernel, grid, given, keywords, constants)
                if traced.reads_unfilled and any(each.pre_hook for each in configs):
                    problem = f"{kernel._name} reads a new tensor, and a plan cannot call a pre_hook to fill that"
                    raise ModelError(f"{problem}; make it with new_zeros")
            except (CompileError, ModelError) as error:
                errors.append(error)
                continue
            # The nodes stand for every configuration, so none may change what they read and write.
            if traces and (list(own), traced.written) != (list(tensors), traces[0].written):
                continue
            traced.config, traced.settings, tensors = configs[0], _settings(configs, given), own
            if alike := [each for each in traces if traced.settings.items() <= each.settings.items()]:
                if any(each.digest == traced.digest for each in alike):
                    continue  # they differ only in launch options, which settings do not name
                traced.settings = {**traced.settings, "alternative": len(alike)}
            traces.append(traced)
        if not traces:
            raise errors[0]
        # A binding names a node and a method, so each launch of one operator needs a method of its own.
        name = alternatives[0].kernel._name
        self._autotuned[name] += 1
        suffix = f".{self._autotuned[name]}" * (self._autotuned[name] > 1)
        _add_nodes(UserLaunch(traces, f"{METHOD}.{name}{suffix}", autotuner), tensors)


def _traced(
    kernel: Kernel[..., Any], grid: Grid, given: dict[str, Any], keywords: dict[str, Any], constants: dict[int, Tensor]
) -> tuple[TracedLaunch, dict[_Contents, Tensor]]:
    """Trace a launch. Also returns its distinct tensors, in the order of their numbers.

    `constants` keeps the tensor that each NumPy array has become, by the array's `id`.
    """
    sizes = checked_grid(grid(dict(given)) if callable(grid) else grid)
    from_numpy = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    # They are copied, since the function may go on to fill one with something else.
    constants |= {id(x): _wrap(builder.constant(x.copy())) for x in from_numpy.values() if id(x) not in constants}
    given = given | {name: constants[id(x)] for name, x in from_numpy.items()}
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    distinct = {x._contents: x for x in tensors.values()}
    numbers = {contents: number for number, contents in enumerate(distinct)}
    arrays = {name: ArrayArgument(numbers[x._contents], x.dtype, x.shape) for name, x in tensors.items()}
    traced = TracedLaunch(kernel, sizes, given | arrays, [contents.tensor is not None for contents in distinct])
    traced.options = {name: keywords[name] for name in Hints._fields if name in keywords}
    for name, x in from_numpy.items():
        if arrays[name].number in traced.written:
            raise ModelError(f"{kernel._name} writes to '{name}', a NumPy array; make that with x.new_empty")
        if arrays[name].number in traced.by_pointer and not x.flags.c_contiguous:  # its strides are not the copy's
            raise ModelError(f"{kernel._name} takes the address of '{name}', so pass np.ascontiguousarray of that")
    return traced, distinct


def _add_nodes(launch: UserLaunch, tensors: dict[_Contents, Tensor]) -> None:
    """Make a `Custom` node the new contents of each tensor that a launch writes."""
    inputs = tuple(contents.tensor.node for contents in tensors if contents.tensor)
    for number, x in enumerate(tensors.values()):
        if number in launch.traces[0].written:
            x._contents.tensor = builder.Tensor(nodes.Custom(inputs, launch, number, x.dtype, x.shape))


def _settings(configs: Sequence[Config], given: dict[str, Any]) -> Configuration:
    """The kernel parameters that these configurations set, as values that JSON and Python source can both hold."""

    def plain(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))

    names = [name for each in configs for name in (*each.kwargs, *each.all_kwargs()) if name in given]
    return {name: plain(given[name]) for name in names}


def _wrap(x: Any) -> Any:
    return Tensor(_Contents(x), x.dtype, x.shape) if isinstance(x, builder.Tensor) else x


def _unwrap(x: Any) -> builder.Tensor:
    if not isinstance(x, Tensor):
        raise ModelError(f"an operator must return tensors, not {x!r}")
    if x._contents.tensor is None:
        raise ModelError(f"no kernel writes to its result, {x!r}")
    return x._contents.tensor.reshape(x.shape)


def explain(error: BaseException, file: str) -> str:
    """Describe an exception in a user's code, with the last line of their file that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    kind = "" if isinstance(error, TileworkError) else f"{type(error).__name__}: "
    place = f" ({file}, line {frames[-1].lineno})" if frames else ""
    hint = "; a size there depends on a named dimension, which shapes= can fix" * ("Symbolic" in str(error))
    return f"{kind}{error}{place}{hint}"


def operator(domain: str, name: str) -> Callable[[Definition], Definition]:
    """Define the ONNX operator `name`, or replace a built-in one.

    In a plugin, that holds for the models compiled with it. Elsewhere it holds for every model compiled from now on.
    The function takes the node's inputs by position and its attributes by name, and returns a tensor or a tuple of
    them. It makes those with `x.new_empty(shape)`, and fills them by launching kernels.
    """
    if not isinstance(domain, str) or not isinstance(name, str):
        raise InputError(f'operator takes a domain and a name, such as "com.example" and "Swish", not {domain!r}')

    table = sys._getframe(1).f_globals.get(PLUGIN_OPERATORS, PROCESS_OPERATORS)

    def register(function: Definition) -> Definition:
        if not hasattr(function, "__code__"):
            raise InputError(f"@operator goes on a plain function that launches kernels, not on {function!r}")

        @functools.wraps(function)
        def define(*inputs: Any, **attributes: Any) -> list[builder.Tensor]:
            try:
                with setting(recorder, _Recorder()):
                    result = function(*map(_wrap, inputs), **{key: _wrap(x) for key, x in attributes.items()})
            except CompileError:
                raise
            except Exception as error:
                raise_if_out_of_memory(error)
                raise ModelError(explain(error, function.__code__.co_filename)) from error
            return list(map(_unwrap, result if isinstance(result, tuple | list) else [result]))

        table["" if domain == "ai.onnx" else domain, name] = define
        return function

    return register
