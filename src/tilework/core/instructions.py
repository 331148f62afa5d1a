"""The table of dot-product and matrix instructions, for every CPU and GPU. Data only.

Kernel selection reads a row's types and cost, and the back ends read how to emit it. A target lists the rows that it
has in `target.instructions`. Plain float multiply-adds are on every target, so they have no row.

A vector dot instruction that accumulates into int32 needs only a new row. For example, AVX-VNNI-INT8 would be

    Instruction("vpdpbssd", "x86_64", "avxvnniint8", (1, 8, 4), *_I8_I8, "llvm.x86.avx2.vpdpbssd.256")

Other forms fit the record, but each also needs its lowering in `backends/cpu/dot.py`:

| Instruction | `shape` | `a`, `b`, `accumulator` | `kind` |
|---|---|---|---|
| AVX-512's `vdpbf16ps` | (1, 16, 2) | bfloat16, bfloat16, float32 | vector |
| Arm i8mm's `smmla` | (2, 2, 8) | int8, int8, int32 | matrix |
| AMX's `tdpbusd` | (16, 16, 64) | uint8, int8, int32 | tile |
"""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from tilework.core import dtypes

# Where an instruction keeps its result:
#   "vector"  one row of sums, in a CPU's vector register or one GPU thread's register
#   "matrix"  several rows of sums, in a CPU's vector register or spread over the registers of a GPU's warp
#   "tile"    several rows of sums, in a register file that only such instructions use
Kind = Literal["vector", "matrix", "tile"]


class Cost(NamedTuple):
    """What a matmul microkernel's inner loop needs on a CPU beside its accumulators, given how it multiplies."""

    registers_per_vector: int  # for each vector across the register tile
    other_registers: int
    row_cost: float  # of preparing one element of the left operand, in multiply-adds
    latency_bound: bool = False  # each multiply waits for the last sum, so a tile needs enough independent sums
    most_rows: int = 10  # each row takes a general register for its address


MULTIPLY_ADD = Cost(1, 1, 0.1, latency_bound=True)  # one instruction multiplies and accumulates, as for floats
MULTIPLY_THEN_ADD = Cost(1, 2, 0.1)
# It leaves vector registers for widening, which data that could saturate falls back on, and general ones for guards.
SATURATING_PAIRS = Cost(4, 1, 0.6, most_rows=8)
WIDENED_BYTES = Cost(2, 4, 0.6)  # with no instruction for bytes, they are widened to int16 first


@dataclass(frozen=True)
class Instruction:
    """An instruction that computes `acc[m, n] += a[m, k] @ b[k, n]`.

    A vector instruction multiplies lane by lane, and gets that form when its `a` is one word broadcast to all lanes.
    Types are given by name, since NumPy has no bfloat16.
    """

    name: str  # the vendor's mnemonic
    family: str  # a CPU's architecture, or a GPU's dialect
    requires: str  # a CPU's feature as LLVM spells it, or a regular expression for GPU architectures
    shape: tuple[int, int, int]  # the m, n and k of one call of `function`
    a: str
    b: str
    accumulator: str
    function: str  # what emits it: an LLVM intrinsic, or a function of the dialect's prelude
    _: KW_ONLY
    kind: Kind = "vector"
    accumulates: bool = True  # if not, it takes no accumulator and returns `a @ b`
    saturates: bool = False  # it clamps sums that overflow, so it is exact only under a dot's `pairs_fit` promise
    cost: Cost = MULTIPLY_ADD  # no GPU's cost model reads it

    @property
    def packing(self) -> int:
        """How many elements of an operand, neighbours along k, share one 32-bit word."""
        return 4 // dtypes.itemsize(self.a)

    @property
    def result_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * dtypes.itemsize(self.accumulator)


_U8_I8, _I8_I8, _U8_U8 = ("uint8", "int8", "int32"), ("int8", "int8", "int32"), ("uint8", "uint8", "int32")
_F16_F16, _BF16_BF16 = ("float16", "float16", "float32"), ("bfloat16", "bfloat16", "float32")
_AMPERE_ON, _CDNA = r"sm_([89]\d|\d\d\d)\w*", "gfx90a|gfx942"
_RDNA3 = r"gfx11[05]\d"  # not gfx117x, whose WMMA has the narrower operands of gfx12 and other builtins


