"""Places in a kernel's Python source."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from dataclasses import dataclass


def is_builtin(file: str) -> bool:
    """Whether a file is the language's own, wherever that was installed. Its code counts for the line that calls it."""
    return file.split(os.sep)[-3:-1] == ["tilework", "language"]


@dataclass(frozen=True, slots=True)
class Location:
    """A line of a kernel. Calls between kernels are inlined, so `caller` keeps the way there."""

    file: str
    line: int
    column: int
    function: str
    caller: Location | None = None

    def chain(self) -> Iterator[Location]:
        """This location, then its callers from the inside out."""
        location: Location | None = self
        while location:
            yield location
            location = location.caller

    def excerpt(self) -> str:
        """The call chain in the manner of a traceback, with a caret under each line."""
        lines = []
        for location in reversed(list(self.chain())):
            lines.append(f'  File "{location.file}", line {location.line}, in {location.function}')
            source = linecache.getline(location.file, location.line).rstrip()
            if source:
                before = source.encode()[: location.column].decode(errors="ignore")  # Python counts columns in bytes
                lines += [f"    {source.lstrip()}", f"    {' ' * len(before.lstrip())}^"]
        return "\n".join(lines)
