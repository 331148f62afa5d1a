"""The table of block-quantized weight formats: how to unpack each, into one form that the kernels take.

In every format a weight is `(code - zero) * scale + offset`, where a *group* of neighbours along the summed axis shares
a scale and an offset. All of them meet int8 activations in groups of 32, as `block_nodes.quantize_rows` defines.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from tilework.core.errors import ModelError, require

UNIT = 32  # the activations that share a scale, which is also the depth that a kernel unpacks at a time
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_WEIGHTS_AT_ONCE = 1 << 18  # in one step of quantizing, so that its temporaries stay in cache


class Factors(NamedTuple):
    """A scale or offset for each group: `values`, times the `outer` factor of its super-block if the format has one."""

    values: np.ndarray  # [row, group]
    outer: np.ndarray | None = None  # [row, super-block]

    def as_float32(self) -> np.ndarray:
        values = self.values.astype(np.float32)
        if self.outer is None:
            return values
        return np.asarray(values * self.outer.astype(np.float32).repeat(values.shape[1] // self.outer.shape[1], 1))


@dataclass(frozen=True)
class BlockFormat:
    """One way to store quantized weights. Its functions take the arrays of `BlockWeights.data`."""

    name: str
    bits: int  # of a code, as the kernels hold it
    zero: int
    group: int  # 16, or a multiple of 32
    block: int  # weights in one block of the file
    block_bytes: int
    codes: Callable[..., np.ndarray] = field(compare=False, repr=False)  # uint8 [row, block, ...]
    scales: Callable[..., Factors] = field(compare=False, repr=False)
    offsets: Callable[..., Factors] | None = field(default=None, compare=False, repr=False)


def _fields(blocks: np.ndarray, start: int, count: int, bits: int, run: int) -> np.ndarray:
    """Split `count` bytes of each block into fields of `bits` bits.

    Within each `run` of bytes, the lowest field of every byte comes first, then the next lowest.
    """
    runs = blocks[..., start : start + count].reshape(*blocks.shape[:2], count // run, run)
    if run == 1:  # NumPy is slow along short axes
        table = np.arange(256, dtype=np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        fields = table.view(f"u{8 // bits}").ravel()[runs].view(np.uint8)
    else:
        words, mask = np.ascontiguousarray(runs).view(np.uint64), 0x0101010101010101 * ((1 << bits) - 1)
        fields = np.stack([words >> np.uint64(at) & np.uint64(mask) for at in range(0, 8, bits)], 3).view(np.uint8)
    return np.asarray(fields.reshape(*blocks.shape[:2], count * 8 // bits))


def _float16(blocks: np.ndarray, start: int) -> np.ndarray:
    return np.ascontiguousarray(blocks[..., start : start + 2]).view(np.float16)[..., 0]


def _half_at(start: int) -> Callable[[np.ndarray], Factors]:
    return lambda blocks: Factors(_float16(blocks, start))


def _five_bits(blocks: np.ndarray, start: int) -> np.ndarray:
    """Read 5-bit codes, stored as 4 bytes of high bits and then 16 bytes of low nibbles."""
    return np.asarray(_fields(blocks, start + 4, 16, 4, 16) | _fields(blocks, start, 4, 1, 1) << 4)


def _six_bits(blocks: np.ndarray, which: int) -> np.ndarray:
    """Read the eight 6-bit scales (0) or minimums (1) of each block of Q4_K or Q5_K."""
    low, high = blocks[..., 4 + 4 * which : 8 + 4 * which], blocks[..., 12:16] >> 4 * which & 15
    return np.concatenate([low & 63, high | low >> 6 << 4], 2).reshape(len(blocks), 8 * blocks.shape[1])


def _k_scales(blocks: np.ndarray) -> Factors:
    return Factors(_six_bits(blocks, 0), _float16(blocks, 0))


def _k_offsets(blocks: np.ndarray) -> Factors:
    return Factors(_six_bits(blocks, 1), -_float16(blocks, 2))


def _q5_k_codes(blocks: np.ndarray) -> np.ndarray:
    return np.asarray(_fields(blocks, 48, 128, 4, 32) | _fields(blocks, 16, 32, 1, 32) << 4)


def _q6_k_codes(blocks: np.ndarray) -> np.ndarray:
    return np.asarray(_fields(blocks, 0, 128, 4, 64) | _fields(blocks, 128, 64, 2, 32) << 4)


def _q6_k_scales(blocks: np.ndarray) -> Factors:
    return Factors(blocks[..., 192:208].reshape(len(blocks), 16 * blocks.shape[1]).view(np.int8), _float16(blocks, 208))


def _iq4_nl_codes(blocks: np.ndarray) -> np.ndarray:
    """Look the codes up now, since the tile language has no shuffle of bytes. They then take 8 bits each."""
    return np.asarray((np.array(IQ4_LEVELS) + 128).astype(np.uint8)[_fields(blocks, 2, 16, 4, 16)])


# GGML's formats, by their names in a GGUF file. Each has one array, of bytes [row, block, byte].
GGML_FORMATS = {
    each.name: each
    for each in (
        # name, bits, zero, group, block, block_bytes, codes, scales, offsets
        BlockFormat("Q4_0", 4, 8, 32, 32, 18, lambda b: _fields(b, 2, 16, 4, 16), _half_at(0)),
        BlockFormat("Q4_1", 4, 0, 32, 32, 20, lambda b: _fields(b, 4, 16, 4, 16), _half_at(0), _half_at(2)),
        BlockFormat("Q5_0", 5, 16, 32, 32, 22, lambda b: _five_bits(b, 2), _half_at(0)),
        BlockFormat("Q5_1", 5, 0, 32, 32, 24, lambda b: _five_bits(b, 4), _half_at(0), _half_at(2)),
        BlockFormat("Q8_0", 8, 128, 32, 32, 34, lambda b: b[..., 2:] ^ 128, _half_at(0)),
        BlockFormat("Q4_K", 4, 0, 32, 256, 144, lambda b: _fields(b, 16, 128, 4, 32), _k_scales, _k_offsets),
        BlockFormat("Q5_K", 5, 0, 32, 256, 176, _q5_k_codes, _k_scales, _k_offsets),
        BlockFormat("Q6_K", 6, 32, 16, 256, 210, _q6_k_codes, _q6_k_scales),
        BlockFormat("IQ4_NL", 8, 128, 32, 32, 18, _iq4_nl_codes, _half_at(0)),
    )
}


def nbits_format(bits: int, block: int, has_offsets: bool) -> BlockFormat:
    """The format of ONNX's MatMulNBits. Its arrays are bytes [row, block, byte], scales, and any offsets."""

    def codes(data: np.ndarray, *_: np.ndarray) -> np.ndarray:
        return data if bits == 8 else _fields(data, 0, data.shape[2], bits, 1)

    offsets = (lambda *data: Factors(data[2])) if has_offsets else None
    name, zero = f"NBits{bits}{'+offsets' * has_offsets}", 1 << bits - 1
    return BlockFormat(
        name, bits, zero, block, block, block * bits // 8, codes, lambda *data: Factors(data[1]), offsets
    )


