"""Finds the C compiler and archiver that build an export, and runs them."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilework.core.errors import CompileError
from tilework.system import forks

_OLDEST_GLIBC = "2.28"  # that a library which Zig has linked will load with


@dataclass(frozen=True)
class Toolchain:
    """The commands that stand for `cc` and `ar`."""

    compiler: Sequence[str]
    archiver: Sequence[str]

    @staticmethod
    def find(architecture: str, is_native: bool) -> "Toolchain":
        """Return the system's tools for Linux on an architecture, or else Zig's. `is_native` if it is this host."""
        if is_native and (compiler := _command_in("CC")):
            return Toolchain(compiler, _command_in("AR") or ["ar"])
        names = ("cc", "ar") if is_native else (f"{architecture}-linux-gnu-gcc", f"{architecture}-linux-gnu-ar")
        if all(map(shutil.which, names)):
            return Toolchain([names[0]], [names[1]])
        if importlib.util.find_spec("ziglang"):
            return Toolchain.of_zig(architecture)
        raise CompileError(
            f"an export needs a C compiler to link it, and neither {' with '.join(names)} nor ziglang is installed\n"
            "hint: pip install 'tilework[export]'"
        )

    @staticmethod
    def of_zig(architecture: str) -> "Toolchain":
        zig = [sys.executable, "-m", "ziglang"]
        # Without -O2, its first link spends seconds on building a sanitizer's library.
        return Toolchain([*zig, "cc", "-O2", "-target", f"{architecture}-linux-gnu.{_OLDEST_GLIBC}"], [*zig, "ar"])

    def compile(self, source: Path, definitions: dict[str, int], folder: Path) -> bytes:
        """Return the object file of a C file, using `folder` for the work."""
        macros = [f"-D{name}={value}" for name, value in definitions.items()]
        _run([*self.compiler, "-c", "-O2", "-g0", "-fPIC", "-fno-lto", *macros, str(source), "-o", "c.o"], folder)
        return (folder / "c.o").read_bytes()

    def link(self, name: str, objects: dict[str, bytes], folder: Path) -> None:
        """Make the shared and the static library of these object files, which are given by name, in a folder."""
        for file, code in objects.items():
            (folder / file).write_bytes(code)
        (folder / "objects").write_text("\n".join(objects))  # there may be more than a command line holds
        shared, options = f"lib{name}.so", ["-Wl,-z,defs,-z,noexecstack,--as-needed", "-lm", "-pthread"]
        _run([*self.compiler, "-shared", "-o", shared, f"-Wl,-soname,{shared}", "@objects", *options], folder)
        _run([*self.archiver, "rcsD", f"lib{name}.a", "@objects"], folder)


def _command_in(variable: str) -> list[str]:
    """The words of the command that an environment variable holds. There are none if it is unset or blank."""
    try:
        return shlex.split(text := os.environ.get(variable, ""))
    except ValueError as error:
        raise CompileError(f"${variable} is not a command: {text!r} has {str(error).lower()}") from None


def _run(command: Sequence[str], folder: Path) -> None:
    """Run a tool in a folder, to which the files that it makes are relative."""
    try:
        with forks.held_off:  # a forked child's copy of the pipe would keep it open
            process = subprocess.Popen(
                [os.path.abspath(shutil.which(command[0]) or command[0]), *command[1:]],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}, which builds the export: {error.strerror}") from None
    with process:
        output = process.communicate()[0].decode(errors="replace").strip()
    if process.returncode:
        raise CompileError(f"cannot build the export, since this failed: {shlex.join(command)}\n{output}".rstrip())
