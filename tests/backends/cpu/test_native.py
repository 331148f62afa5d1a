"""The subset of Python that the runtime's native code is written in, compared with Python itself."""

import ctypes
import enum
import itertools
import math
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pytest

from runtime_checks import python
from tilework.backends.cpu import llvm
from tilework.backends.cpu.native import system
from tilework.backends.cpu.native.compiler import NativeSourceError, llvm_module
from tilework.backends.cpu.native.intrinsics import (
    ACQ_REL,
    ACQUIRE,
    RELAXED,
    RELEASE,
    add_overflows,
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_exchange,
    multiply_overflows,
    size_of,
)
from tilework.backends.cpu.native.loading import permanent_code
from tilework.backends.cpu.native.types import (
    NULL,
    FixedArray,
    Float32,
    FunctionPtr,
    Int8,
    Int32,
    Ptr,
    UInt8,
    UInt32,
    external,
    native,
    structure,
)
from tilework.backends.cpu.targets import host_target, level_target
from tilework.system.pages import HUGE_PAGE

SMALL = [-7, -4, -1, 0, 1, 2, 3, 12]
EXTREME = [*SMALL, -(2**63), 2**63 - 1, 2**32, -(2**31), 3037000500]
LIMIT = 1 << 3


class Opcode(enum.IntEnum):
    ADD = 0
    NEGATE = 1
    DOUBLE = 2
    TWICE = 3


def compiled(function):
    return permanent_code(function).function(function)


@native
def arithmetic(a: int, b: int) -> int:
    return (a + b) * 3 - (a << 2) + (b >> 1) + (a & b) - (a | 5) + (a ^ ~b) - -a + abs(b) + (a > b)


@native
def division(a: int, b: int) -> int:
    return 1000 * (a // b) + a % b + a // 4 + a % -3 if b else 0


@native
def extremes(a: int, b: int) -> int:
    return 100 * min(a, b) + max(a, b, LIMIT - 7)


@native
def conditions(a: int, b: int) -> int:
    both = a > 0 and b > 0
    either = not a or (b != 0 and 12 // b > 2)
    return both + 2 * either + 4 * (-4 <= a < b <= 3) + 8 * (a in (1, Opcode.TWICE, b)) + 16 * (b not in (0, 2))


@native
def loops(a: int, b: int) -> int:
    total = 0
    for i in range(a, b):
        if i == 2:
            continue
        for j in range(i):
            if j > 5:
                break
            total += j
        i = 100
    for i in range(b, a, -2):
        total -= i
    while True:
        a, b = b, a + 1
        if a > 20:
            return total + b
        elif a == 4:
            total *= 2


@native
def switch(a: int, b: int) -> int:
    match a:
        case Opcode.ADD:
            return a + b
        case Opcode.NEGATE | -1:
            b = -b
        case Opcode.DOUBLE | Opcode.TWICE:
            b *= 2
        case _:
            return 99
    match b:
        case 4:
            b = 0
    return b


@native
def floats(a: int, b: int) -> float:
    x = a / 4 + 0.5 * b
    return (abs(-x) - min(x, 1.0) + int(x) + float(b) if x != 2 and x < math.inf else -0.0) + bool(x)


@pytest.mark.parametrize("function", [arithmetic, division, extremes, conditions, loops, switch, floats])
def test_a_function_means_what_it_does_in_python(function):
    call, pairs = compiled(function), list(itertools.product(SMALL, SMALL))
    assert [call(*pair) for pair in pairs] == [function.__wrapped__(*pair) for pair in pairs]


@native
def overflows(a: int, b: int) -> int:
    return add_overflows(a, b) + 2 * multiply_overflows(a, b)


def test_overflow_is_detected():
    call = compiled(overflows)
    for a, b in itertools.product(EXTREME, EXTREME):
        assert call(a, b) == sum(2**at for at, x in enumerate([a + b, a * b]) if not -(2**63) <= x < 2**63)


@structure
class Narrow(ctypes.Structure):
    flag: bool
    signed: Int8
    unsigned: UInt8
    wide: UInt32
    real: Float32


@structure
class Node(ctypes.Structure):
    value: Int32
    narrow: Narrow
    history: Annotated[FixedArray[Int32], 3]
    next: Ptr["Node"]


@native
def store_narrow(narrow: Narrow, value: int) -> float:
    narrow.flag, narrow.real = value > 0, value / 3
    narrow.signed = narrow.unsigned = narrow.wide = value
    local: Int8 = value
    return narrow.flag + narrow.signed + narrow.unsigned + narrow.wide + local + narrow.real


@pytest.mark.parametrize("value", [-1, 200, 2**31 + 130])
def test_stores_narrow_and_loads_widen_as_ctypes_does(value):
    got, expected = Narrow(), Narrow(value > 0, value, value, value, value / 3)
    total = compiled(store_narrow)(got, value)
    assert bytes(got) == bytes(expected)
    assert total == expected.flag + 2 * expected.signed + expected.unsigned + expected.wide + expected.real


@native
def _increment(place: Ptr[Int32]) -> None:
    place[0] += 1


@native
def walk(first: Node) -> int:
    head = Node(value=100, next=address_of(first))
    total, node = 0, address_of(head)
    while node:
        each = node[0]
        _increment(address_of(each.value))
        _increment(each.history + 2)
        each.narrow = Narrow(signed=-each.value)
        total += each.value
        node = each.next
    return total + size_of(Node) * (node == NULL)


def test_python_and_native_code_share_structures():
    last = Node(value=20)
    first = Node(value=3, next=address_of(last))
    assert compiled(walk)(first) == 101 + 4 + 21 + ctypes.sizeof(Node)
    assert (first.value, list(last.history), last.narrow.signed) == (4, [0, 0, 1], -21)


Comparison = FunctionPtr[[Ptr[Any], Ptr[Any]], Int32]


@external
def qsort(items: Ptr[Any], count: int, size: int, compare: Comparison) -> None: ...
@external
def PyOS_snprintf(text: Ptr[UInt8], size: int, pattern: bytes, *arguments: object) -> Int32: ...


@native
def _descending(a: Ptr[Any], b: Ptr[Any]) -> Int32:
    return Ptr[int](b)[0] - Ptr[int](a)[0]


@native
def describe(text: Ptr[UInt8], callback: FunctionPtr[[int], float]) -> None:
    items = FixedArray[int](LIMIT)
    items[1], items[4] = 5, 9
    qsort(items, LIMIT, size_of(int), Comparison(_descending))
    third = Ptr[int](int(items + 3) - 8)[0]
    PyOS_snprintf(text, 64, b'"%lld %lld %lld" %.1f', items[0], items[1], third, callback(items[0]))


def test_calls_reach_c_functions_and_function_pointers():
    text, callback = ctypes.create_string_buffer(64), ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64)(lambda x: x / 2)
    compiled(describe)(text, callback)
    assert text.value == b'"9 5 0" 4.5'


@structure
class Counters(ctypes.Structure):
    added: Int32
    swapped: int
    lock: bool
    guarded: int


@native
def count(counters: Counters, times: int) -> None:
    for _ in range(times):
        atomic_add(counters.added, 1, RELAXED)
        seen = atomic_load(counters.swapped, RELAXED)
        while not compare_exchange(counters.swapped, seen, seen + 1, ACQ_REL):
            seen = atomic_load(counters.swapped, RELAXED)
        while not compare_exchange(counters.lock, False, True, ACQUIRE):
            system.yield_core()
        counters.guarded += 1
        atomic_store(counters.lock, False, RELEASE)


def test_atomics_lose_no_update():
    counters, call = Counters(), compiled(count)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, [counters] * 4, [200_000] * 4))
    assert counters.added == counters.swapped == counters.guarded == 800_000


