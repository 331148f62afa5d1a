"""A whole model: its declared inputs, and its import as one graph."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Literal, NamedTuple

import onnx

from tilework.core import symbolic
from tilework.core.dtypes import DType
from tilework.core.errors import InputError, ModelError
from tilework.graph.assumptions import collect_assumptions
from tilework.graph.builder import Tensor
from tilework.graph.graph import Graph
from tilework.graph.nodes import require
from tilework.importer.convert import Converter
from tilework.importer.element_types import element_type
from tilework.importer.loading import ModelFile, Source
from tilework.importer.scopes import Scope

UNNAMED = ("", "?", "*", "-1", "None")


class Declaration(NamedTuple):
    """The type of an input or output, or of a sequence's tensors. None stands for what the model leaves open."""

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    kind: Literal["tensor", "sequence"] = "tensor"
    optional: bool = False

    @property
    def is_plain(self) -> bool:
        return self.kind == "tensor" and not self.optional and self.shape is not None


class NeedsSegments(ModelError):
    """A valid model is not one graph: it has control flow, host operators, or sizes that depend on data."""

    def __init__(self, scope: Scope, inputs: list[Declaration]) -> None:
        super().__init__(f"{scope.file.label} is not one graph: part of it depends on what only a run knows")
        self.scope, self.inputs = scope, inputs


def import_model(
    source: Source,
    *,
    shapes: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    example: Mapping[str, int] | None = None,
    fed: Collection[str] = (),
    declared: Mapping[str, tuple[int | str, ...] | None] | None = None,
) -> Graph:
    """The graph that computes `outputs`, which are the model's own by default.

    `shapes` fixes named dimensions, and the graph's guesses about the others will hold for `example`. `fed` names
    initializers that are to be inputs instead. `declared` replaces the declared shapes of inputs.
    """
    file = ModelFile(source)
    file.feed(fed)
    scope = Scope(file, file.model.graph, [outputs] if isinstance(outputs, str) else outputs)
    inputs = _declare_inputs(scope, shapes or {}, declared or {})
    if not scope.outputs:
        raise InputError("outputs must name at least one tensor")
    for name in scope.outputs:
        if outputs is not None and not scope.defines(name):
            raise InputError(f"the model has no tensor named {name!r}")
        require(scope.defines(name), f"nothing in the model defines the tensor {name!r}")
    converter = Converter(scope)
    converter.problems.update(scope.problems())
    with collect_assumptions(example) as assumptions:
        for each in inputs:
            if each.is_plain and each.dtype is not None and each.shape is not None:
                sizes = (symbolic.symbol(size) if isinstance(size, str) else size for size in each.shape)
                converter.declare(each.name, each.dtype, tuple(sizes))
        converter.convert(scope.operations)
        results = {name: x for name in scope.outputs if isinstance(x := converter.value(name), Tensor)}
    converter.raise_problems()
    if len(converter.inputs) < len(inputs) or any(name not in results for name in scope.outputs):
        raise NeedsSegments(scope, inputs)
    return converter.graph(results, assumptions)


def declared_inputs(source: Source, shapes: Mapping[str, int], fed: Collection[str]) -> list[Declaration]:
    """The inputs that `import_model` would declare, without importing any node."""
    file = ModelFile(source)
    file.feed(fed)
    return _declare_inputs(Scope(file, file.model.graph), shapes, {})


def declaration(info: onnx.ValueInfoProto) -> Declaration:
    """An unnamed dimension is called after its tensor and axis."""
    optional = info.type.HasField("optional_type")
    outer = info.type.optional_type.elem_type if optional else info.type
    is_sequence = outer.HasField("sequence_type")
    inner = outer.sequence_type.elem_type if is_sequence else outer
    require(inner.WhichOneof("value") in ("tensor_type", None), "only tensors and sequences of them are supported")
    shape = tuple(_declared_size(dim, f"{info.name}.{axis}") for axis, dim in enumerate(inner.tensor_type.shape.dim))
    dtype = element_type(inner.tensor_type.elem_type) if inner.tensor_type.elem_type else None
    declared = shape if inner.tensor_type.HasField("shape") else None
    return Declaration(info.name, dtype, declared, "sequence" if is_sequence else "tensor", optional)


def _declared_size(dim: onnx.TensorShapeProto.Dimension, fallback: str) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return fallback if dim.dim_param in UNNAMED else str(dim.dim_param)


def _declare_inputs(
    scope: Scope, fixed: Mapping[str, int], replaced: Mapping[str, tuple[int | str, ...] | None]
) -> list[Declaration]:
    for name, size in fixed.items():
        if not isinstance(size, Integral) or not 0 <= size <= symbolic.MAX_DIMENSION:
            raise InputError(f"the dimension {name!r} cannot be {size!r}")
    taken = {dim.dim_param for each in scope.inputs.values() for dim in each.type.tensor_type.shape.dim}
    inputs, names = [], dict[str, None]()
    for info in scope.inputs.values():
        try:
            declared = declaration(info)
            require(declared.dtype is not None, "its element type is not declared")
        except ModelError as error:
            raise ModelError(f"cannot import the input {info.name!r}: {error}") from None
        shape = list(declared.shape or ())
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            while dim.dim_param in UNNAMED and shape[axis] in taken:
                shape[axis] = f"{shape[axis]}'"
        final = replaced.get(info.name) or shape
        names.update((size, None) for size in (*shape, *final) if isinstance(size, str))
        sizes = tuple(int(fixed[size]) if isinstance(size, str) and size in fixed else size for size in final)
        inputs.append(declared._replace(shape=None if declared.shape is None else sizes))
    for name in fixed:
        if name not in names:
            raise InputError(f"the model has no dimension named {name!r}; it has {', '.join(names) or 'none'}")
    return inputs
