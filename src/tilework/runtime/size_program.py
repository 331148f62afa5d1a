"""All of a plan's symbolic sizes as one straight-line program, so that binding a new shape takes microseconds."""

from collections.abc import Callable, Sequence
from typing import Any

from tilework.core.symbolic import FUNCTIONS, Atom, Size, terms_of

Instruction = tuple[str, int, int]  # ("number", value, 0), ("dimension", position, 0), or an operation on two results
_OPERATIONS: dict[str, Any] = {"add": int.__add__, "mul": int.__mul__, **FUNCTIONS}


class SizeProgram:
    """Builds the straight-line program that computes symbolic sizes from the named dimensions.

    A result is known by the position of its instruction. Constants are folded, and value numbering keeps any
    instruction from being repeated.
    """

    def __init__(self, dimensions: Sequence[str] = ()) -> None:
        self.instructions: list[Instruction] = []
        self.dimensions = list(dimensions)  # any others are added as they are met
        self._positions: dict[Instruction | Size, int] = {}

    def size(self, size: Size) -> int:
        """Emit the instructions that compute a size, and return the position of the result."""
        if isinstance(size, int):
            return self._emit(("number", size, 0))
        if size not in self._positions:
            total = self.size(0)
            for monomial, factor in terms_of(size).items():
                term = self.size(1)
                for part in [*map(self._atom, monomial), self.size(factor)]:
                    term = self.apply("mul", term, part)
                total = self.apply("add", total, term)
            self._positions[size] = total
        return self._positions[size]

    def apply(self, operation: str, a: int, b: int) -> int:
        """Emit an operation on the results at two positions, and return the position of its result."""
        (a_kind, a_value, _), (b_kind, b_value, _) = self.instructions[a], self.instructions[b]
        if a_kind == b_kind == "number":
            return self.size(_OPERATIONS[operation](a_value, b_value))
        neutral = ("number", {"add": 0, "mul": 1}.get(operation), 0)
        if self.instructions[a] == neutral or (a == b and operation in ("min", "max")):
            return b
        return a if self.instructions[b] == neutral else self._emit((operation, a, b))

    def _atom(self, atom: Atom) -> int:
        if atom.arguments:
            return self.apply(atom.name, *map(self.size, atom.arguments))
        if atom.name not in self.dimensions:
            self.dimensions.append(atom.name)
        return self._emit(("dimension", self.dimensions.index(atom.name), 0))

    def _emit(self, instruction: Instruction) -> int:
        if instruction not in self._positions:
            self._positions[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._positions[instruction]


def evaluator(instructions: Sequence[Instruction]) -> Callable[[Sequence[int]], list[int]]:
    """Make a function that takes the dimensions' sizes, and returns the result of every instruction."""
    numbers = [a if kind == "number" else 0 for kind, a, _ in instructions]
    reads = [(at, a) for at, (kind, a, _) in enumerate(instructions) if kind == "dimension"]
    work = [(at, _OPERATIONS[kind], a, b) for at, (kind, a, b) in enumerate(instructions) if kind in _OPERATIONS]

    def evaluate(dimensions: Sequence[int]) -> list[int]:
        values = numbers.copy()
        for at, position in reads:
            values[at] = dimensions[position]
        for at, operation, a, b in work:
            values[at] = operation(values[a], values[b])
        return values

    return evaluate
