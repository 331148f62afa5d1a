"""Maps an offset in a CPU kernel to its instruction and its Python line, through the object's DWARF tables."""

import bisect
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import capstone
from elftools.elf.elffile import ELFFile

from tilework.backends.cpu.backend import ENTRY
from tilework.core.location import is_builtin
from tilework.profiler.frames import Line
from tilework.system.forks import lazy_imports

_MACHINES = {
    "x86_64": (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    "aarch64": (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
}
_BRANCH = re.compile(r"(?:j\w+|b|b\.\w+|[ct]bn?z) (?:.*[ #])?(0x[0-9a-f]+|\d)")


class MachineInstruction(NamedTuple):
    offset: int
    text: str


class _Call(NamedTuple):
    """An inlined call, or at the top the kernel itself."""

    function: str
    file: str  # where it is called from
    line: int
    ranges: list[tuple[int, int]]
    entry: Any


class KernelCode:
    """A CPU kernel's ELF object, disassembled and with its line table read."""

    def __init__(self, name: str, code: bytes, architecture: str) -> None:
        elf: Any = ELFFile(io.BytesIO(code))
        (symbol,) = elf.get_section_by_name(".symtab").get_symbol_by_name(ENTRY)
        self._start, self._size = symbol["st_value"], symbol["st_size"]
        with lazy_imports():  # each reader tries to import an optional part of Capstone
            reader = capstone.Cs(*_MACHINES[architecture])
        reader.skipdata = True  # an instruction newer than the disassembler shows as bytes
        text = elf.get_section(symbol["st_shndx"]).data()[self._start : self._start + self._size]
        self.instructions = [
            MachineInstruction(at, f"{op} {rest}".strip()) for at, _, op, rest in reader.disasm_lite(text, 0)
        ]
        self._targets = {int(found[1], 0) for each in self.instructions if (found := _BRANCH.fullmatch(each.text))}

        self._dwarf = elf.get_dwarf_info()
        (unit,) = self._dwarf.iter_CUs()
        program = self._dwarf.line_program_for_CU(unit)
        folders = [b"", *(folder + b"/" for folder in program["include_directory"])]
        self._files = ["", *(_text(folders[each.dir_index] + each.name) for each in program["file_entry"])]
        self._rows = [(row.state.address, row.state.file, row.state.line) for row in program.get_entries() if row.state]
        self._top = _Call(name, "", 0, [], unit.get_top_DIE())
        self._calls: dict[int, list[_Call]] = {}

    def blamed(self, offset: int) -> int | None:
        """The index of the instruction that a sample at this offset counts for, or None if it is outside the kernel.

        This corrects for skid. An interrupt waits for a slow instruction to end, so a sample has the address of the
        next one. At a branch target the previous instruction is no guide, so the sample stays where it is.
        """
        if offset >= self._size:
            return None
        offset -= offset > 0 and offset not in self._targets
        return bisect.bisect_right(self.instructions, offset, key=lambda each: each.offset) - 1

    def line(self, instruction: int) -> Line | None:
        """The Python line of an instruction: the innermost inlined one that is not in the language's builtins."""
        address = self._start + self.instructions[instruction].offset
        row = bisect.bisect_right(self._rows, address, key=lambda each: each[0]) - 1
        file, line = (self._files[self._rows[row][1]], self._rows[row][2]) if row >= 0 else ("", 0)
        for call in reversed(list(self._chain(address)) or [self._top]):  # with no call in it, a kernel has no entry
            if not is_builtin(file):
                return Line(file, line, call.function) if line else None
            file, line = call.file, call.line
        return None

    def _chain(self, address: int) -> Iterator[_Call]:
        """The inlined calls that hold an address, the outermost first."""
        call = self._top
        while holders := [each for each in self._inside(call) if any(a <= address < b for a, b in each.ranges)]:
            yield (call := holders[0])

    def _inside(self, call: _Call) -> list[_Call]:
        if call.entry.offset not in self._calls:
            self._calls[call.entry.offset] = [self._call(entry) for entry in call.entry.iter_children()]
        return self._calls[call.entry.offset]

    def _call(self, entry: Any) -> _Call:
        values = {name.removeprefix("DW_AT_"): attribute.value for name, attribute in entry.attributes.items()}
        named = entry.get_DIE_from_attribute("DW_AT_abstract_origin") if "abstract_origin" in values else entry
        if "ranges" in values:
            parts = self._dwarf.range_lists().get_range_list_at_offset(values["ranges"], cu=entry.cu)
            ranges = [(self._start + part.begin_offset, self._start + part.end_offset) for part in parts]
        else:
            ranges = [(values["low_pc"], values["low_pc"] + values["high_pc"])] if "low_pc" in values else []
        name = _text(named.attributes["DW_AT_name"].value)
        return _Call(name, self._files[values.get("call_file", 0)], values.get("call_line", 0), ranges, entry)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
