"""Assertions, printing, and a compiled kernel's stages."""

import re

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl


@pytest.mark.usefixtures("both_ways")
def test_a_failed_assertion_gives_its_message_program_and_line():
    @tw.jit
    def kernel(x, n):
        at = tl.program_id(1) * 4 + tl.arange(0, 4)
        values = tl.load(x + at)
        tl.device_assert(values >= 0, "negative", mask=at < n)
        assert values != 9

    for _ in range(3):
        kernel[(1, 2)](np.array([0, 1, 2, 3, 4, 5, 6, -7]), 7)
    with pytest.raises(tw.InputError, match=r"(?s)failed in program \(0, 1, 0\): negative\n.*tl\.device_assert"):
        kernel[(1, 2)](np.array([0, 1, 2, 3, 4, 5, 6, -7]), 8)
    with pytest.raises(tw.InputError, match=r"(?s)failed in program \(0, 0, 0\)\n.*assert values != 9"):
        kernel[(1, 2)](np.array([9, 1, 2, 3, 4, 5, 6, 7]), 8)


@pytest.mark.usefixtures("both_ways")
def test_printing_goes_through_python_in_the_order_of_programs(capsys):
    @tw.jit
    def kernel(x):
        tile = x.load([tl.program_id(0), 0], [1, 2])
        tl.static_print(f"a {tile} of", tile.numel)
        tl.device_print("x", tile)
        if tl.program_id(0) == 1:
            tl.device_print("both: ", -tl.program_id(0), tl.sum(tile), hex=True)
            print("done")

    kernel[(2,)](np.array([[0.1, -2], [1, 0]], np.float32))
    assert capsys.readouterr().out.splitlines() == [
        "a <tile float32[1, 2]> of 2",
        "pid (0, 0, 0) idx (0, 0) x: 0.1",
        "pid (0, 0, 0) idx (0, 1) x: -2.0",
        "pid (1, 0, 0) idx (0, 0) x: 1.0",
        "pid (1, 0, 0) idx (0, 1) x: 0.0",
        "pid (1, 0, 0) idx () both (operand 0): 0xffffffff",
        "pid (1, 0, 0) idx () both (operand 1): 0x3f800000",
        "pid (1, 0, 0) done",
    ]


def test_printing_too_much_says_how_much_was_lost(capsys):
    @tw.jit
    def kernel():
        print(tl.arange(0, 1000))

    kernel[(66,)]()
    assert capsys.readouterr().out.splitlines()[65536:] == ["... and 464 more lines, which did not fit"]


@tw.jit
def copy_rows(x, out, stride, step, n):
    rows, columns = tl.arange(0, 40)[:, None], tl.arange(0, 64)[None, :]
    source = x + rows * stride + columns * step
    for start in range(0, n, 64):
        mask = (rows < n) & (start + columns < n)
        tl.store(out + rows * stride + (start + columns), tl.load(source, mask), mask)
        source += 64 * step


def test_a_compiled_kernel_shows_its_stages():
    x = np.zeros((40, 40), np.float32)
    stages = copy_rows[(1,)](x, x.copy(), 40, 1, 40).asm
    assert stages["tile"].startswith("kernel copy_rows(")
    assert "copy_rows" in stages["c"] if "c" in stages else "@kernel(" in stages["llvm"] and stages["assembly"]


def test_contiguous_pointers_become_vector_loads_with_no_vector_of_addresses(monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    x = np.zeros((40, 80), np.float32)
    contiguous, strided = (copy_rows.warmup(x, x.copy(), 80, step, 40).asm["llvm"] for step in (1, 2))
    assert re.search(r"load <\d+ x float>", contiguous)
    assert not re.search("gather|scatter|load float|store float", contiguous)
    assert "gather" in strided
