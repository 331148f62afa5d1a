"""`@operator`: a user's kernels as an ONNX operator.

The decorated function is host code, as it would be written around any launch: it makes its results, which is the shape
rule, and launches kernels on them. It runs once, while the model is read, on tensors that have no elements yet. Each
launch becomes a node of the graph.
"""

from __future__ import annotations

import functools
import importlib.util
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tilework.core import dtypes, plugins, symbolic
from tilework.core.dtypes import DType
from tilework.core.errors import CompileError, InputError, ModelError, TileworkError
from tilework.core.shortage import raise_if_out_of_memory
from tilework.core.symbolic import Shape, Size, Symbolic
from tilework.engine.selection.custom import ArrayArgument, UserLaunch
from tilework.graph import builder, nodes
from tilework.language.context import setting
from tilework.language.launch import Launcher, recorder
from tilework.tile import ir

Definition = TypeVar("Definition", bound=Callable[..., Any])


@dataclass(eq=False)
class _Contents:
    """What a tensor and its reshaped views hold now. A launch that writes to one replaces it."""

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


def _record(launcher: Launcher, grid: Any, given: dict[str, Any]) -> bool:
    """A launch that involves none of the model's tensors runs at once, as it would anywhere else."""
    if not any(isinstance(x, Tensor) for x in given.values()):
        return False
    sizes = _sizes(grid := grid(given) if callable(grid) else grid, "a grid")
    constants = [name for name, x in given.items() if isinstance(x, np.ndarray)]
    if not 1 <= len(sizes) <= ir.GRID_AXES or math.prod(n for n in sizes if isinstance(n, int)) > ir.MAX_PROGRAMS:
        raise ModelError(f"a grid has 1 to 3 sizes, and at most {ir.MAX_PROGRAMS} programs, not {grid!r}")
    given = {name: _wrap(builder.constant(x)) if isinstance(x, np.ndarray) else x for name, x in given.items()}
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    distinct = {x._contents: x for x in tensors.values()}
    numbers = {contents: number for number, contents in enumerate(distinct)}
    arrays = {name: ArrayArgument(numbers[x._contents], x.dtype, x.shape) for name, x in tensors.items()}
    launch = UserLaunch(launcher, sizes, given | arrays, [contents.tensor is not None for contents in distinct])
    for name in constants:
        if arrays[name].number in launch.written:
            raise ModelError(f"{launcher.name} writes to '{name}', a NumPy array; make that with x.new_empty")
    inputs = tuple(contents.tensor.node for contents in distinct if contents.tensor)
    for number, x in enumerate(distinct.values()):
        if number in launch.written:
            x._contents.tensor = builder.Tensor(nodes.Custom(inputs, launch, number, x.dtype, x.shape))
    return True


def _wrap(x: Any) -> Any:
    return Tensor(_Contents(x), x.dtype, x.shape) if isinstance(x, builder.Tensor) else x


def _unwrap(x: Any) -> builder.Tensor:
    if not isinstance(x, Tensor):
        raise ModelError(f"an operator must return tensors, not {x!r}")
    if x._contents.tensor is None:
        raise ModelError(f"no kernel writes to its result, {x!r}")
    return x._contents.tensor.reshape(x.shape)


def _explain(error: BaseException, file: str) -> str:
    """An exception in a user's code, with the last line of theirs that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    kind = "" if isinstance(error, TileworkError) else f"{type(error).__name__}: "
    place = f" ({file}, line {frames[-1].lineno})" if frames else ""
    hint = "; a size there depends on a named dimension, which shapes= can fix" * ("Symbolic" in str(error))
    return f"{kind}{error}{place}{hint}"


def operator(domain: str, name: str) -> Callable[[Definition], Definition]:
    """Define the ONNX operator `name`, or replace a built-in one, for every model compiled from now on.

    The function takes the node's inputs by position and its attributes by name, and returns a tensor or a tuple of
    them. It makes those with `x.new_empty(shape)`, and fills them by launching kernels.
    """
    if not isinstance(domain, str) or not isinstance(name, str):
        raise InputError(f'operator takes a domain and a name, such as "com.example" and "Swish", not {domain!r}')

    def register(function: Definition) -> Definition:
        if not hasattr(function, "__code__"):
            raise InputError(f"@operator goes on a plain function that launches kernels, not on {function!r}")

        @functools.wraps(function)
        def define(*inputs: Any, **attributes: Any) -> list[builder.Tensor]:
            try:
                with setting(recorder, _record):
                    result = function(*map(_wrap, inputs), **{key: _wrap(x) for key, x in attributes.items()})
            except CompileError:
                raise
            except Exception as error:
                raise_if_out_of_memory(error)
                raise ModelError(_explain(error, function.__code__.co_filename)) from error
            return list(map(_unwrap, result if isinstance(result, tuple | list) else [result]))

        plugins.OPERATORS["" if domain == "ai.onnx" else domain, name] = define
        return function

    return register


def load_plugin(path: str | Path) -> None:
    """Run a Python file for the operators that it defines."""
    file = Path(path).absolute()
    spec = importlib.util.spec_from_file_location(f"tilework_plugin_{file.stem}", file)
    if spec is None or not file.is_file():
        raise InputError(f"the plugin {path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled here, since Python's own cache misses an edit that keeps the file's size and second.
        exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    except CompileError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise InputError(f"the plugin {path} failed: {_explain(error, str(file))}") from error
