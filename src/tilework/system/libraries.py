"""What this process is made of: its interpreter, and the shared libraries that it has loaded."""

import os
import re
import sys
from pathlib import Path


def python_executable() -> str | None:
    """Return the interpreter for a child process, or None in a frozen or embedding program, which has none."""
    is_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
    return sys.executable if is_python else None


def loaded_copies(name: str) -> list[str]:
    """Return the path of each loaded copy of a library such as "libamdhip64", whatever its version.

    A copy inside a wheel may have a hash in its name. Only Linux tells, so elsewhere the list is empty.
    """
    try:
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return []
    paths = re.findall(rf" (/(?:.*/)?{re.escape(name)}(?:-[0-9a-f]+)?\.so[.\w-]*)$", mappings, re.MULTILINE)
    return list(dict.fromkeys(paths))