@pytest.mark.parametrize("size", [0, 1, 5000, HUGE_PAGE // 4, 3 * HUGE_PAGE + 1])
def test_a_mapped_block_is_zeroed_aligned_and_freed(size):
    code = permanent_code(system.map_block, system.unmap_block)
    block = code.function(system.map_block)(size)
    is_huge = size >= HUGE_PAGE // 4 and sys.platform == "linux"
    assert int(block) % (HUGE_PAGE if is_huge else 4096) == 0
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(block)))
    assert not memory.any()
    memory[:] = 1
    code.function(system.unmap_block)(block, size)
    if is_huge:  # the place of a small one may be used again at once
        assert ctypes.CDLL(None).mincore(block, 1, ctypes.create_string_buffer(1)) == -1


@pytest.mark.parametrize("size", [-1, 2**60, 2**63 - 1])
def test_an_impossible_block_is_null(size):
    assert not compiled(system.map_block)(size)


def test_the_clock_is_pythons():
    call = compiled(system.nanoseconds)
    assert time.perf_counter_ns() <= call() <= time.perf_counter_ns()


def test_everything_compiles_for_arm():
    target, entries = level_target("neon", "linux"), [floats, walk, describe, count, system.map_block]
    assert llvm.object_code(llvm_module(entries, target.triple), target).startswith(b"\x7fELF")


@native
def changes_type(x: int) -> None:
    x = 0.5  # here
    system.malloc(x)


@native
def lacks_field(node: Node) -> int:
    return node.missing  # here


@native
def forgets_to_follow(node: Node) -> int:
    return node.next.value  # here


@native
def mixes_pointers(node: Node) -> None:
    if node.value:
        _increment(node.next)  # here


@native
def may_not_return(x: int) -> int:  # here
    if x:
        return 1


@native
def calls_python(x: int) -> None:
    print(x)  # here


@native
def uses_a_list(x: int) -> int:
    return [x][0]  # here


@native
def wants_an_operand(x: int) -> int:
    return x or 5  # here


@native
def miscounts(x: int) -> None:
    system.malloc(x, x)  # here


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (changes_type, "expected int, not float"),
        (lacks_field, "Node has no field 'missing'"),
        (forgets_to_follow, r"follow a pointer with \[0\]"),
        (mixes_pointers, r"expected Ptr\[Int32\], not Ptr\[Node\]"),
        (may_not_return, "without returning int"),
        (calls_python, "cannot call `print`"),
        (uses_a_list, "no List expression"),
        (wants_an_operand, "take bools, not int"),
        (miscounts, "expected 1 arguments, not 2"),
    ],
)
def test_an_error_names_its_line(function, message):
    with pytest.raises(NativeSourceError, match=message) as caught:
        llvm_module([function], host_target().triple)
    file, line = re.match(r"(.+?):(\d+):", str(caught.value)).groups()
    assert Path(file).read_text().splitlines()[int(line) - 1].endswith("# here")


def test_python_cannot_call_a_native_function_directly():
    with pytest.raises(TypeError, match="native code"):
        arithmetic(1, 2)


def test_a_start_from_the_cache_does_not_import_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    script = """import re
import sys
from tilework.backends.cpu.pool import pool
pool()
print("tilework.backends.cpu.native.compiler" in sys.modules)"""
    assert [python("-c", script).stdout for _ in range(2)] == ["True\n", "False\n"]
