"""Save the precompiled header that AMD's HIP runtime carries.

    python examples/hip_precompiled_header.py hip.pch

It is HIP's device headers, already parsed by the Clang that ROCm was built with. It is for a tool that runs that same
Clang itself, on a machine that has the runtime but not its headers. AMD marks the call as internal, and some builds
lack it. Tilework does not use it: `runtime.prelude("hip")` needs no header at all. This example needs no GPU.
"""

import sys
from pathlib import Path

import tilework as tw
from tilework import runtime

if len(sys.argv) != 2:
    sys.exit(__doc__)
try:
    header = runtime.precompiled_header("hip")
except tw.DeviceError as error:
    sys.exit(str(error))
Path(sys.argv[1]).write_bytes(header)
print(f"wrote {len(header)} bytes to {sys.argv[1]}")
