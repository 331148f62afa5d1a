"""Programs: their three forms, building, linking and queries."""

import numpy as np
import pytest

from runtime_checks import fails_with
from tilework.runtime import BuildStatus, Program

KERNELS = ["add", "place", "scale"]
PROPERTIES = ["source", "il", "binary", "kernel_names", "device", "build_status", "build_options", "build_log"]
VALUES = np.arange(5, dtype=np.float32)


@pytest.fixture
def scales(queue, upload, download):
    """Whether a kernel does what `scale` should."""

    def check(kernel):
        queue.launch(kernel, 5, [x := upload(VALUES), np.float32(3), np.int64(5)])
        return np.array_equal(download(x), 3 * VALUES)

    return check


def test_source_comes_back_exactly(driver, device):
    text = f"\r\n  {driver.SOURCE}\t\n\n{';' if device.kind == 'cpu' else '//'} größe ✓"
    program = Program.from_source(device, text)
    assert (program.source, program.il, program.binary, program.device) == (text, None, None, device)
    assert (program.build_status, program.build_options, program.build_log) == (BuildStatus.NONE, "", "")
    assert program.build() is program
    assert (program.source, program.il, program.build_status) == (text, None, BuildStatus.SUCCESS)


def test_kernel_names_are_a_list(program):
    assert isinstance(program.kernel_names, list)
    assert sorted(program.kernel_names) == KERNELS
    program.kernel_names.clear()
    assert [program.kernel(name).name for name in KERNELS] == KERNELS


def test_binary_loads_again(device, program, scales):
    data = bytearray(program.binary)
    again = Program.from_binary(device, data)
    data[:] = bytes(len(data))  # the program has its own copy
    assert (again.source, again.il, again.binary) == (None, None, program.binary)
    assert sorted(again.build().kernel_names) == KERNELS
    assert scales(again.kernel("scale"))
    assert scales(Program.from_binary(device, again.binary).build().kernel("scale"))


def test_il_comes_back_exactly_and_runs(driver, device, scales):
    if "il" not in device.limits.features:
        with fails_with("UNSUPPORTED_FEATURE"):
            Program.from_il(device, b"any IL").build()
        return
    program = Program.from_il(device, il := driver.il())
    assert (program.source, program.il, program.binary) == (None, il, None)
    program.build()
    assert (program.source, program.il, sorted(program.kernel_names)) == (None, il, KERNELS)
    assert scales(program.kernel("scale"))
    assert scales(Program.from_binary(device, program.binary).build().kernel("scale"))


def test_failed_build_leaves_the_compilers_words(driver, device):
    program = Program.from_source(device, driver.BROKEN_SOURCE)
    with fails_with("PROGRAM_BUILD_FAILURE", "undefined_name"):
        program.build()
    assert "undefined_name" in program.build_log
    assert (program.build_status, program.source, program.binary) == (BuildStatus.ERROR, driver.BROKEN_SOURCE, None)
    with fails_with("INVALID_PROGRAM_EXECUTABLE"):
        program.kernel("broken")


def test_options_reach_the_compiler(driver, device):
    program = Program.from_source(device, driver.BROKEN_SOURCE)
    with fails_with("PROGRAM_BUILD_FAILURE"):
        program.build("--no-such-option")
    assert program.build_options == "--no-such-option"
    assert program.build_log
    if device.kind != "cpu":  # LLVM IR has no macros
        program.build(["-Dundefined_name=0"])
        assert (program.build_options, program.build_status) == ("-Dundefined_name=0", BuildStatus.SUCCESS)
        assert len(program.kernel_names) == 1


@pytest.mark.parametrize("kept", [0.0, 0.5, 0.9])
def test_damaged_binary_is_refused(device, program, kept):
    damaged = Program.from_binary(device, program.binary[: int(len(program.binary) * kept)] or b"not a binary" * 9)
    with fails_with("INVALID_BINARY"):
        damaged.build()
    assert damaged.build_status is BuildStatus.ERROR
    assert damaged.build_log


