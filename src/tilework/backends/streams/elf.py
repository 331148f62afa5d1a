"""A minimal reader of 64-bit ELF, to check a GPU binary before a driver sees it."""

import struct
from typing import NamedTuple

from tilework.runtime.adapter import BuildFailure

MAGIC = b"\x7fELF\x02\x01"
HEADER = struct.Struct("<18xH12xQQ6xHHHH2x")
SECTION = struct.Struct("<4xI16xQQ24x")
NOTE, NO_BITS, FIRST_VENDOR_KIND = 7, 8, 0x60000000


class Section(NamedTuple):
    kind: int
    data: bytes


def sections(binary: bytes, machine: int) -> list[Section]:
    """Return a binary's sections. Raises `BuildFailure` if it is damaged or not for this ELF `machine`.

    Drivers take a binary without its length, and would read past the end of a short one.
    """
    if len(binary) < HEADER.size or not binary.startswith(MAGIC):
        raise BuildFailure("the binary is not a 64-bit ELF file")
    found, segments_at, sections_at, segment_size, segment_count, section_size, count = HEADER.unpack_from(binary)
    if found != machine:
        raise BuildFailure(f"the binary is for another kind of processor: its ELF machine is {found}, not {machine}")
    end = max(segments_at + segment_size * segment_count, sections_at + section_size * count)
    if section_size != SECTION.size or end > len(binary):
        raise BuildFailure("the binary is cut short or damaged")
    table = list(SECTION.iter_unpack(binary[sections_at : sections_at + section_size * count]))
    # Some of NVIDIA's own kinds of section, like NO_BITS, give a size in memory and have no bytes in the file.
    stored = [(kind, offset, size) for kind, offset, size in table if kind != NO_BITS and kind < FIRST_VENDOR_KIND]
    if any(offset + size > len(binary) for _, offset, size in stored):
        raise BuildFailure("the binary is cut short or damaged")
    return [Section(kind, binary[offset : offset + size]) for kind, offset, size in stored]
