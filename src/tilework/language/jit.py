"""`@jit`: a Python function as a kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from tilework.core.errors import CompileError
from tilework.language import frontend
from tilework.language.context import builder, building, is_building
from tilework.language.launch import Launcher
from tilework.language.source import Source
from tilework.tile import ir
from tilework.tile.builder import Builder

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Kernel(Generic[Parameters, Result]):
    """Launch it with `kernel[grid](...)`, or call it from another kernel, which inlines it."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        if not inspect.isfunction(function):
            raise CompileError(f"@jit takes a function, not {function!r}")
        functools.update_wrapper(self, function)
        self._source = Source(function)
        self._signature = inspect.signature(function)
        self._launcher = Launcher(function, self._trace, self._source)

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        if is_building():
            raise CompileError("a kernel cannot launch another; call it with no grid")
        return functools.partial(self._launcher.launch, grid)

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        builder()
        bound = self._signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        result: Result = frontend.inline(self._source, bound.arguments)
        return result

    def __repr__(self) -> str:
        return f"<kernel {self._source.start.function}>"

    def _trace(self, arguments: Callable[[], dict[str, Any]], grid: Sequence[int | None]) -> ir.Function:
        start = self._source.start
        with building(Builder(start.function, start, grid)) as current:
            if frontend.inline(self._source, arguments(), caller=False) is not None:
                raise CompileError("a launched kernel cannot return a value; store it in an array", start)
            return current.finish()


def jit(function: Callable[Parameters, Result]) -> Kernel[Parameters, Result]:
    """Make a kernel. It is compiled at its first launch, once for each set of argument types and constants."""
    return Kernel(function)


def trace(
    kernel: Kernel[..., None], arguments: Callable[[], dict[str, Any]], grid: Sequence[int | None]
) -> ir.Function:
    """A kernel's IR. `arguments` declares the parameters, and `grid` gives the sizes that never change."""
    return kernel._trace(arguments, grid)
