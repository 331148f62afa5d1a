"""What the importer knows of a value as it passes from one graph to the next."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from tilework.core import dtypes, symbolic
from tilework.core.dtypes import DType
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor
from tilework.graph.nodes import Concat, Const, Node, Reshape, Sizes
from tilework.graph.regions import Variable
from tilework.graph.shape_values import is_small, sizes_node
from tilework.importer.element_types import CarriedTensor, type_of


class Prediction(NamedTuple):
    """The likely element type and rank of a host value, or of a sequence's tensors. A run checks them."""

    dtype: DType | None = None
    rank: int | None = None
    is_never_tensor: bool = False  # this one is certain: it is a sequence, a map, or an empty optional

    def merged(self, other: Prediction) -> Prediction:
        """The prediction for a value that may be either. This one's fields stand, where it has them."""
        return Prediction(
            other.dtype if self.dtype is None else self.dtype,
            other.rank if self.rank is None else self.rank,
            self.is_never_tensor and other.is_never_tensor,
        )


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in a variable."""

    variable: Variable
    is_unrounded: bool = False  # it is float16 in the model, and its variable is float32
    elements: tuple[Size | None, ...] = ()  # of a small int64 tensor; None is one that only a run knows


@dataclass(frozen=True, eq=False)
class Boxed:
    """A host value in a variable."""

    variable: Variable
    prediction: Prediction


@dataclass(frozen=True, eq=False)
class Known:
    """A tensor whose elements are constants or symbolic sizes. Each graph that reads it makes it anew."""

    elements: np.ndarray  # an object array of sizes, or constants in the carrier type
    dtype: DType  # in the model

    @staticmethod
    def of(x: Tensor) -> Known | None:
        return Known(x.node.value, type_of(x)) if isinstance(x.node, Const | Sizes) else None

    def tensor(self, fixed: dict[str, int]) -> Tensor:
        """Make its node, with numbers in the place of the `fixed` symbols."""
        if self.elements.dtype == object:
            sizes = np.array([symbolic.substitute(size, fixed) for size in self.elements.flat], object)
            return Tensor(sizes_node(sizes.reshape(self.elements.shape))).cast(self.dtype)
        x = Tensor(Const(self.elements))
        return x if x.dtype == self.dtype else CarriedTensor(x, self.dtype)

    @property
    def only_element(self) -> Size | None:
        """The element of a tensor of one integer or bool."""
        if self.elements.size != 1 or self.dtype.kind not in "biu":
            return None
        element = self.elements.item()
        return element if isinstance(element, symbolic.Symbolic) else int(element)


# A tuple is a sequence whose length is known.
Entry: TypeAlias = Stored | Boxed | Known | tuple["Entry", ...]


def prediction_of(entry: Entry) -> Prediction:
    """A tensor's element type in the model and its rank, or the prediction for any other value."""
    match entry:
        case Stored(variable, is_unrounded):
            return Prediction(dtypes.float16 if is_unrounded else variable.dtype, len(variable.shape))
        case Known(elements, dtype):
            return Prediction(dtype, elements.ndim)
        case Boxed(_, prediction):
            return prediction
    return (prediction_of(entry[0]) if entry else Prediction())._replace(is_never_tensor=True)


def tensor_type(entry: Entry) -> tuple[DType, int] | None:
    """A tensor's element type in the model and its rank, or None for any other value."""
    dtype, rank, _ = prediction_of(entry)
    return (dtype, rank) if isinstance(entry, Stored | Known) and dtype is not None and rank is not None else None


def shape_of(entry: Entry) -> symbolic.Shape:
    return (
        entry.elements.shape if isinstance(entry, Known) else entry.variable.shape if isinstance(entry, Stored) else ()
    )


def symbols_in(entry: Entry) -> set[str]:
    """The symbols that what is known of a value depends on."""
    match entry:
        case tuple():
            return set().union(*map(symbols_in, entry))
        case Stored(variable, _, elements):
            sizes = [*variable.shape, *(size for size in elements if size is not None)]
        case Known(array) if array.dtype == object:
            sizes = list(array.flat)
        case _:
            sizes = []
    return set().union(*map(symbolic.symbols, sizes))


def description(entry: Entry) -> object:
    """All that is known of a value, in a form whose `repr` is the same in every process."""
    match entry:
        case Stored(variable, is_unrounded, elements):
            return str(variable.dtype), variable.shape, is_unrounded, elements
        case Known(array, dtype):
            content = array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()
            return dtype.name, array.shape, content
        case Boxed(_, prediction):
            return prediction
    return list(map(description, entry))


def known_elements(x: Tensor) -> tuple[Size | None, ...]:
    """The elements of a small int64 tensor as sizes, with None for each that depends on data. Empty for any other."""
    return tuple(_elements(x.node)) if type_of(x) == dtypes.int64 and is_small(x.node) else ()


def _elements(node: Node) -> list[Size | None]:
    while isinstance(node, Reshape):
        node = node.x
    match node:
        case Const(value) | Sizes(value):
            return list(value.ravel().tolist())
        case Concat(parts, 0) if not any(isinstance(part, Concat) for part in parts):
            return [size for part in parts for size in _elements(part)]
    return [None] * symbolic.evaluate(symbolic.product(node.shape), {}) if is_small(node) else []
