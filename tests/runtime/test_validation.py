"""A bad argument gets its error code, and never reaches the adapter."""

import functools
import gc
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest

import toolchains
from runtime_checks import fails_with
from tilework import DeviceError
from tilework.runtime import CommandList, ErrorCode, Program

FACTOR, COUNT = np.float32(2), np.int64(4)


def floats(count):
    return np.zeros(count, np.float32)


def released(owned):
    owned.release()
    return owned


def scale(it, arguments=None, grid=4, threads=1):
    return it.queue.launch(it.kernel, grid, [it.x, FACTOR, COUNT] if arguments is None else arguments, threads)


# Each takes the objects that the fixture `it` makes.
MISTAKES = {
    "INVALID_NULL_HANDLE": {
        "source without a device": lambda it: Program.from_source(None, "text"),
        "IL without a device": lambda it: Program.from_il(None, b"data"),
        "binary without a device": lambda it: Program.from_binary(None, b"data"),
        "list without a device": lambda it: CommandList(None),
        "write without a buffer": lambda it: it.queue.write(None, floats(4)),
        "read without a buffer": lambda it: it.queue.read(None, floats(4)),
        "copy without a source": lambda it: it.queue.copy(it.x, None),
        "launch without a kernel": lambda it: it.queue.launch(None, 1, []),
        "launch without a buffer": lambda it: scale(it, [None, FACTOR, COUNT]),
        "submit without a list": lambda it: it.queue.submit(None),
        "link without a program": lambda it: Program.link([None]),
        "write to a released buffer": lambda it: it.queue.write(released(it.x), floats(4)),
        "size of a released buffer": lambda it: released(it.x).size,
        "second release": lambda it: released(it.x).release(),
        "released argument": lambda it: scale(it, [released(it.x), FACTOR, COUNT]),
        "released kernel": lambda it: it.queue.launch(released(it.kernel), 1, [it.x, FACTOR, COUNT]),
        "released queue": lambda it: released(it.queue).copy(it.x, it.y),
        "finish of a released queue": lambda it: released(it.queue).finish(),
        "submit of a released list": lambda it: it.queue.submit(released(it.list)),
        "copy in a released list": lambda it: released(it.list).copy(it.x, it.y),
    },
    "INVALID_NULL_POINTER": {
        "no source": lambda it: Program.from_source(it.device, None),
        "no IL": lambda it: Program.from_il(it.device, None),
        "no binary": lambda it: Program.from_binary(it.device, None),
        "no data to write": lambda it: it.queue.write(it.x, None),
        "no room to read": lambda it: it.queue.read(it.x, None),
        "no kernel name": lambda it: it.program.kernel(None),
        "no grid": lambda it: scale(it, grid=None),
        "no arguments": lambda it: it.queue.launch(it.kernel, 1, None),
        "no programs": lambda it: Program.link(None),
        "null address": lambda it: it.device.wrap(0, 4),
    },
    "INVALID_SIZE": {
        "empty source": lambda it: Program.from_source(it.device, ""),
        "empty IL": lambda it: Program.from_il(it.device, b""),
        "empty binary": lambda it: Program.from_binary(it.device, b""),
        "nothing to link": lambda it: Program.link([]),
        "negative allocation": lambda it: it.device.allocate(-1),
        "allocation beyond 64 bits": lambda it: it.device.allocate(2**64 + 4),
        "write too long": lambda it: it.queue.write(it.x, floats(5)),
        "write past the end": lambda it: it.queue.write(it.x, floats(4), offset=1),
        "write before the start": lambda it: it.queue.write(it.x, floats(1), offset=-4),
        "read too long": lambda it: it.queue.read(it.x, floats(5)),
        "copy to a small buffer": lambda it: it.queue.copy(it.x, it.y, destination_offset=1),
        "copy past the source": lambda it: it.queue.copy(it.x, it.y, 8, source_offset=9),
        "copy from beyond the source": lambda it: it.queue.copy(it.x, it.y, source_offset=17),
        "negative copy": lambda it: it.queue.copy(it.x, it.y, -1),
        "long copy in a list": lambda it: it.list.copy(it.x, it.y, 17),
        "small room for a query": lambda it: it.program.query("device", bytearray(1)),
    },
    "INVALID_ENUMERATION": {
        "unknown property": lambda it: it.program.query("colour"),
        "private property": lambda it: it.program.query("_code"),
        "property by number": lambda it: it.program.query(3),
    },
    "INVALID_ARGUMENT": {
        "device by name": lambda it: Program.from_source("cpu", "text"),
        "source in bytes": lambda it: Program.from_source(it.device, b"text"),
        "binary in text": lambda it: Program.from_binary(it.device, "text"),
        "fractional size": lambda it: it.device.allocate(4.0),
        "array for a buffer": lambda it: it.queue.write(floats(4), floats(4)),
        "list for an array": lambda it: it.queue.write(it.x, [1.0]),
        "array of objects": lambda it: it.queue.write(it.x, np.array([None])),
        "read into bytes": lambda it: it.queue.read(it.x, bytes(16)),
        "read into a strided array": lambda it: it.queue.read(it.x, floats(8)[::2]),
        "array as an argument": lambda it: scale(it, [floats(4), FACTOR, COUNT]),
        "text as an argument": lambda it: scale(it, [it.x, "2", COUNT]),
        "buffer for a float": lambda it: scale(it, [it.x, it.y, COUNT]),
        "options as a number": lambda it: it.program.build(3),
    },
    "INVALID_KERNEL_ARGUMENT_INDEX": {
        "too few arguments": lambda it: scale(it, [it.x, FACTOR]),
        "too many arguments": lambda it: scale(it, [it.x, FACTOR, COUNT, COUNT]),
        "too few arguments in a list": lambda it: it.list.launch(it.kernel, 1, []),
    },
    "INVALID_KERNEL_ARGUMENT_SIZE": {
        "float too wide": lambda it: scale(it, [it.x, np.float64(2), COUNT]),
        "integer too narrow": lambda it: scale(it, [it.x, FACTOR, np.int32(4)]),
    },
    "INVALID_WORK_DIMENSION": {
        "no axes": lambda it: scale(it, grid=()),
        "four axes": lambda it: scale(it, grid=(1, 1, 1, 1)),
        "negative grid": lambda it: scale(it, grid=-1),
        "grid beyond the limit": lambda it: scale(it, grid=(1, it.device.limits.max_grid[1] + 1)),
    },
    "INVALID_WORK_GROUP_SIZE": {
        "no threads": lambda it: scale(it, threads=0),
        "too many threads": lambda it: scale(it, threads=it.kernel.max_threads + 1),
    },
    "INVALID_VALUE": {
        "null character in source": lambda it: Program.from_source(it.device, "a\0b"),
        "unclosed quote in options": lambda it: it.program.build("-D'a"),
    },
    "INVALID_OPERATION": {
        "link of what is not compiled": lambda it: Program.link([it.program]),
        "compile of a binary": lambda it: Program.from_binary(it.device, b"data").compile(),
    },
    "INVALID_DEVICE": {
        "write to a foreign buffer": lambda it: it.queue.write(it.foreign.allocate(16), floats(4)),
        "copy from a foreign buffer": lambda it: it.queue.copy(it.x, it.foreign.allocate(16)),
        "foreign argument": lambda it: scale(it, [it.foreign.allocate(16), FACTOR, COUNT]),
        "foreign kernel": lambda it: it.foreign.queue().launch(it.kernel, 1, [it.x, FACTOR, COUNT]),
        "foreign list": lambda it: it.queue.submit(CommandList(it.foreign)),
        "foreign buffer in a list": lambda it: it.list.copy(it.x, it.foreign.allocate(16)),
    },
    "OVERLAPPING_REGIONS": {"copy onto itself": lambda it: it.queue.copy(it.x, it.x, 8, destination_offset=7)},
}


