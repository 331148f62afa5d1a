"""Runs a model that is not one plan: segment after segment, with host operators and subgraphs between them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tilework.core import dtypes, scalar
from tilework.core.errors import InputError, ModelError
from tilework.engine.executable import Executable
from tilework.engine.segments.patterns import Hint
from tilework.engine.segments.sites import Load, Segment, Site
from tilework.engine.signature import TensorInfo
from tilework.engine.variants import Dimensions
from tilework.graph.assumptions import collect_assumptions
from tilework.graph.builder import Tensor
from tilework.graph.evaluate import evaluate
from tilework.importer.convert import Converter
from tilework.importer.models import Declaration, declaration
from tilework.importer.registry import VARYING_AXES
from tilework.importer.scopes import Operation, Scope
from tilework.runtime import interrupts
from tilework.runtime.backend import host_node

_SAMPLE_SIZE = 7  # stands for every size that is not known yet


class SegmentedModel:
    """Its values pass through host memory between segments."""

    def __init__(self, scope: Scope, inputs: Sequence[Declaration], load: Load) -> None:
        described = {each.name: each for each in (*scope.graph.value_info, *scope.graph.input, *scope.graph.output)}
        self.inputs = [TensorInfo(*each) for each in inputs]
        self.outputs = [
            TensorInfo(*declaration(described[name])) if name in described else TensorInfo(name, None, None)
            for name in dict.fromkeys(scope.outputs)
        ]
        self._programs = _Programs(load)
        self._main = self._programs[scope]
        self._hints = {x.name: Hint(x.shape) for x in inputs if x.kind == "tensor" and x.shape is not None}

    @property
    def weight_bytes(self) -> int:
        return sum(each.weight_bytes for each in self._programs.executables())

    @property
    def largest_arena(self) -> int:
        return sum(each.largest_arena for each in self._programs.executables())

    @property
    def host_nodes(self) -> list[str]:
        return [str(each) for program in self._programs.values() for each in program.hosted]

    def prepare(self) -> None:
        """Compile the segments that every run will need, as far as types alone tell."""
        hints = dict(self._hints)
        samples = {x.name: _sample(x.dtype, hints[x.name]) for x in self.inputs if x.name in hints and not x.optional}
        site = self._main.first
        while site and (segment := site.prepare(samples, hints)):
            hints |= segment.hints
            samples |= {name: samples[source] for name, source in segment.aliases.items()}
            for x in segment.executable.outputs if segment.executable else ():
                samples[x.name] = _sample(x.dtype, hints[x.name])
            site = self._main.site_after(segment)

    def bind(self, dimensions: Dimensions) -> bool:
        return True

    def guessed_wrong(self, dimensions: Dimensions) -> bool:
        return False

    def run(self, bound: object, inputs: Sequence[Any]) -> list[Any]:
        values = {info.name: _borrowed(info, x) for info, x in zip(self.inputs, inputs, strict=True)}
        try:
            results = dict(zip(self._main.scope.outputs, self._main.run(values, dict(self._hints)), strict=True))
        except ModelError as error:
            raise InputError(f"the model cannot take these inputs: {error}") from None
        given: set[int] = set()
        return [_owned(x, given) for x in results.values()]


class _Programs(dict[Scope, "_Program"]):
    def __init__(self, load: Load) -> None:
        self.load = load

    def __missing__(self, scope: Scope) -> _Program:
        return self.setdefault(scope, _Program(scope, self))

    def executables(self) -> list[Executable]:
        return [each for program in self.values() for site in program.sites.values() for each in site.executables]


class _Program:
    """Runs one graph or subgraph."""

    def __init__(self, scope: Scope, programs: _Programs) -> None:
        self.scope, self._programs = scope, programs
        self.first = Site(scope, scope.operations, frozenset(), programs.load) if scope.operations else None
        self.sites: dict[Hashable, Site] = {None: self.first} if self.first else {}
        self._strings = {name: _frozen(scope.file.array(tensor)) for name, tensor in scope.strings.items()}
        self.hosted: dict[Operation, None] = {}
        self._constants: dict[str, Any] = {}
        self._attributes: dict[Operation, dict[str, Any]] = {}

    def site_after(self, segment: Segment) -> Site | None:
        if segment.remaining and segment.following is None:
            key = segment.remaining, segment.answers
            segment.following = self.sites.get(key) or self.sites.setdefault(
                key, Site(self.scope, *key, self._programs.load)
            )
        return segment.following

    def run(self, values: dict[str, Any], hints: dict[str, Hint]) -> list[Any]:
        interrupts.check()  # a Loop comes here on every turn
        values |= self._strings
        site = self.first
        while site:
            segment, binding = site.segment(values, hints)
            if plan := segment.executable:
                results = plan.run(binding, [values[x.name] for x in plan.inputs])
                values.update(zip([x.name for x in plan.outputs], results, strict=True))
            values.update({name: values[source] for name, source in segment.aliases.items()})
            values.update({name: [values[part] for part in parts] for name, parts in segment.sequences.items()})
            hints |= segment.hints
            for operation in segment.hosted:
                self._run_on_host(operation, values, hints)
            if site := self.site_after(segment):
                values = {name: x for name, x in values.items() if name in site.needed}
        return [self._value(name, values, hints) for name in self.scope.outputs]

    def _value(self, name: str, values: Mapping[str, Any], hints: Mapping[str, Hint]) -> Any:
        """A value in the type that the model gives it."""
        if name in values and name in hints and hints[name].unrounded:
            return scalar.cast(values[name], dtypes.float16)
        if name in values:
            return values[name]
        if name not in self._constants:
            converter = Converter(self.scope)
            with collect_assumptions():
                value = converter.value(name)
            converter.raise_problems()
            parts = [value] if isinstance(value, Tensor) else value or ()
            graph = converter.graph({str(at): x for at, x in enumerate(parts)}, ())
            arrays = list(map(_frozen, evaluate(graph, {}).values()))
            self._constants[name] = arrays[0] if isinstance(value, Tensor) else arrays
        return self._constants[name]

    def _run_on_host(self, operation: Operation, values: dict[str, Any], hints: dict[str, Hint]) -> None:
        inputs = [self._value(name, values, hints) if name else None for name in operation.inputs]
        self.hosted[operation] = None
        try:
            with host_node(operation.name, operation.hosted is None or bool(operation.subgraphs)):
                results = self._call(operation, inputs, values, hints)
        except InputError:
            raise
        except (ModelError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{operation} cannot take its inputs: {error}") from None
        for name in operation.outputs:
            if name in self.scope.wanted and name not in results:
                raise ModelError(f"{operation} does not make its output {name!r}")
        for name, x in results.items():
            values[name] = _contiguous(x)
            if isinstance(x, np.ndarray) and x.ndim and (varying := VARYING_AXES.get(operation.key)):
                axes = {axis % x.ndim for axis in varying}
                if "axis" in self._attributes[operation] and name == operation.outputs[0]:
                    axes = {self._attributes[operation]["axis"] % x.ndim}
                hints[name] = Hint(tuple(f"{name}.{axis}" if axis in axes else n for axis, n in enumerate(x.shape)))

    def _call(
        self, operation: Operation, inputs: list[Any], values: dict[str, Any], hints: dict[str, Hint]
    ) -> dict[str, Any]:
        if (definition := operation.hosted) is None:
            if operation.compiled or not all(isinstance(x, np.ndarray | None) for x in inputs):
                raise ModelError("it takes only tensors")
            scope = operation.body(tuple(None if x is None else (x.dtype, x.ndim) for x in inputs))
            return dict(zip(scope.outputs, _Body(self._programs[scope], values, hints)(), strict=True))
        if operation not in self._attributes:
            context = {"opset": operation.opset, "outputs": len(operation.outputs)}
            self._attributes[operation] = operation.attributes() | {name: context[name] for name in definition.context}
        bodies = {name: _Body(self._programs[scope], values, hints) for name, scope in operation.subgraphs.items()}
        with np.errstate(all="ignore"):
            result = definition.define(*inputs, **self._attributes[operation] | bodies)
        return dict(zip(operation.outputs, result if isinstance(result, tuple) else (result,), strict=False))


class _Body:
    """A subgraph, with what it reads from outside."""

    def __init__(self, program: _Program, values: dict[str, Any], hints: dict[str, Hint]) -> None:
        self._program, self._scope = program, program.scope
        self._captured = {name: values[name] for name in self._scope.captured}
        self._hints = {name: hints[name] for name in self._scope.captured if name in hints}

    def __call__(self, *arguments: Any) -> list[Any]:
        if len(arguments) != len(self._scope.inputs):
            raise ModelError(f"its subgraph takes {len(self._scope.inputs)} inputs, not {len(arguments)}")
        values = self._captured | dict(zip(self._scope.inputs, map(_contiguous, arguments), strict=True))
        return self._program.run(values, dict(self._hints))

    def nothing(self, output: int) -> np.ndarray:
        declared = declaration(self._scope.graph.output[output])
        shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
        return np.zeros([0, *shape], dtypes.float32 if declared.dtype is None else declared.dtype)


def _sample(dtype: dtypes.DType, hint: Hint) -> np.ndarray:
    shape = [size if isinstance(size, int) else _SAMPLE_SIZE for size in hint.axes]
    if hint.elements:
        return np.array([n if isinstance(n, int) else _SAMPLE_SIZE for n in hint.elements], dtype).reshape(shape)
    return np.broadcast_to(np.array(_SAMPLE_SIZE).astype(dtype), shape)


def _contiguous(x: Any) -> Any:
    return x if x is None or isinstance(x, list) else np.asarray(x, order="C")


def _frozen(x: np.ndarray) -> np.ndarray:
    x.flags.writeable = False
    return x


def _borrowed(info: TensorInfo, x: Any) -> Any:
    """A view, so that a result that is the caller's own array is known for one."""
    if isinstance(x, list):
        return [_borrowed(info, each) for each in x]
    if not isinstance(x, np.ndarray | None):
        raise InputError(f"input {info.name!r} must be in host memory, since the model runs in several segments")
    if x is not None and x.dtype == dtypes.bool_:
        return np.asarray(x.view(np.uint8) != 0)  # any other byte counts as true
    return None if x is None else x.view()


def _owned(x: Any, given: set[int]) -> Any:
    if isinstance(x, list):
        return [_owned(each, given) for each in x]
    if x is not None and (x.base is not None or not x.flags.writeable or id(x) in given):
        return x.copy()
    given.add(id(x))
    return x
