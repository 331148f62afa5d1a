"""DequantizePacked, which decodes GGUF's block formats. Each decoder takes all blocks at once, as [block, byte].

The decoders build graph nodes, since the bytes may be an input. `graph/block_formats.py` reads some of the same formats
in NumPy, at compile time, for the kernels that keep weights quantized.
"""

import math
from collections.abc import Callable, Sequence

from tilework.core.dtypes import float16, float32, int8, int32, uint16
from tilework.core.errors import require, supported
from tilework.graph.block_formats import IQ4_LEVELS
from tilework.graph.builder import Tensor, concatenate, constant, where
from tilework.importer.data_dependent_sizes import array
from tilework.importer.element_types import convert, decode, element_type
from tilework.importer.registry import operator
from tilework.system.stored_types import dtype_named

_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _bytes(blocks: Tensor, start: int, count: int) -> Tensor:
    return blocks.slice(1, start, count).cast(int32)


def _signed(blocks: Tensor, start: int, count: int) -> Tensor:
    return blocks.slice(1, start, count).cast(int8).cast(int32)


def _little_endian(blocks: Tensor, start: int, size: int) -> Tensor:
    """Read an integer of `size` bytes from each block."""
    return (_bytes(blocks, start, size) << constant(range(0, 8 * size, 8), int32)).sum([1])


def _float16(blocks: Tensor, start: int) -> Tensor:
    return _little_endian(blocks, start, 2).cast(uint16).bitcast(float16).cast(float32)


