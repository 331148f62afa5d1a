"""`@jit`: a Python function as a kernel."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

from tilework.core.errors import CompileError
from tilework.language import frontend
from tilework.language.compiled import CompiledKernel
from tilework.language.context import builder, building, is_building
from tilework.language.launch import Grid, Launch, Launcher, is_interpreting
from tilework.language.source import Source
from tilework.tile import ir
from tilework.tile.builder import Builder

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_HINTS = {"do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug", "repr", "launch_metadata"}


class Kernel(Generic[Parameters, Result]):
    """Launch it with `kernel[grid](...)`, or call it from another kernel, which inlines it."""

    def __init__(
        self, function: Callable[Parameters, Result], launch_metadata: Callable[..., Any] | None = None
    ) -> None:
        if not inspect.isfunction(function):
            raise CompileError(f"@jit takes a function, not {function!r}")
        functools.update_wrapper(self, function)
        self._source, self._launch_metadata = Source(function), launch_metadata
        self._signature = inspect.signature(function)
        self._arrange: Callable[[dict[str, Any]], dict[str, Any]] = dict
        self._launcher = Launcher(self, function, self._trace, self._source)

    def __getitem__(self, grid: Grid) -> Callable[..., CompiledKernel]:
        if is_building():
            raise CompileError("a kernel cannot launch another; call it with no grid")
        return functools.partial(self._launcher.launch, grid)

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        builder()
        bound = self._signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        result: Result = frontend.inline(self._source, bound.arguments)
        return result

    def warmup(self, *arguments: Any, grid: Grid = (1,), **keywords: Any) -> CompiledKernel:
        """Compile for these arguments without running."""
        compiled = self._prepare(grid, arguments, keywords).compiled
        return compiled if is_interpreting() else compiled._loaded()

    def __repr__(self) -> str:
        return f"<kernel {self._source.start.function}>"

    def _prepare(self, grid: Grid, arguments: Sequence[Any], keywords: dict[str, Any]) -> Launch:
        return self._launcher.prepare(grid, self._launcher.bind(arguments, keywords))

    def _arranged(self, arrange: Callable[[dict[str, Any]], dict[str, Any]]) -> Kernel[Parameters, Result]:
        """This kernel, traced on other arguments, from which `arrange` makes its own."""
        other = copy.copy(self)
        other._arrange = arrange
        return other

    def _trace(self, arguments: Callable[[], dict[str, Any]], grid: Sequence[int | None]) -> ir.Function:
        start = self._source.start
        with building(Builder(start.function, start, grid)) as current:
            if frontend.inline(self._source, self._arrange(arguments()), caller=False) is not None:
                raise CompileError("a launched kernel cannot return a value; store it in an array", start)
            return current.finish()


@overload
def jit(function: Callable[Parameters, Result]) -> Kernel[Parameters, Result]: ...
@overload
def jit(**hints: Any) -> Callable[[Callable[Parameters, Result]], Kernel[Parameters, Result]]: ...
def jit(function: Any = None, **hints: Any) -> Any:
    """Make a kernel. It is compiled at its first launch, once for each set of argument types and constants.

    The keywords that Triton's `jit` takes are accepted. Only `launch_metadata` has a use, in the profiler's hook.
    """
    if unknown := sorted(hints.keys() - _HINTS):
        raise CompileError(f"@jit has no option {unknown[0]!r}")
    make = functools.partial(Kernel, launch_metadata=hints.get("launch_metadata"))
    return make if function is None else make(function)


def trace(
    kernel: Kernel[..., None], arguments: Callable[[], dict[str, Any]], grid: Sequence[int | None]
) -> ir.Function:
    """A kernel's IR. `arguments` declares the parameters, and `grid` gives the sizes that never change."""
    return kernel._trace(arguments, grid)
