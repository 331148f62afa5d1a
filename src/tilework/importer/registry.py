"""The table of ONNX operators, and what their definitions share.

An operator is a function. It takes the node's inputs by position, with None for one left out, and its attributes
by name, so an attribute that it does not name is reported and never ignored. A parameter that was an attribute in
early opsets and is an input now serves as both. It may also ask for `opset`, and for `outputs`, their number.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from tilework.core import dtypes
from tilework.core.errors import ModelError
from tilework.core.symbolic import Size
from tilework.graph.builder import Tensor
from tilework.graph.graph import operands_first
from tilework.graph.nodes import Input, require
from tilework.graph.shape_values import resolve

MICROSOFT = "com.microsoft"

Integers: TypeAlias = Tensor | Sequence[Size]  # an input, or the attribute that it replaced
Function: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
Definition = TypeVar("Definition", bound=Function)


class Operator:
    def __init__(self, define: Function, widens: bool, forwards_to: Function | None) -> None:
        self.define = define
        self.widens = widens
        self.signature = inspect.signature(define)
        self.attributes = set(self.signature.parameters) - {"opset", "outputs"}
        if forwards_to:
            forwarded = inspect.signature(forwards_to).parameters.values()
            self.attributes |= {each.name for each in forwarded if each.kind == each.KEYWORD_ONLY}

    def check(self, inputs: Sequence[object], attributes: Sequence[str]) -> None:
        """Find what is wrong with a node without knowing its operands."""
        for name in attributes:
            require(name in self.attributes, f"the attribute {name!r} is not supported")
        try:
            bound = self.signature.bind(*inputs, **dict.fromkeys(attributes, ""), **self._context(0, 0))
        except TypeError as error:
            raise ModelError(f"its inputs and attributes do not fit the operator: {error}") from None
        for name, value in bound.arguments.items():
            optional = self.signature.parameters[name].default is None
            require(value is not None or optional, f"the input {name!r} is missing")

    def apply(self, inputs: list[Tensor | None], attributes: dict[str, Any], opset: int, outputs: int) -> list[Tensor]:
        narrow = self.widens and inputs[0] is not None and inputs[0].dtype == dtypes.float16
        if self.widens:
            inputs = [x.cast(dtypes.float32) if x and x.dtype == dtypes.float16 else x for x in inputs]
        result = self.define(*inputs, **attributes, **self._context(opset, outputs))
        results = [result] if isinstance(result, Tensor) else list(result)
        if narrow and results[0].dtype == dtypes.float32:
            results[0] = results[0].cast(dtypes.float16)
        return results

    def _context(self, opset: int, outputs: int) -> dict[str, int]:
        wanted = self.signature.parameters
        return {name: value for name, value in (("opset", opset), ("outputs", outputs)) if name in wanted}


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(
    *names: str, domain: str = "", widens: bool = False, forwards_to: Function | None = None
) -> Callable[[Definition], Definition]:
    """Register a definition. One that `widens` computes float16 in float32, and rounds its first output back.

    One that `forwards_to` another function takes that function's attributes too, as keyword arguments.
    """

    def register(define: Definition) -> Definition:
        OPERATORS.update({(domain, name): Operator(define, widens, forwards_to) for name in names})
        return define

    return register


def sizes(value: Integers, what: str) -> list[Size]:
    """Integers that may depend on the named dimensions, but not on data."""
    if not isinstance(value, Tensor):
        return list(value)
    if value.value is not None and dtypes.is_integer(value.dtype):
        return list(value.value.ravel().tolist())
    found = resolve(value.node)
    if found is not None:
        return found
    if any(isinstance(node, Input) for node in operands_first([value.node])):
        raise ModelError(f"data-dependent shape: the value of its {what} is known only at run time")
    raise ModelError(f"the value of its {what} is too intricate a function of the dimensions; fix them with shapes=")


def integers(value: Integers, what: str) -> list[int]:
    found = sizes(value, what)
    static = [size for size in found if isinstance(size, int)]
    require(len(static) == len(found), f"its {what} must be constant, not {found}")
    return static


def supported(name: str, value: object, *choices: object) -> None:
    require(value in choices, f"{name}={value!r} is not supported")