@functools.cache
def reloaded(device, binary):
    return Program.from_binary(device, binary).build()


@pytest.fixture
def it(twin, device, program):
    own = reloaded(twin, program.binary)
    objects = {"queue": twin.queue(), "list": CommandList(twin), "x": twin.allocate(16), "y": twin.allocate(16)}
    return SimpleNamespace(device=twin, foreign=device, program=own, kernel=own.kernel("scale"), **objects)


@pytest.mark.parametrize(("code", "mistake"), [(code, name) for code, cases in MISTAKES.items() for name in cases])
def test_mistake_stops_before_the_adapter(it, code, mistake):
    it.device.calls.clear()
    with fails_with(code):
        MISTAKES[code][mistake](it)
    assert [call for call in it.device.calls if not call.startswith(("destroy", "free"))] == []
    assert it.program.build_status == "success"


def test_the_same_calls_without_a_mistake_do_reach_it(it):
    it.device.calls.clear()
    scale(it).wait()
    assert it.device.calls.count("enqueue") == 1


def test_a_scalar_is_no_pointer(device, it):
    # NVIDIA's driver tells only the size of a parameter.
    with fails_with("INVALID_KERNEL_ARGUMENT_SIZE" if device.kind == "cuda" else "INVALID_ARGUMENT"):
        scale(it, [FACTOR, FACTOR, COUNT])


