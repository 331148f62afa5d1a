"""The tables of ONNX operators: those that are compiled, and those that run on the host.

An operator is a function. It takes the node's inputs by position, with None for one left out, and its attributes
by name, so an attribute that it does not name is reported and never ignored. A parameter that was an attribute in
early opsets and is an input now serves as both. It may also ask for any of `CONTEXT`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import onnx

from tilework.core import dtypes
from tilework.core.errors import ModelError
from tilework.graph.builder import Tensor
from tilework.graph.nodes import require
from tilework.importer.element_types import Carried, as_result, is_unrounded, narrowed, widened

MICROSOFT = "com.microsoft"
# The node's opset, its number of outputs, and two uint64 for random numbers: some entropy, and the run's number.
CONTEXT = ("opset", "outputs", "draw")
_ATTRIBUTE_TYPES: dict[Any, int] = {
    int: onnx.AttributeProto.INT,
    float: onnx.AttributeProto.FLOAT,
    str: onnx.AttributeProto.STRING,
    Sequence[int]: onnx.AttributeProto.INTS,
    Sequence[float]: onnx.AttributeProto.FLOATS,
}

Function: TypeAlias = Callable[..., Any]
Definition = TypeVar("Definition", bound=Function)


class Tensors(tuple[Tensor, ...]):
    """A sequence whose length is known at compile time."""


Value: TypeAlias = Tensor | Tensors


class Operator:
    def __init__(
        self,
        define: Function,
        widens: bool = False,
        forwards_to: Function | None = None,
        typed_by: int | None = None,
        *,
        narrows: bool = False,
    ) -> None:
        """One that `narrows` is given true float16, as a user's kernel expects. `operator` explains the rest."""
        self.define, self.widens, self.narrows, self.typed_by = define, widens, narrows, typed_by
        self.signature = inspect.signature(define)
        self.context = [name for name in CONTEXT if name in self.signature.parameters]
        self.attributes = {name: each for name, each in self.signature.parameters.items() if name not in CONTEXT}
        if forwards_to:
            forwarded = inspect.signature(forwards_to).parameters.items()
            self.attributes |= {name: each for name, each in forwarded if each.kind == each.KEYWORD_ONLY}

    def attribute_type(self, name: str) -> int | None:
        """The type that a parameter's annotation asks for, if it is a plain one."""
        annotation = self.attributes[name].annotation
        return next((kind for plain, kind in _ATTRIBUTE_TYPES.items() if annotation in (plain, plain | None)), None)

    def check(self, inputs: Sequence[object], attributes: Sequence[str]) -> None:
        """Find what is wrong with a node without knowing its operands."""
        for name in attributes:
            require(name in self.attributes, f"the attribute {name!r} is not supported")
        try:
            bound = self.signature.bind(*inputs, **dict.fromkeys([*attributes, *self.context], ""))
        except TypeError as error:
            raise ModelError(f"its inputs and attributes do not fit the operator: {error}") from None
        for name, value in bound.arguments.items():
            parameter = self.signature.parameters[name]
            optional = parameter.default is None or "None" in str(parameter.annotation)
            require(value is not None or optional, f"the input {name!r} is missing")

    def apply(
        self, inputs: Sequence[Value | None], keywords: Mapping[str, Any], schema: onnx.defs.OpSchema | None
    ) -> list[Value | None]:
        """Build the node's results. One whose type is a carried input's is carried as that type too."""
        operands = self._operands(inputs)
        result = self.define(*operands, **keywords)
        results: list[Value | None] = [result] if isinstance(result, Tensor | Tensors) else list(result)
        for at, x in reversed(list(enumerate(operands))):
            if isinstance(x, Carried):
                require(x.declared != dtypes.string or _takes_strings(schema, at), "it does not take strings")
                for number, y in enumerate(results):
                    if type(y) is Tensor and y.dtype == x.dtype and self._share_type(schema, at, number):
                        results[number] = as_result(y, x.declared)
        return results

    def _operands(self, inputs: Sequence[Value | None]) -> list[Value | None]:
        """The inputs with every float16 in one form: all true float16, or all carried in float32."""
        tensors = [x for each in inputs for x in (each if isinstance(each, Tensors) else [each])]
        form = widened if not self.narrows and (self.widens or any(map(is_unrounded, tensors))) else narrowed
        return [Tensors(map(form, x)) if isinstance(x, Tensors) else None if x is None else form(x) for x in inputs]

    def _share_type(self, schema: onnx.defs.OpSchema | None, operand: int, result: int) -> bool:
        if schema is None:
            return self.typed_by is None or (operand, result) == (self.typed_by, 0)
        return _formal(schema.inputs, operand).type_str == _formal(schema.outputs, result).type_str


def _formal(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], at: int) -> onnx.defs.OpSchema.FormalParameter:
    return parameters[min(at, len(parameters) - 1)]


def _takes_strings(schema: onnx.defs.OpSchema | None, operand: int) -> bool:
    return schema is not None and "tensor(string)" in _formal(schema.inputs, operand).types


@functools.cache
def find_schema(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


OPERATORS: dict[tuple[str, str], Operator] = {}
HOST_OPERATORS: dict[tuple[str, str], Operator] = {}
VARYING_AXES: dict[tuple[str, str], tuple[int, ...]] = {}


def operator(
    *names: str,
    domain: str = "",
    widens: bool = False,
    forwards_to: Function | None = None,
    typed_by: int | None = None,
) -> Callable[[Definition], Definition]:
    """Register a definition. One that `widens` is given float16 as float32, which any that does arithmetic needs.

    The others only move or compare elements. They are given true float16 where no input is unrounded, so that tables
    stay small.

    One that `forwards_to` another function takes that function's attributes too, as keyword arguments.
    Where onnx has no schema, an operator gives floats of the type that it takes. If it may take two types, `typed_by`
    is the input whose type its first output has.
    """

    def register(define: Definition) -> Definition:
        OPERATORS.update({(domain, name): Operator(define, widens, forwards_to, typed_by) for name in names})
        return define

    return register


def host_operator(*names: str, varying: tuple[int, ...] = ()) -> Callable[[Definition], Definition]:
    """Register a definition over arrays, lists for sequences and None for an empty optional. It gives one output, or a
    tuple of them. The sizes of their `varying` axes depend on data.
    """

    def register(define: Definition) -> Definition:
        HOST_OPERATORS.update({("", name): Operator(define) for name in names})
        VARYING_AXES.update({("", name): varying for name in names})
        return define

    return register


def supported(name: str, value: object, *choices: object) -> None:
    require(value in choices, f"{name}={value!r} is not supported")
