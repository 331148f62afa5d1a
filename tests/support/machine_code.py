"""Compiles CUDA and HIP with the vendors' compilers, and reads the result with their disassemblers."""

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass

import toolchains
from drivers import cuda, hip

ARCHITECTURES = {"sm_80": 32, "sm_90": 32, "gfx90a": 64, "gfx942": 64, "gfx1100": 32}  # with their warp widths


def dialect_of(architecture: str) -> str:
    return "cuda" if architecture.startswith("sm_") else "hip"


@dataclass(frozen=True)
class Instruction:
    opcode: str
    file: str
    line: int


def compile_for(architecture: str, text: str) -> bytes:
    driver = cuda if dialect_of(architecture) == "cuda" else hip
    return driver.load_compiler().translate(text.encode(), architecture).code


@functools.cache
def disassemble(architecture: str, binary: bytes) -> list[Instruction]:
    """Each instruction, with the place that the binary's line table gives it."""
    if dialect_of(architecture) == "cuda":
        command = [toolchains.require("nvdisasm"), "--print-code", "--print-line-info"]
        mark, instruction = r'\s*//## File "(.*?)", line (\d+)', r"\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+ )?([\w.]+)"
    else:
        command = [toolchains.require("llvm-objdump-19"), "--disassemble", "--line-numbers"]
        mark, instruction = r"; (.*):(\d+)", r"\t(\w+)"
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        listing = subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout
    found, place = [], ("", 0)
    for line in listing.splitlines():
        if match := re.match(mark, line):
            place = match[1], int(match[2])
        elif match := re.match(instruction, line):
            found.append(Instruction(match[1], *place))
    return found
