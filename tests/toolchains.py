"""Where the tests find the tools that scripts/toolchains.sh installs."""

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import pytest

ROOT = Path(os.environ.get("TILEWORK_TOOLCHAINS") or Path(__file__).parents[1] / ".venv" / "toolchains")
INTEL_OPENCL = ROOT / "intel" / "lib" / "libintelocl.so"


def configure() -> None:
    """Set what drivers read as they load. A setting that the user made stays."""
    if INTEL_OPENCL.exists():
        os.environ.setdefault("OCL_ICD_VENDORS", str(INTEL_OPENCL))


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
