import gpu_code


def test_the_cases_use_every_kernel_that_a_gpu_can_choose():
    used = {label.rpartition("-")[2] for label in gpu_code.sources(gpu_code.target_for("cuda", "sm_90", 32))}
    assert used == gpu_code.library_kernels()
