"""Each structure, constant and signature that Python spells out, as a static assertion against the vendor's header."""

import ctypes

import pytest

import toolchains
from drivers import cuda, hip
from drivers.emulator import gxx
from tilework.backends.cuda.adapter import EM_CUDA
from tilework.backends.gpu import dlpack
from tilework.backends.hip import api, driver, metadata
from tilework.backends.streams import elf

pytestmark = pytest.mark.toolchain

# A type is a number: its size, plus 100 if it is a float and 1000 if it is a pointer.
PREAMBLE = """
#include <array>
#include <cstddef>
#include <type_traits>
template <class T> constexpr int kind = sizeof(T) + 100 * std::is_floating_point_v<T> + 1000 * std::is_pointer_v<T>;
template <class Result, class... Each>
constexpr auto parameters(Result (*)(Each...)) { return std::array<int, sizeof...(Each)>{kind<Each>...}; }
"""


def kind(ctype):
    is_pointer = issubclass(ctype, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p)
    return ctypes.sizeof(ctype) + 100 * (ctype is ctypes.c_float) + 1000 * is_pointer


def assert_in_c(headers, facts, *flags):
    lines = [PREAMBLE, *(f"#include <{header}>" for header in headers), *(f"static_assert({x});" for x in facts)]
    gxx("-fsyntax-only", "-w", *flags, "-xc++", "-", source="\n".join(lines))


def layout_facts(structure, name, paths=None):
    yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
    for field, ctype in structure._fields_:
        if not field.startswith("_"):
            member = (paths or {}).get(field, field)
            yield f"offsetof({name}, {member}) == {getattr(structure, field).offset}"
            yield f"sizeof({name}().{member}) == {ctypes.sizeof(ctype)}"


def test_hip():
    structures = [x for x in vars(api).values() if isinstance(x, type) and issubclass(x, ctypes.Structure)]
    facts = [fact for structure in structures for fact in layout_facts(structure, structure.__name__)]
    facts += [f"{name} == {value}" for name, value in api.CONSTANTS.items()]
    facts += [f"{name} != hipSuccess" for name in driver.CODES]
    for name, types in (api.RUNTIME | api.COMPILER).items():
        kinds = ", ".join(str(kind(each)) for each in types)
        facts.append(f"parameters({name}) == std::array<int, {len(types)}>{{{kinds}}}")
    facts.append("std::is_same_v<decltype(__hipGetPCH), void(const char **, unsigned *)>")
    assert len(structures) == 3
    flags = "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__", "-isystem", hip.headers()
    assert_in_c(["hip/hip_runtime_api.h", "hip/hiprtc.h"], facts, *flags)


def test_cuda():
    """Its structures and constants are NVIDIA's own bindings, and the test driver reads them through cuda.h."""
    cuda.load_compiler()
    from tilework.backends.cuda.driver import CODES, cu

    facts = [f"{name} == {int(getattr(cu.CUresult, name))}" for name in CODES]
    assert_in_c(["cuda.h"], facts, "-isystem", toolchains.require("cuda/include/cuda.h").parent)


def test_elf():
    values = {"EM_CUDA": EM_CUDA, "EM_AMDGPU": metadata.EM_AMDGPU, "SHT_NOTE": elf.NOTE, "SHT_NOBITS": elf.NO_BITS}
    values |= {"SHT_LOOS": elf.FIRST_VENDOR_KIND, "sizeof(Elf64_Ehdr)": elf.HEADER.size}
    values |= {"sizeof(Elf64_Shdr)": elf.SECTION.size}
    # Where each byte holds its own offset, a field's low byte is the field's offset.
    for layout, name, fields in [
        (elf.HEADER, "Elf64_Ehdr", "e_machine e_phoff e_shoff e_phentsize e_phnum e_shentsize e_shnum"),
        (elf.SECTION, "Elf64_Shdr", "sh_type sh_offset sh_size"),
    ]:
        for field, value in zip(fields.split(), layout.unpack(bytes(range(layout.size))), strict=True):
            values |= {
                f"offsetof({name}, {field})": value & 0xFF,
                f"sizeof({name}::{field})": (value.bit_length() + 7) // 8,
            }
    assert_in_c(["elf.h"], [f"{name} == {value}" for name, value in values.items()])


def test_dlpack():
    paths = {name: f"device.{name}" for name in ("device_type", "device_id")}
    paths |= {name: f"dtype.{name}" for name in ("code", "bits", "lanes")}
    codes = {kind: code for code, kind in dlpack._KINDS.items()}
    values = {"kDLInt": codes["i"], "kDLUInt": codes["u"], "kDLFloat": codes["f"], "kDLBool": codes["b"]}
    values |= {"kDLCUDA": dlpack.DEVICE_TYPES["cuda"], "kDLROCM": dlpack.DEVICE_TYPES["hip"]}
    values |= {"offsetof(DLManagedTensor, dl_tensor)": 0}
    facts = [*layout_facts(dlpack._Tensor, "DLTensor", paths), *(f"{name} == {n}" for name, n in values.items())]
    assert_in_c(["dlpack.h"], facts, "-isystem", toolchains.require("dlpack/include/dlpack/dlpack.h").parent)


def test_a_wrong_layout_is_noticed():
    with pytest.raises(AssertionError, match="static assertion failed"):
        assert_in_c(["elf.h"], ["offsetof(Elf64_Ehdr, e_machine) == 16"])
