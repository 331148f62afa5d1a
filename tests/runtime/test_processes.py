"""Tracing, the leak report, forking and exiting."""

import re

import numpy as np
import pytest

from runtime_checks import fails_with, in_forked_child, python
from tilework.runtime import Device, Program


@pytest.mark.parametrize("setting", ["1", "0", ""])
def test_tracing_prints_each_call_and_its_outcome(device, monkeypatch, capsys, setting):
    monkeypatch.setenv("TILEWORK_TRACE", setting)
    traced = Device(device._adapter)
    traced.queue().write(traced.allocate(123), b"ab").wait()
    with fails_with("OUT_OF_DEVICE_MEMORY"):
        traced.allocate(1 << 60)
    trace = capsys.readouterr().err
    for call in (
        r"allocate\(123\) -> ",
        r"write\(",
        r"wait\(",
        r"free\(",
        rf"allocate\({1 << 60}\) raised DeviceError",
    ):
        assert bool(re.search(rf"^tilework: {device.name} {call}.* us\]$", trace, re.MULTILINE)) == (setting == "1")


LEAKY = """import toolchains; toolchains.configure()
import {driver} as driver
device = driver.device()
kept, queue = device.allocate(1 << 20), device.queue()
device.allocate(5)
(released := device.allocate(7)).release()
queue.write(kept, bytes(1 << 20))
"""


def test_exit_with_work_under_way_is_clean_and_reports_leaks(driver, device):
    report = python("-c", LEAKY.format(driver=driver.__name__), TILEWORK_LEAKS="1").stderr
    assert report.splitlines() == [
        f"tilework: never released: <Buffer of 1048576 bytes on {device.name}>, made at <string>:4",
        f"tilework: never released: <Queue on {device.name}>, made at <string>:4",
    ]


def test_leaks_are_not_reported_unasked():
    assert python("-c", LEAKY.format(driver="drivers.cpu"), TILEWORK_LEAKS="").stderr == ""


def test_a_forked_child_works_or_is_told_why_not(driver, device, program, queue, upload, download):
    x, scale = upload(np.float32([1, 2])), program.kernel("scale")

    def doubles():
        queue.launch(scale, 2, [x, np.float32(2), np.int64(2)])
        assert download(x).tolist() == [2, 4]

    def is_refused():
        for call in (doubles, device.queue, lambda: device.allocate(4), lambda: Program.from_source(device, "text")):
            with fails_with("INVALID_OPERATION", "spawn"):
                call()
        for each in (x, scale, queue):
            each.release()

    in_forked_child(doubles if device.kind == "cpu" else is_refused)
    doubles()
