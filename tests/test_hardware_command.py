"""benchmarks/hardware.py: a failure, a crash or a hang loses nothing else, and it runs on a bare GPU machine."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hardware
from drivers import cuda
from hardware_steps import CHECKOUT, Outcome, Runner
from runtime_checks import python

pytestmark = pytest.mark.toolchain
TESTS = {
    "mixed": """
import os, pytest
spoiled = []
def test_spoils_the_process(): spoiled.append(1); assert 6 * 7 == 41
def test_after_it(): assert not spoiled
def test_crashes(): os.abort()
def test_lacks_a_package(): import absent_package
def test_lacks_a_part_of_tilework(): import tilework.absent
def test_skips(): pytest.skip("no second GPU")
def test_last(): pass
""",
    "needs_more": "import another_absent_package",
    "broken": "def (",
}


@pytest.fixture
def runner(tmp_path):
    with Runner(tmp_path, 2) as made:
        yield made


def test_every_test_is_accounted_for(runner, tmp_path):
    for name, text in TESTS.items():
        (tmp_path / f"test_{name}.py").write_text(text)
    outcome = runner.pytest([sys.executable], sorted(tmp_path.glob("test_*.py")))
    assert outcome.verdict == "FAILED"
    assert outcome.text.startswith("2 passed, 4 failed, 3 skipped, 0 unfinished\n")
    failed = [line.rpartition("test_")[2] for line in outcome.text.splitlines() if line.startswith("FAILED")]
    assert failed == ["broken.py", "spoils_the_process", "crashes", "lacks_a_part_of_tilework"]
    for words in "6 * 7", "status -6", "needs the module another_absent_package", "skipped 1: no second GPU":
        assert words in outcome.text


def test_tests_that_all_skip_or_never_start_do_not_pass(runner, tmp_path):
    (file := tmp_path / "test_it.py").write_text(TESTS["needs_more"])
    assert runner.pytest([sys.executable], [file]).verdict == "FAILED"
    assert "unrecognized arguments" in runner.pytest([sys.executable], [file], ["--absent"]).text
    runner.deadline = 0
    assert runner.pytest([sys.executable], [file]).verdict == "OUT OF TIME"


def test_the_deadline_ends_a_command_with_its_children_and_keeps_its_output(runner):
    runner.deadline = time.monotonic() + 2
    outcome = runner.run(["sh", "-c", "sleep 600 & echo $!; wait"])
    child, ending = outcome.text.splitlines()
    assert (outcome.verdict, ending) == ("OUT OF TIME", "stopped at the time limit")
    status = Path(f"/proc/{child}/status")
    for _ in range(200):
        if "(sleeping)" not in subprocess.run(["cat", status], capture_output=True, text=True).stdout:
            return
        time.sleep(0.05)
    pytest.fail("the child is still there")


def test_parts_that_run_apart_share_one_report(tmp_path):
    path = tmp_path / "report.md"
    hardware.Report(path, "first").add("conv", Outcome("FAILED", "## old: words"), 1)
    hardware.Report(path, "second").add("matmul", Outcome(text="a row"), 2)
    assert "    ## old: words" in path.read_text()
    hardware.Report(path, "third").add("conv", Outcome(text="new words"), 3)
    text = path.read_text()
    assert "- matmul: passed in 2 s\n- attention: not run\n- models: not run\n- conv: passed in 3 s\n" in text
    assert [word in text for word in ("a row", "new words", "old", "first")] == [True, True, False, False]
    path.write_text("notes")
    with pytest.raises(OSError, match="not a report"):
        hardware.Report(path, "")
    assert path.read_text() == "notes"


def command(folder, *arguments):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    line = [sys.executable, CHECKOUT / "benchmarks/hardware.py", *arguments]
    result = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    return result.returncode, (folder / "hardware-report.md").read_text()


def test_without_the_gpu_its_parts_fail_with_the_reason(tmp_path):
    status, report = command(tmp_path, "adapters", "matmul", "--device", "cuda:99")
    assert status == 1
    assert "there is no device 'cuda:99'" in report
    assert report.count("there is no cuda:99 device that can run models") == 2


def test_a_rehearsal_of_the_sampler(tmp_path):
    """The other parts' scripts need PyTorch, so tests/models rehearses them."""
    cuda.emulated_driver()
    status, report = command(tmp_path, "--rehearse", "sampler")
    assert status == 0, report
    for words in "Emulated sm_90", "A REHEARSAL", "- sampler: passed", "1 passed", "75.0%  stalled_long_scoreboard":
        assert words in report


def test_cuda_needs_neither_an_install_nor_the_packages_that_only_tilework_brings(tmp_path):
    cuda.emulated_driver()
    (script := tmp_path / "script.py").write_text("""if True:
        import numpy as np
        from command_line import invoke
        from small_models import compiled
        for name in "cachetools", "capstone", "elftools", "platformdirs":
            try:
                __import__(name)
            except ImportError:
                print("no", name)
        print(invoke("--version").output, invoke("devices").output)
        import os; del os.environ["TILEWORK_CACHE"]
        model = compiled("y = Neg(x)", {"x": (np.float32, [2])})
        print(model.device_name, model.run({"x": np.float32([1, 2])})["y"])
    """)
    output = python("-m", "drivers", script, TILEWORK_DEVICE="cuda").stdout
    assert output.startswith("no cachetools\nno capstone\nno elftools\nno platformdirs\ntilework, from a checkout")
    assert " chooses cuda:0" in output
    assert output.endswith("(cuda:0) [-1. -2.]\n")