def test_python_numbers_take_the_parameters_type_where_it_is_known(device, it):
    if device.kind in ("cuda", "hip"):
        with fails_with("INVALID_ARGUMENT", "NumPy scalar"):
            scale(it, [it.x, 2, 4])
        return
    it.queue.write(it.x, result := np.ones(4, np.float32))
    scale(it, [it.x, 2, 3])
    it.queue.read(it.x, result).wait()
    assert result.tolist() == [2, 2, 2, 1]
    for factor, count, code in [(2, 2**63, "VALUE"), (1e39, 4, "VALUE"), (2, 4.0, "ARGUMENT"), (COUNT, 4, "ARGUMENT")]:
        with fails_with(f"INVALID_{code}"):
            scale(it, [it.x, factor, count])


def test_every_handle_is_destroyed_once(twin, program):
    def work():
        kernel = Program.from_binary(twin, program.binary).build().kernel("scale")
        queue, commands, x = twin.queue(), CommandList(twin), twin.allocate(16)
        commands.launch(kernel, 4, [x, FACTOR, COUNT])
        queue.write(x, floats(4))
        queue.submit(commands)
        x.release()  # and the rest is left to the garbage collector

    gc.collect()
    twin.calls.clear()
    work()
    gc.collect()
    ends = [call.removeprefix("destroy_") for call in twin.calls if call.startswith(("destroy", "free"))]
    assert sorted(ends) == ["event", "event", "free", "kernel", "program", "queue", "recording"]
    assert ends.index("recording") < ends.index("kernel") < ends.index("program")
    assert ends.index("recording") < ends.index("free")


def test_handles_cannot_be_pickled_but_errors_can(device):
    with pytest.raises(TypeError, match="cannot be copied"):
        pickle.dumps(device.allocate(4))
    error = pickle.loads(pickle.dumps(DeviceError("words", ErrorCode.INVALID_SIZE)))
    assert (str(error), error.code) == ("words", 49)


@pytest.mark.toolchain
def test_error_codes_are_unified_runtimes():
    toolchains.x86_only("Intel's Unified Runtime wheel")
    header = toolchains.require("unified_runtime/include/unified-runtime/ur_api.h").read_text()
    theirs = {name: int(number, 0) for name, number in re.findall(r"UR_RESULT_ERROR_(\w+) =\s+(\w+),", header)}
    assert {code.name: code.value for code in ErrorCode} == {code.name: theirs.get(code.name) for code in ErrorCode}