def _pmaddubsw(feature: str, n: int, intrinsic: str) -> Instruction:
    return Instruction(
        *("vpmaddubsw", "x86_64", feature, (1, n, 2), "uint8", "int8", "int16", intrinsic),
        accumulates=False,
        saturates=True,
        cost=SATURATING_PAIRS,
    )


def _pmaddwd(feature: str, n: int, intrinsic: str) -> Instruction:
    return Instruction(
        *("pmaddwd", "x86_64", feature, (1, n, 2), "int16", "int16", "int32", intrinsic),
        accumulates=False,
        cost=MULTIPLY_THEN_ADD,
    )


# Among the rows for the same types that a target has, the first is the fastest.
INSTRUCTIONS = (
    Instruction("vpdpbusd", "x86_64", "avx512vnni", (1, 16, 4), *_U8_I8, "llvm.x86.avx512.vpdpbusd.512"),
    Instruction("vpdpbusd", "x86_64", "avxvnni", (1, 8, 4), *_U8_I8, "llvm.x86.avx512.vpdpbusd.256"),
    _pmaddubsw("avx512bw", 32, "llvm.x86.avx512.pmaddubs.w.512"),
    _pmaddubsw("avx2", 16, "llvm.x86.avx2.pmadd.ub.sw"),
    _pmaddwd("avx512bw", 16, "llvm.x86.avx512.pmaddw.d.512"),
    _pmaddwd("avx2", 8, "llvm.x86.avx2.pmadd.wd"),
    _pmaddwd("sse2", 4, "llvm.x86.sse2.pmadd.wd"),
    Instruction("sdot", "aarch64", "dotprod", (1, 4, 4), *_I8_I8, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
    Instruction("udot", "aarch64", "dotprod", (1, 4, 4), *_U8_U8, "llvm.aarch64.neon.udot.v4i32.v16i8"),
    # Where the hardware's shape is smaller than the row's, the prelude's function issues two instructions.
    Instruction("mma.m16n8k16", "cuda", _AMPERE_ON, (16, 16, 16), *_F16_F16, "tw_mma_f16", kind="matrix"),
    Instruction("mma.m16n8k16", "cuda", _AMPERE_ON, (16, 16, 16), *_BF16_BF16, "tw_mma_bf16", kind="matrix"),
    Instruction("mma.m16n8k32", "cuda", _AMPERE_ON, (16, 16, 32), *_I8_I8, "tw_mma_i8", kind="matrix"),
    Instruction("v_mfma_f32_16x16x16f16", "hip", _CDNA, (16, 16, 16), *_F16_F16, "tw_mma_f16", kind="matrix"),
    Instruction("v_mfma_f32_16x16x16bf16_1k", "hip", _CDNA, (16, 16, 16), *_BF16_BF16, "tw_mma_bf16", kind="matrix"),
    Instruction("v_mfma_i32_16x16x16i8", "hip", "gfx90a", (16, 16, 32), *_I8_I8, "tw_mma_i8", kind="matrix"),
    Instruction("v_mfma_i32_16x16x32_i8", "hip", "gfx942", (16, 16, 32), *_I8_I8, "tw_mma_i8", kind="matrix"),
    Instruction("v_wmma_f32_16x16x16_f16", "hip", _RDNA3, (16, 16, 16), *_F16_F16, "tw_mma_f16", kind="matrix"),
    Instruction("v_wmma_f32_16x16x16_bf16", "hip", _RDNA3, (16, 16, 16), *_BF16_BF16, "tw_mma_bf16", kind="matrix"),
    Instruction("v_wmma_i32_16x16x16_iu8", "hip", _RDNA3, (16, 16, 32), *_I8_I8, "tw_mma_i8", kind="matrix"),
    # Every GPU has these rows, since the preludes emulate the instruction on a device that lacks it.
    Instruction("dp4a", "cuda", ".*", (1, 1, 4), *_I8_I8, "tw_dot4"),
    Instruction("v_dot4_i32_i8", "hip", ".*", (1, 1, 4), *_I8_I8, "tw_dot4"),
    Instruction("dot", "opencl", ".*", (1, 1, 4), *_I8_I8, "tw_dot4"),
)
