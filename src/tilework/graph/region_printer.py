"""Prints a function as text, for people to read. Each graph in it is printed as `printer.py` does."""

import textwrap
from collections.abc import Iterable, Iterator

from tilework.graph import regions
from tilework.graph.printer import to_text, type_text
from tilework.graph.regions import Function, Region, Step, Variable


def function_text(function: Function) -> str:
    """List a function's steps, with each region indented under its step. Variables are numbered: v0, v1 and so on."""
    printer = _Printer()
    lines = [f"function({printer.typed(function.inputs)}):", *printer.region(function.body)]
    return "".join(f"{line}\n" for line in lines)


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[Variable, int] = {}

    def names(self, *variables: Variable | None) -> str:
        return ", ".join(f"v{self._numbers.setdefault(x, len(self._numbers))}" if x else "-" for x in variables)

    def typed(self, variables: Iterable[Variable | None]) -> str:
        def one(x: Variable) -> str:
            kind = "host value" if x.dtype is None else type_text(x.dtype, x.shape)
            return f"{self.names(x)}{f' {x.name!r}' * bool(x.name)}: {kind}"

        return ", ".join(one(x) if x else "-" for x in variables)

    def region(self, region: Region) -> list[str]:
        lines = [line for step in region.steps for line in self._step(step)]
        lines += [f"yield {self.names(*region.results)}"] if region.results else []
        return textwrap.indent("\n".join(lines), "    ").splitlines()

    def _step(self, step: Step) -> Iterator[str]:
        names, outputs = self.names, getattr(step, "outputs", ())
        sets = f"{self.typed(outputs)} = " if outputs else ""
        match step:
            case regions.Compute(graph, inputs):
                yield f"{sets}compute({names(*inputs)}):"
                yield from textwrap.indent(to_text(graph), "    ").splitlines()
            case regions.HostCall(operator, _, operands):
                yield f"{sets}host {operator}({names(*operands)})"
            case regions.AxisSize(symbol, x, axis):
                yield f"size {symbol} = {names(x)}.shape[{axis}]"
            case regions.ElementSize(symbol, x, index, is_negative):
                yield f"check size {symbol} = {'-2 - ' * is_negative}{names(x)}[{index}]"
            case regions.ExpectElement(x, index, value):
                yield f"check {names(x)}[{index}] == {value}"
            case regions.ExpectSize(symbol, value):
                yield f"check {symbol} == {value}"
            case regions.ExpectConstant(x, array):
                yield f"check {names(x)} == {array.tolist() if array.size <= 8 else 'a constant'}"
            case regions.Unbox(x, result):
                yield f"check {names(x)} is {self.typed([result]) if result else 'no tensor'}"
            case regions.Speculation():
                yield f"{sets}speculate:"
                for case in step.cases:
                    yield from ("  case:", *self.region(case))
            case regions.If():
                yield from (f"{sets}if {names(step.condition)}:  # {step.name}", *self.region(step.then))
                yield from ("else:", *self.region(step.otherwise))
            case regions.Loop():
                limits = self.typed([step.counter])
                limits += f" below {names(step.count)}" if step.count else ""
                limits += f" while {names(step.condition)}" if step.condition else ""
                states = f", with {self.typed(step.states)} from {names(*step.initial)}" * bool(step.states)
                yield from (f"{sets}loop {limits}{states}:  # {step.name}", *self.region(step.body))