@pytest.mark.parametrize("kept", [0.0, 0.5])
def test_damaged_il_is_refused(driver, device, kept):
    has_il = "il" in device.limits.features
    il = driver.il() if has_il else b""
    with fails_with("PROGRAM_BUILD_FAILURE" if has_il else "UNSUPPORTED_FEATURE"):
        Program.from_il(device, il[: int(len(il) * kept)] or b"not an IL" * 8).build()


def test_compile_and_link(driver, device, queue, upload, download):
    parts = [Program.from_source(device, text).compile() for text in (driver.CALLER, driver.CALLEE)]
    assert [part.build_status for part in parts] == [BuildStatus.COMPILED] * 2
    with fails_with("INVALID_PROGRAM_EXECUTABLE"):
        parts[0].kernel("twice")
    # Neither hipRTC nor PoCL gives its linker's words. For hipRTC, the error says how to see them.
    words = "AMD_COMGR_REDIRECT_LOGS" if device.kind == "hip" else "doubled"
    with fails_with("PROGRAM_LINK_FAILURE", "LINK_PROGRAM_FAILURE" if "PoCL" in device.limits.compiler else words):
        Program.link(parts[:1])
    linked = Program.link(parts)
    for part in parts:
        part.release()
    assert (linked.source, linked.il, linked.build_status) == (None, None, BuildStatus.SUCCESS)
    assert linked.kernel_names == ["twice"]
    for each in (linked, Program.from_binary(device, linked.binary).build()):
        queue.launch(each.kernel("twice"), 5, [x := upload(VALUES)])
        np.testing.assert_array_equal(download(x), 2 * VALUES)


def test_failed_compile_leaves_the_compilers_words(driver, device):
    program = Program.from_source(device, driver.BROKEN_SOURCE)
    with fails_with("PROGRAM_BUILD_FAILURE"):
        program.compile()
    assert "undefined_name" in program.build_log


def test_unbuilt_program_has_no_kernels(driver, device, program):
    for unbuilt in (Program.from_source(device, driver.SOURCE), Program.from_binary(device, program.binary)):
        with fails_with("INVALID_PROGRAM_EXECUTABLE"):
            _ = unbuilt.kernel_names
        with fails_with("INVALID_PROGRAM_EXECUTABLE"):
            unbuilt.kernel("add")
        with fails_with("INVALID_PROGRAM_EXECUTABLE"):
            unbuilt.query("kernel_names")


def test_unknown_kernel_is_told_the_names(program):
    with fails_with("INVALID_KERNEL_NAME", "'ad'.*add"):
        program.kernel("ad")


def test_kernel_outlives_its_program(device, program, scales):
    with Program.from_binary(device, program.binary).build() as own:
        kernel = own.kernel("scale")
        own.build()
    assert scales(kernel)


def test_released_program_answers_nothing(driver, device):
    program = Program.from_source(device, driver.SOURCE)
    program.release()
    for name in PROPERTIES:
        with fails_with("INVALID_NULL_HANDLE"):
            getattr(program, name)
        with fails_with("INVALID_NULL_HANDLE"):
            program.query(name)
    for call in (program.build, program.compile, program.release, lambda: program.kernel("add")):
        with fails_with("INVALID_NULL_HANDLE"):
            call()


def test_query_fills_a_destination(driver, device, program):
    expected = {
        "source": driver.SOURCE.encode(),
        "il": b"",
        "binary": program.binary,
        "kernel_names": ";".join(program.kernel_names).encode(),
        "device": device.name.encode(),
        "build_status": b"success",
    }
    for name, data in expected.items():
        room = bytearray(b"?" * (program.query(name) + 2))
        assert program.query(name, room) == len(data)
        assert room == data + b"??"


def test_query_leaves_a_small_destination_alone(program):
    room = bytearray(program.query("source") - 1)
    with fails_with("INVALID_SIZE"):
        program.query("source", room)
    assert not any(room)
