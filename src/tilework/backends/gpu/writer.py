"""Writes one kernel as C, with a `#line` mark wherever the Python line changes."""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from tilework.core.location import Location, is_builtin

_MAX_UNROLLED = 128


def _quoted(path: str) -> str:
    safe = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in os.fsencode(path))
    return f'"{"".join(safe)}"'


class Writer:
    """Collects the lines of one kernel, reusing a pure expression's variable wherever it is in scope."""

    def __init__(self, location: Location, unrolls: bool) -> None:
        self.location, self._unrolls = location, unrolls
        self.lines: list[str] = []
        # What has been computed in this scope or one around it.
        self.known: dict[Hashable, Any] = {}
        self._marked: tuple[str, int] | None = None
        self._depth = self._names = 1

    def line(self, text: str) -> None:
        """Write a statement.

        Statements of one Python line share a line of C, since the compiler counts lines on from each `#line` mark.
        """
        own = next((at for at in self.location.chain() if not is_builtin(at.file)), self.location)
        place = own.file, own.line
        if place == self._marked:
            self.lines[-1] += f" {text}"
            return
        same_file = self._marked is not None and self._marked[0] == place[0]
        self.lines.append(f"#line {place[1]}" if same_file else f"#line {place[1]} {_quoted(place[0])}")
        self.lines.append("    " * self._depth + text)
        self._marked = place

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}_{self._names}"  # without the underscore, i64 would hide a type

    def variable(self, ctype: str, expression: str) -> str:
        name = self.fresh("v")
        self.line(f"{ctype} {name} = {expression};")
        return name

    def value(self, ctype: str, expression: str) -> str:
        """Return a variable for an expression with no side effect, declaring it only if none is in scope."""
        if (ctype, expression) not in self.known:
            self.known[ctype, expression] = self.variable(f"const {ctype}", expression)
        name: str = self.known[ctype, expression]
        return name

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        count, location = len(self.known), self.location
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.location = location
        self.line("}")
        while len(self.known) > count:
            self.known.popitem()

    @contextmanager
    def repeat(self, count: int, unroll: int | None = None) -> Iterator[str]:
        """Write a loop of `count` iterations, and yield its index.

        By default it is unrolled, which is what keeps an array that it indexes in registers.
        """
        if count == 1:
            with self.block():
                yield "0"
            return
        index = self.fresh("i")
        self.unroll(unroll or (count if count <= _MAX_UNROLLED else 1))
        with self.block(f"for (i32 {index} = 0; {index} < {count}; ++{index})"):
            yield index

    def unroll(self, count: int) -> None:
        """Write the pragma that unrolls the next loop."""
        self.lines.append(f"#pragma unroll {count if self._unrolls else 1}")
        self._marked = self._marked and (self._marked[0], -1)
