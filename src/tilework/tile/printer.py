"""Prints the tile IR. The text holds everything that decides the generated code, so it also serves as a cache key."""

from collections.abc import Iterable

from tilework.core.location import Location
from tilework.tile import ir


def to_text(function: ir.Function) -> str:
    printer = _Printer()
    parameters = printer.declare(function.parameters)
    printer.lines.append(f"kernel {function.name}({parameters})  # {printer.place(function.location)}")
    printer.lines.append(f"  program {printer.declare(function.program_ids)} of {printer.declare(function.grid)}")
    printer.lines += [f"  scratch {printer.text(memory)}: {memory.scratch_bytes} bytes" for memory in function.scratch]
    printer.lines += [f"  {name} {n}" for name, n in (("warps", function.warps), ("stages", function.stages)) if n]
    printer.block(function.body, "  ")
    printer.lines += [f"# file {number}: {file}" for file, number in printer.files.items()]
    return "\n".join(printer.lines) + "\n"


class _Printer:
    """Collects the lines of a function's text, numbering values and files as they first appear."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.files: dict[str, int] = {}
        self._numbers: dict[ir.Value, int] = {}

    def text(self, item: object) -> str:
        match item:
            case ir.Constant(value) if value != value:
                return f"{value.dtype}(nan {value.tobytes()[::-1].hex()})"
            case ir.Constant(value):
                return f"{value.dtype}({value.item()!r})"
            case ir.Value():
                return f"%{self._numbers.setdefault(item, len(self._numbers))}"
            case ir.Memory(name, _, scratch_bytes):
                return name if scratch_bytes is None else f"@{name}"  # an argument may have any name
            case ir.Bound(index, size, promised):
                return f"{'promised ' * promised}{self.text(index)} < {self.text(size)}"
            case ir.Access(memory, dtype, row, column, bounds, row_length, reads_table):
                length = " of a table" if reads_table else f" of {row_length}" if row_length else ""
                address = f"{self.text(row)} + {self.text(column)}{length}"
                return f"{self.text(memory)}:{dtype}[{address}] if {self.text(bounds)}"
            case tuple():
                return f"({', '.join(map(self.text, item))})"
        return str(item)

    def declare(self, items: Iterable[ir.Value | ir.Memory]) -> str:
        def one(item: ir.Value | ir.Memory) -> str:
            if isinstance(item, ir.Memory):
                return f"{item.name}: memory in group {item.group}"
            known = f" in {list(item.interval)}" if isinstance(item, ir.Variable) and item.interval else ""
            return f"{self.text(item)}: {item.type}{known}"

        return ", ".join(map(one, items))

    def block(self, block: ir.Block, indent: str) -> None:
        for op in block.ops:
            self.lines.append(f"{indent}{self._op(op)}  # {self.place(op.location)}")
            for position, inner in enumerate(op.blocks):
                self.lines += [f"{indent}else"] * position
                self.block(inner, indent + "  ")
        if block.yields:
            self.lines.append(f"{indent}yield {self.text(block.yields)}")

    def _op(self, op: ir.Op) -> str:
        match op:
            case ir.For():
                steps = f"range{self.text((op.start, op.stop, op.step))} unroll {op.unroll}{' guarded' * op.guarded}"
                steps += f" stages {op.stages}" if op.stages else ""
                carried = f"carrying ({self.declare(op.carried)}) = {self.text(op.initial)}"
                return f"({self.declare(op.results)}) = for {self.declare([op.index])} over {steps} {carried}"
            case ir.If():
                return f"({self.declare(op.results)}) = if {self.text(op.condition)}"
            case ir.Dot(a, b, acc, a_type, b_type, pairs_fit):
                product = f"{self.text(a)} of {a_type}, {self.text(b)} of {b_type}"
                promise = f", pairs_fit {pairs_fit}" if pairs_fit else ""
                return f"{self.declare([op])} = dot {product}, {self.text(acc)}{promise}"
        parts = ", ".join(map(self.text, op.fields))
        result = f"{self.declare([op])} = " if isinstance(op, ir.Value) else ""
        return f"{result}{type(op).__name__.lower()} {parts}"

    def place(self, location: Location | None) -> str:
        return " < ".join(
            f"{place.function} {self.files.setdefault(place.file, len(self.files))}:{place.line}:{place.column}"
            for place in (location.chain() if location else ())
        )
