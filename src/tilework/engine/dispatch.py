"""Takes a request to the plan that serves its shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tilework.core.errors import InputError, ModelError
from tilework.core.forks import Lock
from tilework.engine.contexts import Trimmer
from tilework.engine.executable import Executable
from tilework.engine.feeds import UnknownInput, ordered_arrays
from tilework.engine.signature import Shapes, TensorInfo, bind_dimensions, disagreement, redeclared
from tilework.engine.variants import REMEMBERED_SHAPES, Bindable, Dimensions, Variants
from tilework.runtime.backend import Backend

_REMEMBERED_DECLARATIONS = 4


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


Build = Callable[[Dimensions, Dimensions], Runnable]  # as `Variants` takes it


class Dispatcher:
    """It holds all of a model's memory.

    `redeclaring` builds the same model with other declarations of its inputs, which must serve the given sizes.
    `overriding` gives the dispatcher of the same model with some initializers as inputs, or None if it has no such.
    """

    def __init__(
        self,
        backend: Backend,
        trimmer: Trimmer,
        build: Build,
        redeclaring: Callable[[Sequence[TensorInfo], Dimensions], Build],
        overriding: Callable[[frozenset[str]], "Dispatcher | None"] | None = None,
    ) -> None:
        self._resident, self._overriding, self._building = backend.resident, overriding, Lock()
        self._bindings: dict[tuple[Any, ...], tuple[Runnable, Any]] = {}
        self._count_request = trimmer.count_request
        self._redeclaring = redeclaring
        self._redeclared: dict[tuple[TensorInfo, ...], Variants[Runnable]] = {}
        self._needless_axes: set[Shapes] = set()  # shapes given to the scalars, which the graph takes only as scalars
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
        try:
            with self._building:  # so that threads that need the same new plan make it once
                bound = self._find_plan(shapes)
        except ModelError as error:
            pairs = zip(self.inputs, shapes, strict=True)
            given = ", ".join(f"{info.name!r} of shape {shape}" for info, shape in pairs)
            hint = f"\nhint: {difference}" if (difference := disagreement(self.inputs, shapes)) else ""
            raise InputError(f"the model cannot take {given}: {error}{hint}") from None
        if len(self._bindings) >= REMEMBERED_SHAPES:
            self._bindings.clear()
        self._bindings[shapes] = bound
        return bound

    def _find_plan(self, shapes: Shapes) -> tuple[Runnable, Any]:
        dimensions = bind_dimensions(self.inputs, shapes)
        # Segments are fitted to the values that they meet, so only a single plan relies on the declarations.
        if not isinstance(self.general, Executable) or not disagreement(self.inputs, shapes):
            return self.variants.bind(dimensions)
        pairs = list(zip(self.inputs, shapes, strict=True))
        scalar_shapes = tuple(shape for info, shape in pairs if info.shape == ())
        if scalar_shapes not in self._needless_axes:
            try:
                return self._bind_redeclared(shapes)
            except ModelError:
                if not any(scalar_shapes):
                    raise
        found = self._find_plan(tuple(() if info.shape == () else shape for info, shape in pairs))
        self._needless_axes.add(scalar_shapes)
        return found

    def _bind_redeclared(self, shapes: Shapes) -> tuple[Runnable, Any]:
        """Bind shapes that disagree with the declared ones, to a plan whose declarations they fit."""
        inputs = next((each for each in self._redeclared if not disagreement(each, shapes)), None)
        if inputs is None:
            # Names that have been told apart stay apart, so that sizes which happen to be equal add no plans.
            latest = zip(self.inputs, next(reversed(self._redeclared), self.inputs), strict=True)
            inputs = redeclared([declared if declared.shape == () else last for declared, last in latest], shapes)
            variants = Variants(self._redeclaring(inputs, bind_dimensions(inputs, shapes)), self._bindings.clear)
            if len(self._redeclared) >= _REMEMBERED_DECLARATIONS:
                self._redeclared.clear()
                self._bindings.clear()
            self._redeclared[inputs] = variants
        return self._redeclared[inputs].bind(bind_dimensions(inputs, shapes))