@dataclass(frozen=True, eq=False)
class BlockWeights:
    """A block-quantized matrix [outputs, inputs], as its file holds it. The first axis of each array is the outputs."""

    format: BlockFormat
    data: tuple[np.ndarray, ...]

    @staticmethod
    def of_ggml(name: str, raw: np.ndarray) -> BlockWeights:
        """Wrap a GGUF tensor's bytes [outputs, bytes of a row], with no copy. Another format is a `ModelError`."""
        if (form := GGML_FORMATS.get(name)) is None:
            raise ModelError(f"the weight format {name} is not supported; these are: {', '.join(GGML_FORMATS)}")
        is_whole = raw.ndim == 2 and raw.dtype == np.uint8 and raw.shape[1] % form.block_bytes == 0
        require(is_whole, f"{raw.dtype}{list(raw.shape)} is not rows of whole {name} blocks")
        return BlockWeights(
            form, (np.asarray(raw).reshape(len(raw), raw.shape[1] // form.block_bytes, form.block_bytes),)
        )

    @staticmethod
    def joined(parts: Sequence[BlockWeights]) -> BlockWeights | None:
        """Stack the rows of several matrices. Returns None if they differ in format or in inputs."""
        if len({(each.format, each.shape[1]) for each in parts}) != 1:
            return None
        return BlockWeights(parts[0].format, tuple(map(np.concatenate, zip(*(x.data for x in parts), strict=True))))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data[0]), self.data[0].shape[1] * self.format.block

    def rows(self, which: slice | np.ndarray) -> BlockWeights:
        return BlockWeights(self.format, tuple(each[which] for each in self.data))

    def codes(self) -> np.ndarray:
        return self.format.codes(*self.data).reshape(self.shape)

    def scales(self) -> Factors:
        return self.format.scales(*self.data)

    def offsets(self) -> Factors | None:
        return self.format.offsets(*self.data) if self.format.offsets else None

    def dequantized(self) -> np.ndarray:
        """The weights in float32."""
        (outputs, inputs), group = self.shape, self.format.group
        codes = self.codes().reshape(outputs, inputs // group, group).astype(np.float32) - self.format.zero
        values = codes * self.scales().as_float32()[..., None]
        if offsets := self.offsets():
            values += offsets.as_float32()[..., None]
        return np.asarray(values.reshape(self.shape))


def quantized(matrix: np.ndarray, kind: Literal["int8", "int4"]) -> BlockWeights:
    """Quantize a float matrix [outputs, inputs] to Q8_0 or Q4_0. Raises `ModelError` if it does not suit them."""
    outputs, inputs = matrix.shape
    require(inputs % UNIT == 0, f"a matrix with {inputs} inputs cannot be quantized in blocks of {UNIT}")
    form, encode = (GGML_FORMATS["Q8_0"], _to_q8_0) if kind == "int8" else (GGML_FORMATS["Q4_0"], _to_q4_0)
    blocks = np.empty((outputs, inputs // UNIT, form.block_bytes), np.uint8)
    step = max(1, _WEIGHTS_AT_ONCE // (inputs or 1))
    for start in range(0, outputs, step):
        part = blocks[start : start + step].reshape(-1, form.block_bytes)
        with np.errstate(all="ignore"):
            # With each block as a column, NumPy's loops are long.
            scales, codes = encode(matrix[start : start + step].astype(np.float32).reshape(-1, UNIT).T.copy())
        require(bool(np.isfinite(scales).all()), "weights that are not finite, or are too large, cannot be quantized")
        part[:, :2], part[:, 2:] = scales[:, None].view(np.uint8), codes.T
    return BlockWeights(form, (blocks,))


def _rounded(x: np.ndarray, scales: np.ndarray, low: int, high: int) -> np.ndarray:
    """The nearest codes, as floats, for the columns of `x` with these scales."""
    codes = x * np.where(scales != 0, 1 / scales.astype(np.float32), np.float32(0))
    return np.asarray(np.clip(np.rint(codes, out=codes), low, high, out=codes))


def _to_q8_0(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = (np.abs(x).max(0) / 127).astype(np.float16)
    return scales, _rounded(x, scales, -127, 127).astype(np.int8).view(np.uint8)


def _to_q4_0(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Try a few scales for each block, fit each to its codes by least squares, and keep the best."""
    high, low = x.max(0), x.min(0)
    peak = np.where(high > -low, high, low)  # it gets the negative side, which has one more code
    best, gain = peak / -8, np.zeros_like(peak)
    for steps in (-8, -7.5, -8.5, -7, -9):
        codes = _rounded(x, peak / steps, -8, 7)
        products, squares = np.einsum("kb,kb->b", codes, x), np.einsum("kb,kb->b", codes, codes)
        is_better = (explained := products * products / squares) > gain
        best, gain = np.where(is_better, products / squares, best), np.where(is_better, explained, gain)
    scales = best.astype(np.float16)
    nibbles = (_rounded(x, scales, -8, 7) + 8).astype(np.uint8)
    return scales, nibbles[:16] | nibbles[16:] << 4
