"""Bit operations and random numbers, against Python's integers."""

import itertools

import numpy as np
import pytest

import tilework as tw
import tilework.language as tl
from kernel_checks import extreme_values, results_of

pytestmark = pytest.mark.usefixtures("both_ways")
word_types = pytest.mark.parametrize("dtype", [tl.int32, tl.uint32, tl.int64, tl.uint64], ids=str)


def unsigned(x):
    return x.view(f"u{x.itemsize}").tolist()


def words(dtype, count):
    random = np.random.default_rng(0).integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    return np.concatenate([extreme_values(dtype), random])[:count]


@word_types
def test_fields_take_their_offset_and_width_modulo_the_word(dtype):
    bits = 8 * dtype.itemsize
    counts = [*range(-2, 10), *range(29, 36), *range(61, 68)]
    offset, width = np.array(list(itertools.product(counts, counts)), np.int32).T
    x, field = words(dtype, len(offset))[::-1], words(dtype, len(offset))
    found = results_of(lambda x, f, *at: [tl.bit_extract(x, *at), tl.bit_insert(x, f, *at)], x, field, offset, width)
    assert [each.dtype for each in found] == [dtype, dtype]
    cases = zip(*map(unsigned, (x, field, *found)), (offset % bits).tolist(), (width % bits).tolist(), strict=True)
    for word, new, extracted, inserted, start, length in cases:
        old_bits, new_bits = (f"{each:0{bits}b}"[::-1] for each in (word, new))
        assert extracted == int("0" + old_bits[start : start + length][::-1], 2)
        assert inserted == int((old_bits[:start] + new_bits[:length] + old_bits[start + length :])[:bits][::-1], 2)


@word_types
def test_counts_reversal_and_the_upper_product(dtype):
    def all_of(x, y):
        return [tl.popcount(x), tl.leading_zeros(x), tl.trailing_zeros(x), tl.bit_reverse(x), tl.umulhi(x, y)]

    bits, x = 8 * dtype.itemsize, words(dtype, 600)
    x = np.concatenate([x, dtype.type(1) << np.arange(bits).astype(dtype)])
    for word, other, *found in zip(*map(unsigned, (x, x[::-1], *results_of(all_of, x, x[::-1]))), strict=True):
        text = f"{word:0{bits}b}"
        zeros = [bits - len(text.lstrip("0")), bits - len(text.rstrip("0"))]
        assert found == [text.count("1"), *zeros, int(text[::-1], 2), word * other >> bits]


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (2**64 - 1, [2**32 - 1] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0_A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(key, counter, expected):
    operands = np.array([key], np.uint64), np.array(counter, np.uint32)
    assert np.ravel(results_of(lambda key, c: tl.philox(key, c[0], c[1], c[2], c[3]), *operands)).tolist() == expected


def test_random_numbers_depend_only_on_seed_and_offset_and_have_their_distributions():
    @tw.jit
    def kernel(out, seed, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        for row, values in enumerate([tl.rand(seed, at), tl.randn(seed, at), tl.randint(seed, at) >> 24]):
            out.store([row, tl.program_id(0) * BLOCK], values)

    first, regrouped, reseeded = np.zeros((3, 3, 20_000), np.float32)
    kernel[(20,)](first, 7, 1000)
    kernel[(40,)](regrouped, 7, 500)
    kernel[(20,)](reseeded, 8, 1000)
    np.testing.assert_array_equal(first, regrouped)
    uniform, normal, integers = first
    assert 0 <= uniform.min() < uniform.max() < 1
    np.testing.assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.015)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.5, 0.8413]), [-2, 0, 1], atol=0.06)
    assert len(set(integers)) == 256
    assert abs(np.corrcoef(uniform, reseeded[0])[0, 1]) < 0.03
