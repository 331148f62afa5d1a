"""The benchmarks of benchmarks/hardware.py that need PyTorch, at tiny sizes."""

import re

from drivers import cuda
from hardware_steps import CHECKOUT
from runtime_checks import python


def test_the_cpus_scaling():
    output = python(CHECKOUT / "benchmarks/scaling.py", "--tiny", "--threads", "1,2").stdout
    assert len(re.findall(r"threads  tilework .* onnxruntime .* ratio", output)) == 4
    assert output.endswith("4 right, 0 failed, 0 left out for lack of time\n")


def test_the_gpu_benchmark_goes_on_after_a_crash(tmp_path):
    """On the test driver, which a forked child could not use if its parent had opened it."""
    cuda.emulated_driver()
    (script := tmp_path / "script.py").write_text(f"""if True:
        import functools, math, os, sys
        sys.path.append({str(CHECKOUT / "benchmarks")!r})
        import gpu

        def crash(*, watch):
            os.abort()

        tasks = [functools.partial(crash), next(gpu.tasks("matmul", 1, True)), next(gpu.tasks("attention", 1, True))]
        assert gpu.report(gpu.Worker("cuda", True), tasks, math.inf) == 1
    """)
    output = python("-m", "drivers", script).stdout
    assert re.match(r"FAILED crash\(\)\nmatmul int8 .* cuBLAS .*\nattention float16 .* PyTorch", output)
    assert output.endswith("2 right, 1 failed, 0 left out for lack of time\n")
