"""A compiled model, as its user holds it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilework.core.errors import InputError, ModelError
from tilework.engine.executable import BoundShapes, Executable
from tilework.engine.signature import TensorInfo, bind_dimensions, ordered_arrays

_REMEMBERED_SHAPES = 1024
_REMEMBERED_VARIANTS = 8


class Model:
    """Made by `tilework.compile`. `inputs` and `outputs` give each tensor's `name`, `dtype` and `shape`."""

    def __init__(self, executable: Executable, specialise: Callable[[dict[str, int]], Executable]) -> None:
        self.inputs, self.outputs = (
            tuple(TensorInfo(name, np.dtype(dtype), tuple(shape)) for name, dtype, shape in declarations)
            for declarations in (executable.plan.inputs, executable.plan.outputs)
        )
        self._executable, self._specialise = executable, specialise
        self._bindings: dict[tuple[tuple[int, ...], ...], tuple[Executable, BoundShapes]] = {}
        self._variants: dict[tuple[tuple[str, int], ...], Executable] = {}

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run on arrays given by input name. The results are new arrays, by name, in the model's order."""
        arrays = ordered_arrays(self.inputs, feeds, self._executable.backend.resident)
        shapes = tuple([x.shape for x in arrays])
        executable, binding = self._bindings.get(shapes) or self._bind(shapes)
        return {info.name: x for info, x in zip(self.outputs, executable.run(binding, arrays), strict=True)}

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in side) for side in (self.inputs, self.outputs))
        return f"<tilework.Model ({inputs}) -> ({outputs})>"

    def _bind(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[Executable, BoundShapes]:
        """Sizes that break an assumption get a plan of their own. Usually a 0 or a 1 is to blame."""
        dimensions = bind_dimensions(self.inputs, shapes)
        for fixed in ({}, {name: size for name, size in dimensions.items() if size <= 1}, dimensions):
            try:
                executable = self._variant(fixed) if fixed else self._executable
            except ModelError as error:
                given = ", ".join(
                    f"{info.name!r} of shape {shape}" for info, shape in zip(self.inputs, shapes, strict=True)
                )
                raise InputError(f"the model cannot take {given}: {error}") from None
            if binding := executable.bind(dimensions):
                if len(self._bindings) >= _REMEMBERED_SHAPES:
                    self._bindings = {}
                self._bindings[shapes] = executable, binding
                return executable, binding
        raise AssertionError("a plan with every dimension fixed assumes nothing")

    def _variant(self, fixed: dict[str, int]) -> Executable:
        key = tuple(fixed.items())
        if (executable := self._variants.get(key)) is None:
            if len(self._variants) >= _REMEMBERED_VARIANTS:
                self._variants, self._bindings = {}, {}
            executable = self._variants[key] = self._specialise(fixed)
        return executable
