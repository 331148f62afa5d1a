"""Compiles OpenCL C to SPIR-V with ocloc, Intel's offline compiler. It needs no device."""

import functools
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import NamedTuple

from tilework.backends import spirv
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import BuildFailure
from tilework.system import forks
from tilework.system.shortage import raise_if_out_of_memory

# For SPIR-V, the device decides only which extensions the source sees. So one that old and new versions know serves for
# every GPU, including those that are newer than the compiler. It lacks float64, which is added where it is wanted.
_DEVICE = "tgllp"
_FLOAT64 = "-cl-ext=+cl_khr_fp64,+__opencl_c_fp64"
_INSTALL_HINT = "install the package intel-ocloc, or on Debian 12 intel-opencl-icd"
_DOT_MACRO = "__opencl_c_integer_dot_product_input_4x8bit"
_DOT_KERNEL = "kernel void probe(global int *x) { x[0] = dot(as_char4(x[1]), as_char4(x[2])); }"


class Spirv(NamedTuple):
    code: bytes
    log: str


def to_spirv(source: str, options: Sequence[str] = (), *, float64: bool = True) -> Spirv:
    """Compile OpenCL C to SPIR-V. Raises `BuildFailure` with the compiler's log."""
    if _DOT_MACRO in source and not _has_integer_dot():
        source = f"#undef {_DOT_MACRO}\n#line 1\n{source}"
    if not any(option.startswith("-cl-std") for option in options):
        options = ["-cl-std=CL3.0", *options]
    with tempfile.TemporaryDirectory(prefix="tilework") as folder:
        (file := Path(folder, "program.cl")).write_text(source, encoding="utf-8")
        arguments = ["compile", "-file", str(file), "-out_dir", folder, "-device", _DEVICE, "-spv_only"]
        arguments += ["-options", " ".join(f'"{option}"' if " " in option else option for option in options)]
        result = _run(arguments + ["-internal_options", _FLOAT64] * float64)
        lines = [line for line in result.stdout.splitlines() if not line.startswith(("Build succeeded", "Command was"))]
        log, made = "\n".join(lines).strip(), next(Path(folder).glob("*.spv"), None)
        if result.returncode or made is None:
            raise BuildFailure(log or f"ocloc ended with status {result.returncode}")
        return Spirv(made.read_bytes(), log)


def why_missing() -> str | None:
    if shutil.which("ocloc"):
        return None
    return f"Level Zero takes SPIR-V, and ocloc, which makes it from OpenCL C, was not found; {_INSTALL_HINT}"


def version() -> str:
    """Return ocloc's version, for cache keys. A missing compiler is not an error until there is source to compile."""
    if why_missing():
        return "no ocloc"
    with tempfile.TemporaryDirectory(prefix="tilework") as folder:
        _run(["query", "OCL_DRIVER_VERSION"], folder)  # it answers with a file
        return " ".join(["ocloc", *(file.read_text().strip("\0\n ") for file in Path(folder).iterdir())])


@functools.cache
def _has_integer_dot() -> bool:
    """Whether ocloc compiles the integer dot product correctly.

    Version 22.43 defines the macro, but emits the instruction for floats, which makes the SPIR-V invalid.
    """
    try:
        return any(opcode == spirv.SIGNED_DOT for opcode, _ in spirv.instructions(to_spirv(_DOT_KERNEL).code))
    except BuildFailure:
        return False


def _run(arguments: Sequence[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    command = ["ocloc", *arguments]
    try:
        with forks.held_off:  # its output would not end while a forked child had a copy of the pipe
            process = subprocess.Popen(command, cwd=folder, stdout=PIPE, stderr=STDOUT)
    except OSError as error:
        raise_if_out_of_memory(error)
        raise DeviceError(
            f"Level Zero takes SPIR-V, and ocloc, which makes it from OpenCL C, cannot be run ({error.strerror}); "
            f"{_INSTALL_HINT}",
            ErrorCode.COMPILER_NOT_AVAILABLE,
        ) from None
    with process:
        output = process.communicate()[0].decode(errors="replace")
    return subprocess.CompletedProcess(command, process.returncode, output)
