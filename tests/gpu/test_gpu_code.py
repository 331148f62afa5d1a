import re
from dataclasses import replace

import gpu_code


def test_the_cases_use_every_kernel_that_a_gpu_can_choose():
    used = {label.rpartition("-")[2] for label in gpu_code.sources(gpu_code.target_for("cuda", "sm_90", 32))}
    assert used == gpu_code.library_kernels()


def test_every_kernel_fits_the_least_shared_memory_that_opencl_promises():
    target = replace(gpu_code.target_for("opencl", "any", 32), shared_bytes=32 << 10)
    for label, source in gpu_code.sources(target).items():
        sizes = re.findall(r"TW_SHARED u32x4 \w+\[(\d+)\]", source.text)
        assert sizes or not label.endswith("-matmul")
        assert 16 * sum(map(int, sizes)) <= 32 << 10, label
