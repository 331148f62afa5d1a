"""The kernel library under Oclgrind, which interprets OpenCL and reports races and stray accesses.

Oclgrind takes the place of the driver for a whole process, so this file is also the script that it runs.
"""

import os
import re
import subprocess
import sys

import pytest

import gpu_code
import tilework as tw
import toolchains
from tilework import runtime

pytestmark = pytest.mark.toolchain

FAULTS = {
    "Read-write data race at local memory": "local int s[32]; s[t] = t; x[t] = s[31 - t];",
    "Write-write data race at global memory": "x[0] = t;",
    "Invalid read of size 4": "x[t] = x[t + 32];",
}


def under_oclgrind(*labels: str) -> str:
    """Its findings. It exits with 0 whatever they are."""
    command = [toolchains.require("oclgrind"), "--data-races", "--uniform-writes", "--num-threads", "1"]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TILEWORK_BUILD_OPTIONS": "", "TILEWORK_WARP": ""}
    result = subprocess.run(
        [*command, sys.executable, __file__, *labels], env=os.environ | settings, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.splitlines()) == (0, list(labels)), result.stderr
    return re.sub(r"\d+ warnings? generated\.\n", "", result.stderr)  # that line is its compiler's


def test_no_library_kernel_has_a_race_or_a_stray_access():
    assert under_oclgrind(*gpu_code.TINY_CASES) == ""


def test_faulty_kernels_are_reported():
    findings = under_oclgrind(*FAULTS)
    assert [words for words in FAULTS if words not in findings] == []


def run(label: str) -> None:
    device = runtime.device("opencl")
    assert "Oclgrind" in device.description
    if case := gpu_code.TINY_CASES.get(label):
        case.check(tw.compile(case.model, device="opencl").run(case.feeds)["y"])
    else:
        source = f"kernel void faulty(global int *x) {{ int t = get_local_id(0); {FAULTS[label]} }}"
        kernel = runtime.Program.from_source(device, source).build().kernel("faulty")
        device.queue().launch(kernel, 1, [device.allocate(32 * 4)], threads=32).wait()
    print(label, flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        run(each)
