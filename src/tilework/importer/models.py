"""The importer's entry points: import a whole model as one graph or as a function, or read only its declared inputs."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

from tilework.core import symbolic
from tilework.core.errors import InputError, ModelError, require
from tilework.core.options import Operators, States
from tilework.graph.builder import Tensor
from tilework.graph.graph import Graph
from tilework.graph.guards import collect_guards
from tilework.graph.regions import Function, Variable
from tilework.importer.caches import mark_shared_caches
from tilework.importer.convert import Converter
from tilework.importer.declared_types import UNNAMED, Declaration, declaration
from tilework.importer.loading import NO_CUSTOM_OPERATORS, ModelFile, OnnxSource
from tilework.importer.regions.builder import RegionBuilder
from tilework.importer.regions.cases import Cases
from tilework.importer.regions.values import Boxed, Entry, Prediction, Stored
from tilework.importer.regions.walk import Walk
from tilework.importer.scopes import Scope


class NeedsRegions(ModelError):
    """Raised for a valid model that is not one graph: it has control flow, host operators or sizes from data."""

    def __init__(self, scope: Scope, inputs: list[Declaration]) -> None:
        super().__init__(f"{scope.file.label} is not one graph: part of it depends on what only a run knows")
        self.scope, self.inputs = scope, inputs


def import_model(
    source: OnnxSource,
    *,
    shapes: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    example: Mapping[str, int] | None = None,
    fed: Collection[str] = (),
    declared: Mapping[str, tuple[int | str, ...] | None] | None = None,
    operators: Operators = NO_CUSTOM_OPERATORS,
    states: States = (),
) -> Graph:
    """Import an ONNX model as one graph. Raises `NeedsRegions`, for `import_function`, if it is not one.

    - `shapes` fixes the sizes of named dimensions.
    - `outputs` names the tensors to compute. By default they are the model's own outputs.
    - `example` gives sizes for the other dimensions. Speculative shape guards are chosen to hold for them.
    - `fed` names initializers that are to be inputs instead.
    - `declared` replaces the declared shapes of inputs.
    - `operators` are custom operators. They replace built-in operators and local functions of the same name.
    - `states` pairs outputs with the inputs whose buffers they share, which changes what some operators write.
    """
    scope, inputs = open_model(source, shapes or {}, outputs, fed, declared or {}, operators, states)
    converter = Converter(scope)
    converter.errors.update(scope.errors())
    with collect_guards(example) as guards:
        for each in inputs:
            if each.is_plain and each.dtype is not None and each.shape is not None:
                sizes = (symbolic.symbol(size) if isinstance(size, str) else size for size in each.shape)
                converter.declare(each.name, each.dtype, tuple(sizes))
        converter.convert(scope.operations)
        results = {name: x for name in scope.outputs if isinstance(x := converter.value(name), Tensor)}
    converter.raise_errors()
    if len(converter.inputs) < len(inputs) or any(name not in results for name in scope.outputs):
        raise NeedsRegions(scope, inputs)
    return converter.graph(results, guards)


def open_model(
    source: OnnxSource,
    shapes: Mapping[str, int],
    outputs: Sequence[str] | None,
    fed: Collection[str],
    declared: Mapping[str, tuple[int | str, ...] | None],
    operators: Operators,
    states: States = (),
) -> tuple[Scope, list[Declaration]]:
    """Read a model's main graph and its inputs, without importing any node. The arguments are `import_model`'s."""
    file = ModelFile(source, operators=operators, complete=False)
    file.feed(fed)
    mark_shared_caches(file.model.graph, states)
    scope = Scope(file, file.model.graph, [outputs] if isinstance(outputs, str) else outputs)
    inputs = _declare_inputs(scope, shapes, declared)
    if not scope.outputs:
        raise InputError("outputs must name at least one tensor")
    for name in scope.outputs:
        if outputs is not None and not scope.defines(name):
            raise InputError(f"the model has no tensor named {name!r}")
        require(scope.defines(name), f"nothing in the model defines the tensor {name!r}")
    return scope, inputs


def import_function(scope: Scope, inputs: Sequence[Declaration], cases: Cases) -> Function:
    """Import a model that is not one graph, from what `open_model` gives."""
    variables, values = [], dict[str, Entry]()
    for each in inputs:
        if each.is_plain:
            shape = tuple(symbolic.symbol(size) if isinstance(size, str) else size for size in each.shape or ())
            variables.append(x := Variable(each.name, each.dtype, shape))
            values[each.name] = Stored(x)
        else:
            variables.append(x := Variable(each.name))
            rank = None if each.shape is None else len(each.shape)
            values[each.name] = Boxed(x, Prediction(each.dtype, rank, each.kind != "tensor"))
    builder = RegionBuilder(
        scope, values, {name for x in variables for size in x.shape for name in symbolic.symbols(size)}
    )
    results = dict(zip(scope.outputs, Walk(cases).scope(builder), strict=False))
    outputs = [builder.variable(name, entry) for name, entry in results.items()]
    return Function(tuple(variables), builder.region(outputs), tuple(dict.fromkeys(scope.outputs)))


def declared_outputs(scope: Scope) -> list[Declaration]:
    """The types that a model declares for the outputs that were asked of it."""
    described = scope.described
    return [
        declaration(described[x]) if x in described else Declaration(x, None, None)
        for x in dict.fromkeys(scope.outputs)
    ]


def declared_inputs(
    source: OnnxSource,
    shapes: Mapping[str, int],
    fed: Collection[str],
    *,
    operators: Operators = NO_CUSTOM_OPERATORS,
) -> list[Declaration]:
    """List the inputs that `import_model` would declare, without importing any node."""
    file = ModelFile(source, operators=operators)
    file.feed(fed)
    return _declare_inputs(Scope(file, file.model.graph), shapes, {})


def _declare_inputs(
    scope: Scope, fixed: Mapping[str, int], replaced: Mapping[str, tuple[int | str, ...] | None]
) -> list[Declaration]:
    """Read the inputs' declarations, with `replaced` shapes for the file's own and `fixed` sizes filled in."""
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
