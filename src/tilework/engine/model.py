"""A compiled model, as its user holds it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tilework.core.errors import InputError, ModelError
from tilework.engine.signature import TensorInfo, bind_dimensions, ordered_arrays
from tilework.engine.variants import REMEMBERED_SHAPES, Bindable, Dimensions, Variants
from tilework.runtime.backend import Backend


class Runnable(Bindable, Protocol):
    """One plan, or a program of them."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def largest_arena(self) -> int: ...

    def run(self, bound: Any, inputs: Sequence[Any]) -> list[Any]: ...


class Model:
    """Made by `tilework.compile`. `inputs` and `outputs` give each tensor's `name`, `dtype` and `shape`."""

    def __init__(
        self,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        backend: Backend,
        build: Callable[[Dimensions, Dimensions], Runnable],
    ) -> None:
        self.inputs, self.outputs, self._backend = tuple(inputs), tuple(outputs), backend
        self._bindings: dict[tuple[Any, ...], tuple[Runnable, Any]] = {}
        self._variants = Variants(build, self._bindings.clear)
        self._executable = self._variants.general()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run on arrays given by input name. The results are new arrays, by name, in the model's order.

        A sequence is a list of arrays, and an empty optional is None.
        """
        arrays = ordered_arrays(self.inputs, feeds, self._backend.resident)
        shapes = tuple([getattr(x, "shape", None) for x in arrays])
        executable, binding = self._bindings.get(shapes) or self._bind(shapes)
        return {info.name: x for info, x in zip(self.outputs, executable.run(binding, arrays), strict=True)}

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in side) for side in (self.inputs, self.outputs))
        return f"<tilework.Model ({inputs}) -> ({outputs})>"

    def _bind(self, shapes: tuple[Any, ...]) -> tuple[Runnable, Any]:
        try:
            bound = self._variants.bind(bind_dimensions(self.inputs, shapes))
        except ModelError as error:
            pairs = zip(self.inputs, shapes, strict=True)
            given = ", ".join(f"{info.name!r} of shape {shape}" for info, shape in pairs)
            raise InputError(f"the model cannot take {given}: {error}") from None
        if len(self._bindings) >= REMEMBERED_SHAPES:
            self._bindings.clear()
        self._bindings[shapes] = bound
        return bound
