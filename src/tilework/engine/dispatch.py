"""Takes a request to the plan that serves its shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tilework.core.errors import InputError, ModelError
from tilework.core.forks import Lock
from tilework.engine.contexts import Trimmer
from tilework.engine.feeds import UnknownInput, ordered_arrays
from tilework.engine.signature import TensorInfo, bind_dimensions
from tilework.engine.variants import REMEMBERED_SHAPES, Bindable, Dimensions, Variants
from tilework.runtime.backend import Backend


class Runnable(Bindable, Protocol):
    """One plan, or a program of them."""

    @property
    def inputs(self) -> Sequence[TensorInfo]: ...

    @property
    def outputs(self) -> Sequence[TensorInfo]: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def largest_arena(self) -> int: ...

    def run(self, bound: Any, inputs: Sequence[Any]) -> list[Any]: ...


class Dispatcher:
    """It holds all of a model's memory.

    `overriding` gives the dispatcher of the same model with some initializers as inputs, or None if it has no such.
    """

    def __init__(
        self,
        backend: Backend,
        trimmer: Trimmer,
        build: Callable[[Dimensions, Dimensions], Runnable],
        overriding: Callable[[frozenset[str]], "Dispatcher | None"] | None = None,
    ) -> None:
        self._resident, self._overriding, self._building = backend.resident, overriding, Lock()
        self._bindings: dict[tuple[Any, ...], tuple[Runnable, Any]] = {}
        self._count_request = trimmer.count_request
        self.variants = Variants(build, self._bindings.clear)
        self.general = self.variants.general()
        self.inputs, self.outputs = tuple(self.general.inputs), tuple(self.general.outputs)

    def accept(self, feeds: Mapping[str, Any]) -> tuple["Dispatcher", list[Any]]:
        """The dispatcher that takes these feeds, and the arrays for its `run`."""
        try:
            return self, ordered_arrays(self.inputs, feeds, self._resident)
        except UnknownInput:
            others = frozenset(feeds).difference(info.name for info in self.inputs)
            if not (self._overriding and (dispatcher := self._overriding(others))):
                raise
        return dispatcher.accept(feeds)

    def run(self, arrays: Sequence[Any]) -> dict[str, Any]:
        self._count_request()
        shapes = tuple([getattr(x, "shape", None) for x in arrays])
        executable, binding = self._bindings.get(shapes) or self._bind(shapes)
        return {info.name: x for info, x in zip(self.outputs, executable.run(binding, arrays), strict=True)}

    def _bind(self, shapes: tuple[Any, ...]) -> tuple[Runnable, Any]:
        dimensions = bind_dimensions(self.inputs, shapes)
        try:
            with self._building:  # so that threads that need the same new plan make it once
                bound = self.variants.bind(dimensions)
        except ModelError as error:
            pairs = zip(self.inputs, shapes, strict=True)
            given = ", ".join(f"{info.name!r} of shape {shape}" for info, shape in pairs)
            raise InputError(f"the model cannot take {given}: {error}") from None
        if len(self._bindings) >= REMEMBERED_SHAPES:
            self._bindings.clear()
        self._bindings[shapes] = bound
        return bound
