"""Compiling and loading code leave nothing behind."""

import ctypes
import gc
import sys

import pytest

from tilework import runtime
from tilework.backends.cpu import llvm
from tilework.backends.cpu.targets import host_target

TEXT = "define i32 @kernel() { ret i32 7 }"


class Heap(ctypes.Structure):
    """glibc's `struct mallinfo`."""

    _fields_ = (("before", ctypes.c_int * 7), ("in_use", ctypes.c_int), ("after", ctypes.c_int * 2))


def growth(step, count):
    """The bytes of the C heap that each call leaves in use. The resident size would hide them in freed pages."""
    if sys.platform != "linux" or not hasattr(library := ctypes.CDLL(None), "mallinfo"):
        pytest.skip("this needs glibc")
    library.mallinfo.restype, sizes = Heap, []
    for _ in range(2):
        for _ in range(count):
            step()
        gc.collect()
        sizes.append(library.mallinfo().in_use)
    return (sizes[1] - sizes[0]) / count


@pytest.mark.parametrize("first_line", ["", llvm.FEW_PASSES])
def test_compiling_leaks_next_to_nothing(first_line):
    assert growth(lambda: llvm.object_code(f"{first_line}\n{TEXT}", host_target()), 20) < 10_000


def test_code_is_freed_but_never_while_it_is_held():
    code = llvm.object_code(TEXT, host_target())
    held = llvm.Library(code, "kernel")
    assert growth(lambda: llvm.Library(code, "kernel"), 4 * llvm._LIBRARIES_PER_JIT) < 500
    assert ctypes.CFUNCTYPE(ctypes.c_int)(held.addresses["kernel"])() == 7


def test_a_program_may_have_inline_assembly():
    text = 'define void @idle(ptr %place) {\n call void asm sideeffect "nop", ""()\n ret void\n}'
    assert runtime.Program.from_source(runtime.device("cpu"), text).build().kernel_names == ["idle"]
