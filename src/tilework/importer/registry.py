"""The registry of ONNX operators: those that are compiled, and those that run on the host.

An operator's definition is a function. It takes the node's inputs by position, with None for one left out, and its
attributes by name, so an attribute that it does not name is reported and never ignored. A parameter that was an
attribute in early opsets and is an input now serves as both. It may also take any of the parameters in `CONTEXT`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import onnx

from tilework.core import dtypes
from tilework.core.errors import ModelError, require
from tilework.executor.host import registry as host
from tilework.executor.host.operators import DEFINITIONS, DOMAINS, FORWARDED, HELPERS
from tilework.graph.builder import Tensor
from tilework.importer.element_types import CarriedTensor, as_result, is_unrounded, narrowed, widened

MICROSOFT, ML = host.MICROSOFT, host.ML
# Keyword parameters that the importer fills in: the node's opset, its number of outputs, and the random seed, which is
# two uint64: some entropy, and the run's number. A plan fills in a host operator's `memo`.
CONTEXT = ("opset", "outputs", "random_seed", "memo")
_ATTRIBUTE_TYPES: dict[Any, int] = {
    int: onnx.AttributeProto.INT,
    float: onnx.AttributeProto.FLOAT,
    str: onnx.AttributeProto.STRING,
    Sequence[int]: onnx.AttributeProto.INTS,
    Sequence[float]: onnx.AttributeProto.FLOATS,
    Sequence[str]: onnx.AttributeProto.STRINGS,
}

Function: TypeAlias = Callable[..., Any]
Definition = TypeVar("Definition", bound=Function)


class TensorSequence(tuple[Tensor, ...]):
    """An ONNX sequence whose length is known at compile time."""


Value: TypeAlias = Tensor | TensorSequence


class Operator:
    """An operator's definition, with what its Python signature says about inputs and attributes.

    With `narrows`, it is always given true float16, as a user's kernel expects. `operator` explains the other
    arguments.
    """

    def __init__(
        self,
        define: Function,
        widens: bool = False,
        forwards_to: Function | None = None,
        typed_by: int | None = None,
        *,
        narrows: bool = False,
    ) -> None:
        self.define, self.widens, self.narrows, self.typed_by = define, widens, narrows, typed_by
        self.signature = inspect.signature(define)
        self.context = [name for name in CONTEXT if name in self.signature.parameters]
        self.attributes = {name: each for name, each in self.signature.parameters.items() if name not in CONTEXT}
        if forwards_to:
            forwarded = inspect.signature(forwards_to).parameters.items()
            self.attributes |= {name: each for name, each in forwarded if each.kind == each.KEYWORD_ONLY}

    def attribute_type(self, name: str) -> int | None:
        """The `AttributeProto` type that a parameter's annotation asks for, or None if it is not a simple one."""
        annotation = self.attributes[name].annotation
        return next((kind for plain, kind in _ATTRIBUTE_TYPES.items() if annotation in (plain, plain | None)), None)

    def check(self, inputs: Sequence[object], attributes: Sequence[str]) -> None:
        """Raise `ModelError` if a node's inputs and attribute names do not fit the definition's signature."""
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
        """Call the definition.

        A result that shares its type with a `CarriedTensor` input is carried as that type too.
        """
        operands = self._operands(inputs)
        result = self.define(*operands, **keywords)
        results: list[Value | None] = [result] if isinstance(result, Tensor | TensorSequence) else list(result)
        for at, x in reversed(list(enumerate(operands))):
            if isinstance(x, CarriedTensor):
                require(x.declared != dtypes.string or _takes_strings(schema, at), "it does not take strings")
                for number, y in enumerate(results):
                    if type(y) is Tensor and y.dtype == x.dtype and self._share_type(schema, at, number):
                        results[number] = as_result(y, x.declared)
        return results

    def _operands(self, inputs: Sequence[Value | None]) -> list[Value | None]:
        """Give all float16 inputs one representation: true float16, or carried in float32."""
        tensors = [x for each in inputs for x in (each if isinstance(each, TensorSequence) else [each])]
        represent = widened if not self.narrows and (self.widens or any(map(is_unrounded, tensors))) else narrowed
        return [
            TensorSequence(map(represent, x)) if isinstance(x, TensorSequence) else None if x is None else represent(x)
            for x in inputs
        ]

    def _share_type(self, schema: onnx.defs.OpSchema | None, operand: int, result: int) -> bool:
        """Whether the operand and the result at these positions must have the same element type."""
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
HOST_OPERATORS = {
    (DOMAINS[name], name): Operator(define, forwards_to=FORWARDED[name])
    for name, define in DEFINITIONS.items()
    if name not in HELPERS
}


def operator(
    *names: str,
    domain: str = "",
    widens: bool = False,
    forwards_to: Function | None = None,
    typed_by: int | None = None,
) -> Callable[[Definition], Definition]:
    """Register a function as the definition of the named ONNX operators.

    With `widens`, it is given float16 as float32, which any operator that does arithmetic needs. Those that only move
    or compare elements are given true float16 unless an input is unrounded, so that tables stay small.

    With `forwards_to`, it also takes the attributes of that other function, as keyword arguments.

    `typed_by` is for an operator that has no schema in onnx, whose float results are assumed to have the type of its
    inputs. If the inputs may have two types, it is the position of the one whose type the first output has.
    """

    def register(define: Definition) -> Definition:
        OPERATORS.update({(domain, name): Operator(define, widens, forwards_to, typed_by) for name in names})
        return define

    return register
