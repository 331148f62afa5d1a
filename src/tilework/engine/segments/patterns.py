"""What a segment is compiled for: which numbers about its inputs are fixed, and which are dimensions.

The numbers are the sizes of the inputs' axes, and the elements of those inputs that serve as sizes. Whoever made a
tensor hints at which of them vary. If a later run proves a hint wrong, the pattern is widened, and never narrowed.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.symbolic import MAX_DIMENSION, Size
from tilework.graph.builder import Tensor, from_sizes
from tilework.graph.nodes import Concat, Const, Node, Reshape, Sizes
from tilework.graph.shape_values import MAX_ELEMENTS, is_small
from tilework.importer.convert import Converter
from tilework.importer.element_types import from_array, type_of

Entry = int | str  # a fixed number, or the name of one that varies


class Slot(NamedTuple):
    tensor: str
    position: int
    is_element: bool = False  # and not an axis

    def __str__(self) -> str:
        return f"{self.tensor}[{self.position}]" if self.is_element else f"{self.tensor}.{self.position}"


Pattern = dict[Slot, Entry]


class Hint(NamedTuple):
    axes: tuple[Entry, ...]
    elements: tuple[Entry | None, ...] = ()  # of a small tensor of integers; None is one that only a run knows
    unrounded: bool = False  # it is float16 in the model, and passes between segments as float32

    @staticmethod
    def of(x: Tensor) -> "Hint":
        elements = _elements(x.node) if type_of(x) == dtypes.int64 and is_small(x.node) else []
        return Hint(tuple(map(_entry, x.shape)), tuple(None if size is None else _entry(size) for size in elements))

    @property
    def is_sizes(self) -> bool:
        return bool(self.elements) and None not in self.elements


def _entry(size: Size) -> Entry:
    return size if isinstance(size, int) else str(size)


def _elements(node: Node) -> list[Size | None]:
    while isinstance(node, Reshape):
        node = node.x
    match node:
        case Const(value) | Sizes(value):
            return list(value.ravel().tolist())
        case Concat(parts, 0) if not any(isinstance(part, Concat) for part in parts):
            return [size for part in parts for size in _elements(part)]
    return [None] * symbolic.evaluate(symbolic.product(node.shape), {}) if is_small(node) else []


@dataclass(frozen=True)
class Interest:
    """What matters about a site's inputs, beyond their types and ranks."""

    sizes: frozenset[str] = frozenset()  # tensors whose elements serve as sizes
    constants: frozenset[str] = frozenset()  # tensors whose elements are compiled in
    fixed: frozenset[Slot] = frozenset()


class Sighting:
    """The inputs of one visit to a site. Sightings with one `signature` can share a plan, whatever their `numbers`."""

    def __init__(self, values: Mapping[str, Any], interest: Interest) -> None:
        self.types = {name: (x.dtype, x.ndim) for name, x in values.items() if isinstance(x, np.ndarray)}
        self.opaque = [name for name in values if name not in self.types]
        self.numbers: dict[Slot, int] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._forms: dict[str, np.ndarray] = {}  # 1 for a size, -2 for a negative one, or else the element itself
        for name in self.types:
            x = values[name]
            is_sizes = name in interest.sizes and dtypes.is_integer(x.dtype) and x.size <= MAX_ELEMENTS
            if name in interest.constants or (name in interest.sizes and not is_sizes):
                self._constants[name] = x.copy()
            elif is_sizes:
                forms = [self._element(Slot(name, at, True), n) for at, n in enumerate(x.ravel().tolist())]
                self._forms[name] = np.array(forms, object).reshape(x.shape)
            else:
                self.numbers.update((Slot(name, axis), size) for axis, size in enumerate(x.shape))
        self._fixed = {slot: number for slot, number in self.numbers.items() if slot in interest.fixed}
        self.signature: Hashable = (
            tuple((name, dtype.name, rank) for name, (dtype, rank) in self.types.items()),
            tuple((name, x.shape, x.tobytes()) for name, x in self._constants.items()),
            tuple((name, x.shape, tuple(x.flat)) for name, x in self._forms.items()),
            tuple(self._fixed.items()),
        )

    def _element(self, slot: Slot, number: int) -> int:
        """Dimensions are never negative, and -1 and huge numbers mean something else to most operators."""
        if number == -1 or abs(number) >= MAX_DIMENSION:
            return number
        self.numbers[slot] = number if number >= 0 else -2 - number
        return 1 if number >= 0 else -2

    def first_pattern(self, hints: Mapping[str, Hint]) -> Pattern:
        """With no hint, an axis is fixed and an element varies."""
        pattern: Pattern = {}
        for slot, number in self.numbers.items():
            hint = hints.get(slot.tensor, Hint(()))
            entries = hint.elements if slot.is_element else hint.axes
            entry = entries[slot.position] if slot.position < len(entries) else None
            if entry is None:
                entry = str(slot) if slot.is_element else number
            elif slot.is_element and isinstance(entry, str) and self._forms[slot.tensor].flat[slot.position] < 0:
                entry = str(slot)
            pattern[slot] = number if isinstance(entry, int) or slot in self._fixed else entry
        return pattern

    def widened(self, pattern: Pattern) -> tuple[Pattern, dict[str, int]]:
        """The narrowest pattern that covers `pattern` and this sighting, and its dimensions here."""
        names: dict[tuple[Entry, int], str] = {}
        dimensions: dict[str, int] = {}
        result: Pattern = {}
        for slot, entry in pattern.items():
            number = self.numbers[slot]
            if entry != number and (entry, number) not in names:
                name = entry if isinstance(entry, str) and entry not in dimensions else str(slot)
                while name in dimensions or (name != entry and name in pattern.values()):
                    name += "'"
                names[entry, number], dimensions[name] = name, number
            result[slot] = names.get((entry, number), number)
        return result, dimensions

    def declare(self, converter: Converter, pattern: Pattern, fixed: Mapping[str, int]) -> None:
        def size(slot: Slot) -> Size:
            entry = pattern[slot]
            return entry if isinstance(entry, int) else fixed[entry] if entry in fixed else symbolic.symbol(entry)

        for name, (dtype, rank) in self.types.items():
            if name in self._constants:
                converter.values[name] = from_array(self._constants[name])
            elif name in self._forms:
                slots = [(Slot(name, at, True), form) for at, form in enumerate(self._forms[name].flat)]
                sizes = [
                    form if slot not in pattern else size(slot) if form > 0 else -2 - size(slot) for slot, form in slots
                ]
                converter.values[name] = from_sizes(sizes).reshape(self._forms[name].shape).cast(dtype)
            else:
                converter.declare(name, dtype, tuple(size(Slot(name, axis)) for axis in range(rank)))
