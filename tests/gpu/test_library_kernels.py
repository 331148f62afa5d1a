"""Every library kernel on CUDA and HIP: compiled by the vendor's compiler, looked at, and run through the adapter."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import gpu_code
import tilework as tw
import tilework.kernels
from drivers import cuda, emulator
from machine_code import ARCHITECTURES, compile_for, dialect_of, disassemble
from small_models import sample
from tilework.backends.hip import metadata

pytestmark = pytest.mark.toolchain

DEVICES = {"sm_90": "cuda:0", "sm_80": "cuda:1", "gfx942": "hip:0", "gfx90a": "hip:1", "gfx1100": "hip:2"}
# What does a product's arithmetic: for float32, float16, int8, and int8 too narrow for the matrix instruction.
_NVIDIA = "FFMA", r"HMMA\.16816\.F32", r"IMMA\.16832\.S8\.S8", r"IDP\.4A\.S8\.S8"
ARITHMETIC = {
    "sm_80": _NVIDIA,
    "sm_90": _NVIDIA,
    "gfx90a": ("v_pk_fma_f32", "v_mfma_f32_16x16x16f16", "v_mfma_i32_16x16x16i8", "v_dot4c?_i32_i8"),
    "gfx942": ("v_pk_fma_f32", "v_mfma_f32_16x16x16_f16", "v_mfma_i32_16x16x32_i8", "v_dot4c?_i32_i8"),
    "gfx1100": ("v_dual_fmac_f32", "v_wmma_f32_16x16x16_f16", "v_wmma_i32_16x16x16_iu8", "v_dot4_i32_iu8"),
}
LOAD_OF_16_BYTES = r"LDG\.E\.128|LDGSTS\.E\.BYPASS\.128|global_load_(dwordx4|b128)"
LOAD_OF_8_BYTES = r"LDG\.E\.64|global_load_(dwordx2|b64)"
# The emulator must find no bank conflict in the main loops of these, on CUDA.
WITHOUT_CONFLICTS = "matmul_float16", "matmul_int8", "conv_float16", "conv_int8", "attention_float16"


def sources_of(label, architecture):
    target = gpu_code.target_for(dialect_of(architecture), architecture, ARCHITECTURES.get(architecture, 32))
    return gpu_code.case_sources(gpu_code.CASES[label], target)


def check_hot_kernel(label, architecture, source, binary):
    instructions = disassemble(architecture, binary)

    def matching(pattern):
        return [each for each in instructions if re.match(pattern, each.opcode)]

    kind = 3 if label == "grouped_conv_int8" else ["float32", "float16", "int8"].index(label.rpartition("_")[2])
    arithmetic = matching(ARITHMETIC[architecture][kind])
    assert arithmetic
    assert matching(LOAD_OF_8_BYTES if label == "batched_matmul_float16" else LOAD_OF_16_BYTES)  # its rows are odd
    if dialect_of(architecture) == "cuda":
        assert not matching("LDL|STL")
    else:
        kernel = metadata.kernels(binary)[source.name]
        assert (kernel[".vgpr_spill_count"], kernel[".private_segment_fixed_size"]) == (0, 0)
        assert kernel[".wavefront_size"] == ARCHITECTURES[architecture]
    # The line table leads from the machine code to the kernel's own Python.
    folder = str(Path(tilework.kernels.__file__).parent)
    places = {(each.file, each.line) for each in instructions if each.file.startswith(folder)}
    lines = [Path(file).read_text().splitlines()[line - 1] for file, line in places if line]
    assert any("tl.dot(" in line for line in lines)
    assert any(".load(" in line for line in lines)


@pytest.mark.parametrize(
    ("architecture", "label"), [(x, y) for x in ARCHITECTURES for y in gpu_code.CASES], scope="class"
)
class TestCase:
    """The two tests of a case are neighbours, so that they share one compilation."""

    def test_compiles_to_the_intended_code(self, architecture, label):
        for name, source in sources_of(label, architecture):
            assert "#include" not in source.text
            binary = compile_for(architecture, source.text)
            assert source.name.encode() in binary
            if name in ("matmul", "conv", "attention") and name in label:
                check_hot_kernel(label, architecture, source, binary)

    def test_runs(self, architecture, label, open_gpu):
        open_gpu(DEVICES[architecture])
        case, is_counted = gpu_code.CASES[label], label in WITHOUT_CONFLICTS and architecture.startswith("sm_")
        driver = cuda.emulated_driver() if is_counted and not emulator.real_devices("cuda") else None
        if driver:
            driver.bank_passes()
        case.check(tw.compile(case.model).run(case.feeds)["y"])
        if driver:
            needed, lost = driver.bank_passes()
            assert (needed > 0, lost) == (True, 0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_of_language_models_compile(architecture):
    target = gpu_code.target_for(dialect_of(architecture), architecture, ARCHITECTURES[architecture])
    for _, source in gpu_code.language_model_sources(target):
        assert source.name.encode() in compile_for(architecture, source.text)


@pytest.mark.parametrize(
    ("architecture", "instruction"),
    [
        ("sm_75", r"IDP\.4A"),
        ("sm_120", "IMMA"),
        ("gfx1010", "v_m(ad|ul)"),
        ("gfx1030", "v_dot4"),
        ("gfx1200", "v_dot4"),
    ],
)
def test_other_architectures_get_the_best_int8_instruction_that_the_prelude_has(architecture, instruction):
    ((_, source),) = sources_of("matmul_int8", architecture)
    opcodes = {each.opcode for each in disassemble(architecture, compile_for(architecture, source.text))}
    assert any(re.match(instruction, opcode) for opcode in opcodes)


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_a_full_size_layer_with_a_long_epilogue_does_not_spill(architecture):
    """Left to itself, ptxas spills some of this kernel to get it into 128 registers."""
    constants = {"w": sample([384, 80, 3]), "b": sample([384])}
    case = gpu_code.Case("c = Conv<pads = [1, 1]>(x, w, b)  y = Gelu(c)", {"x": sample([1, 80, 3000])}, constants)
    target = gpu_code.target_for(dialect_of(architecture), architecture, ARCHITECTURES[architecture])
    source = dict(gpu_code.case_sources(case, replace(target, compute_units=132)))["conv"]
    check_hot_kernel("conv_float32", architecture, source, compile_for(architecture, source.text))


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_the_check_for_spills_can_fail(architecture):
    ((_, source),) = sources_of("matmul_int8", architecture)
    head = f"TW_KERNEL({source.threads}) void"
    assert source.text.count(head) == 1
    starved = "__launch_bounds__(1024, 2)" if architecture == "sm_90" else "__attribute__((amdgpu_num_vgpr(32)))"
    text = source.text.replace(head, f'extern "C" __global__ {starved} void')
    with pytest.raises(AssertionError, match=r"LDL\|STL|\(0, 0\)"):
        check_hot_kernel("matmul_int8", architecture, source, compile_for(architecture, text))


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_a_vendor_does_not_fuse_the_product_of_one_node_with_the_sum_of_another(architecture):
    case = gpu_code.Case("p = Mul(a, b)  y = Sub(p, c)", {name: sample([999]) for name in "abc"})
    target = gpu_code.target_for(dialect_of(architecture), architecture, ARCHITECTURES[architecture])
    ((_, source),) = gpu_code.case_sources(case, target)

    def is_fused(text):
        opcodes = [each.opcode for each in disassemble(architecture, compile_for(architecture, text))]
        return any(re.match("FFMA|v_(pk_)?fmac?_f32", opcode) for opcode in opcodes)

    assert not is_fused(source.text)
    assert is_fused(re.sub(r"= tw_float_rounded_mul\((\w+), (\w+)\)", r"= \1 * \2", source.text))
