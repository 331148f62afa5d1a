"""Level Zero through the real loader and its validation layer, on the test driver in level_zero.c."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import toolchains
from drivers.opencl import BROKEN_SOURCE, CALLEE, CALLER, SOURCE, il
from tilework import runtime
from tilework.backends.level_zero import api
from tilework.runtime import discovery

__all__ = ["BROKEN_SOURCE", "CALLEE", "CALLER", "SOURCE", "device", "il", "library"]
# Not the check of handles, which hides the log of a failed build. The driver checks their lives itself.
VALIDATION = ["ZE_ENABLE_VALIDATION_LAYER", "ZE_ENABLE_PARAMETER_VALIDATION"]


def device():
    library()
    return runtime.device("level_zero")


@functools.cache
def library():
    """The test driver, loaded."""
    toolchains.x86_only("Level Zero")
    toolchains.require("ocloc")
    loader = toolchains.require("level_zero/lib/libze_loader.so.1")
    toolchains.require("intel/lib/libintelocl.so")
    # The loader refuses a driver that lacks any of the tables that it knows.
    tables = set(re.findall(rb"\0(ze\w?Get\w+ProcAddrTable)(?=\0)", loader.read_bytes()))
    with tempfile.TemporaryDirectory() as folder:
        empty, built = Path(folder, "empty.c"), Path(folder, "libze_test.so")
        empty.write_bytes(b"".join(b"__attribute__((weak)) int %s() { return 0; }\n" % name for name in tables))
        sources = [Path(__file__).with_suffix(".c"), empty, "-l:libOpenCL.so.1"]
        subprocess.run([toolchains.require("gcc"), "-shared", "-fPIC", "-Werror", *sources, "-o", built], check=True)
        with (
            mock.patch.dict(os.environ, dict.fromkeys(VALIDATION, "1"), ZE_ENABLE_ALT_DRIVERS=str(built)),
            mock.patch.object(api, "LIBRARY", str(loader)),  # an earlier test may have loaded the system's
        ):
            discovery._found.pop("level_zero", None)
            runtime.device("level_zero")
        return ctypes.CDLL(built)
