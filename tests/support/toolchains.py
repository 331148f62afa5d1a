"""Where the tests find the tools that scripts/toolchains.sh installs."""

import ctypes
import os
import platform
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import pytest

ROOT = Path(os.environ.get("TILEWORK_TOOLCHAINS") or Path(__file__).parents[2] / ".venv" / "toolchains")
INTEL_OPENCL = ROOT / "intel" / "lib" / "libintelocl.so"


def configure() -> None:
    """Set what drivers read as they load. A setting that the user made stays."""
    if INTEL_OPENCL.exists():
        os.environ.setdefault("OCL_ICD_VENDORS", str(INTEL_OPENCL))
    # conda-forge's libraries need a newer C++ library than the system's, and only the first one to load counts.
    # So this must be called before NumPy is imported, in a child process too.
    if libraries := list(ROOT.glob("*/lib/libstdc++.so.6.*[0-9]")):
        ctypes.CDLL(max(libraries, key=lambda path: int(path.suffix[1:])))


def x86_only(tool: str) -> None:
    """Skip, in CI too, where a tool is not made for this processor."""
    if platform.machine() != "x86_64":
        pytest.skip(f"{tool} is not made for {platform.machine()}")


def missing(reason: str) -> NoReturn:
    """A user need not have every tool, but CI must."""
    message = f"{reason}; scripts/toolchains.sh installs it"
    if os.environ.get("CI") == "true":
        pytest.fail(message)
    pytest.skip(message)


def require(tool: str) -> Path:
    """A program by its name, or any file by its path under `ROOT`."""
    folders = [Path(sys.executable).parent, *ROOT.glob("*/bin"), os.environ.get("PATH", "")]
    found = ROOT / tool if "/" in tool else shutil.which(tool, path=os.pathsep.join(map(str, folders)))
    if found is None or not Path(found).exists():
        missing(f"{tool} is not installed")
    return Path(found)