def _bit_fields(blocks: Tensor, start: int, count: int, bits: int, run: int) -> Tensor:
    """Split `count` bytes of each block into fields of `bits` bits.

    Within each `run` of bytes, the lowest field of every byte comes first, then the next lowest.
    """
    runs = _bytes(blocks, start, count).reshape([blocks.shape[0], count // run, 1, run])
    fields = runs >> constant(range(0, 8, bits), int32).along(0, 2) & (1 << bits) - 1
    return fields.reshape([blocks.shape[0], count * 8 // bits])


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Compute `codes * scales + offsets`, where each scale and offset covers an equal run of the codes."""
    parts = codes.cast(float32).reshape([*scales.shape, codes.shape[1] // scales.shape[1]]) * scales.unsqueeze(2)
    return parts + offsets.unsqueeze(2) if offsets else parts


def _looked_up(table: Sequence[int], codes: Tensor) -> Tensor:
    return constant(table, float32).take(codes, 0)


def _five_bits(b: Tensor, start: int) -> Tensor:
    """Read 5-bit codes, stored as 4 bytes of high bits and then 16 bytes of low nibbles."""
    return _bit_fields(b, start + 4, 16, 4, 16) | _bit_fields(b, start, 4, 1, 1) << 4


def _with_six_bit_scales(b: Tensor, codes: Tensor) -> Tensor:
    """Scale the codes of Q4_K or Q5_K, whose sub-blocks each have a 6-bit scale and a 6-bit minimum."""
    high = _bit_fields(b, 12, 4, 4, 4)
    scales, minimums = (
        concatenate([low & 63, high.slice(1, 4 * at, 4) | low >> 6 << 4], 1).cast(float32)
        for at, low in enumerate((_bytes(b, 4, 4), _bytes(b, 8, 4)))
    )
    return _scaled(codes, _float16(b, 0) * scales, -(_float16(b, 2) * minimums))


def _q2_k(b: Tensor) -> Tensor:
    scales, minimums = (_bytes(b, 0, 16) & 15).cast(float32), (_bytes(b, 0, 16) >> 4).cast(float32)
    return _scaled(_bit_fields(b, 16, 64, 2, 32), _float16(b, 80) * scales, -(_float16(b, 82) * minimums))


def _q3_k(b: Tensor) -> Tensor:
    scales = (_bit_fields(b, 96, 8, 4, 8) | _bit_fields(b, 104, 4, 2, 4) << 4) - 32
    return _scaled(
        (_bit_fields(b, 32, 64, 2, 32) | _bit_fields(b, 0, 32, 1, 32) << 2) - 4, _float16(b, 108) * scales.cast(float32)
    )


def _q6_k(b: Tensor) -> Tensor:
    codes = (_bit_fields(b, 0, 128, 4, 64) | _bit_fields(b, 128, 64, 2, 32) << 4) - 32
    return _scaled(codes, _float16(b, 208) * _signed(b, 192, 16).cast(float32))


def _iq4_xs(b: Tensor) -> Tensor:
    scales = (_bit_fields(b, 4, 4, 4, 1) | _bit_fields(b, 2, 2, 2, 1) << 4) - 32
    return _scaled(_looked_up(IQ4_LEVELS, _bit_fields(b, 8, 128, 4, 16)), _float16(b, 0) * scales.cast(float32))


def _tq1_0(b: Tensor) -> Tensor:
    """Decode ternary weights. Each byte is a fraction of 256, whose digits in base 3 are the codes."""
    parts = []
    for start, count, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        shifted = _bytes(b, start, count).unsqueeze(1) * constant([3**at for at in range(digits)], int32).along(0, 2)
        parts.append(((shifted & 255) * 3 >> 8).reshape([b.shape[0], digits * count]))
    return _scaled(concatenate(parts, 1) - 1, _float16(b, 52))


def _mxfp4(b: Tensor) -> Tensor:
    exponent = _bytes(b, 0, 1)
    halved = where(exponent < 2, constant(1 << 21, int32) << exponent, exponent - 1 << 23).bitcast(float32)
    return _scaled(_looked_up(_DOUBLED_FLOAT4, _bit_fields(b, 1, 16, 4, 16)), halved)


def _nvfp4(b: Tensor) -> Tensor:
    codes = b.slice(1, 0, 4)
    scales = where(codes.equal(255), 480, decode(codes & 127, dtype_named("float8_e4m3fn")))
    return _scaled(_looked_up(_DOUBLED_FLOAT4, _bit_fields(b, 4, 32, 4, 8)), where(codes.equal(127), 0, scales * 0.5))


# For each format: the elements in a block, the bytes in a block, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[Tensor], Tensor]]] = {
    "q4_0": (32, 18, lambda b: _scaled(_bit_fields(b, 2, 16, 4, 16) - 8, _float16(b, 0))),
    "q4_1": (32, 20, lambda b: _scaled(_bit_fields(b, 4, 16, 4, 16), _float16(b, 0), _float16(b, 2))),
    "q5_0": (32, 22, lambda b: _scaled(_five_bits(b, 2) - 16, _float16(b, 0))),
    "q5_1": (32, 24, lambda b: _scaled(_five_bits(b, 4), _float16(b, 0), _float16(b, 2))),
    "q8_0": (32, 34, lambda b: _scaled(_signed(b, 2, 32), _float16(b, 0))),
    "q8_1": (32, 36, lambda b: _scaled(_signed(b, 4, 32), _float16(b, 0))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _bit_fields(b, 16, 128, 4, 32))),
    "q5_k": (
        256,
        176,
        lambda b: _with_six_bit_scales(b, _bit_fields(b, 48, 128, 4, 32) | _bit_fields(b, 16, 32, 1, 32) << 4),
    ),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _scaled(_signed(b, 4, 256), _little_endian(b, 0, 4).bitcast(float32))),
    "iq4_nl": (32, 18, lambda b: _scaled(_looked_up(IQ4_LEVELS, _bit_fields(b, 2, 16, 4, 16)), _float16(b, 0))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _scaled(_bit_fields(b, 0, 64, 2, 32) - 1, _float16(b, 64))),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
    "q1_0": (128, 18, lambda b: _scaled(_bit_fields(b, 2, 16, 1, 1) * 2 - 1, _float16(b, 0))),
    "q2_0": (64, 18, lambda b: _scaled(_bit_fields(b, 2, 16, 2, 1) - 1, _float16(b, 0))),
}


@operator("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, output_dtype: int = 1, shape: Sequence[int]) -> Tensor:
    supported("format", format, *(f"gguf:{name}" for name in FORMATS))
    elements, size, unpack = FORMATS[format.removeprefix("gguf:")]
    require(min(shape) >= 0 and shape[-1] % elements == 0, f"the rows of {shape} are not whole blocks of {elements}")
    result = unpack(x.reshape([math.prod(shape) // elements, size])).reshape(shape)
    return convert(result if x.value is None else constant(array(result, "weights")), element_type(output_dtype))
