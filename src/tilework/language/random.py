"""Counter-based random numbers: Philox 4x32, of Salmon and others (2011).

The seed is the key and the offset is the counter, as in Triton, so a number depends on nothing else.
"""

from math import tau

from tilework.core import dtypes
from tilework.core.errors import CompileError
from tilework.language import math
from tilework.language.builtins import maximum
from tilework.language.tiles import Operand, Tile, as_tile

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_BELOW_ONE = (1 - 2.0**-24) * 2.0**-31  # scales a 31-bit integer so that even the greatest rounds to under 1


def _halves(x: Operand) -> tuple[Tile, Tile]:
    """The low and high 32 bits of an integer."""
    if not dtypes.is_integer(as_tile(x).dtype):
        raise CompileError(f"a seed or offset must be an integer, not {as_tile(x).dtype}")
    wide = as_tile(x).to(dtypes.uint64)
    return wide.to(dtypes.uint32), (wide >> 32).to(dtypes.uint32)


def philox(seed: Operand, c0: Operand, c1: Operand, c2: Operand, c3: Operand, n_rounds: int = _ROUNDS) -> list[Tile]:
    """Four uint32 words from a 64-bit key and a counter of four 32-bit words."""
    keys, words = list(_halves(seed)), [_halves(word)[0] for word in (c0, c1, c2, c3)]
    for _ in range(n_rounds):
        products = [word.to(dtypes.uint64) * factor for word, factor in zip(words[::2], _MULTIPLIERS, strict=True)]
        (first_low, first_high), (second_low, second_high) = map(_halves, products)
        words = [second_high ^ words[1] ^ keys[0], second_low, first_high ^ words[3] ^ keys[1], first_low]
        keys = [key + step for key, step in zip(keys, _KEY_STEPS, strict=True)]
    return words


def randint4x(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> tuple[Tile, ...]:
    """Four independent random uint32 for each offset."""
    low, high = _halves(offset)
    return tuple(philox(seed, low, high if as_tile(offset).dtype.itemsize == 8 else 0, 0, 0, n_rounds))


def randint(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> Tile:
    """A random uint32 for each offset."""
    return randint4x(seed, offset, n_rounds)[0]


def uint_to_uniform_float(x: Tile) -> Tile:
    """Convert random 32- or 64-bit words to float32, uniform in [0, 1)."""
    if not dtypes.is_integer(x.dtype) or x.dtype.itemsize < 4:
        raise CompileError(f"uint_to_uniform_float takes 32- and 64-bit integers, not {x.dtype}")
    bits = 8 * x.dtype.itemsize
    signed = x.to(dtypes.int32 if bits == 32 else dtypes.int64)
    return (signed ^ signed >> bits - 1) * (_BELOW_ONE * 2.0 ** (32 - bits))


def rand4x(seed: Operand, offsets: Operand, n_rounds: int = _ROUNDS) -> tuple[Tile, ...]:
    """Four independent random float32 for each offset, uniform in [0, 1)."""
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def rand(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> Tile:
    """A random float32 for each offset, uniform in [0, 1)."""
    return rand4x(seed, offset, n_rounds)[0]


def randn4x(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> tuple[Tile, ...]:
    """Four independent standard normal float32 for each offset, by the Box-Muller transform."""
    uniform = rand4x(seed, offset, n_rounds)
    radii = [math.sqrt(-2.0 * math.log(maximum(x, 1e-7))) for x in uniform[::2]]
    pairs = zip(radii, uniform[1::2], strict=True)
    return tuple(radius * wave(tau * fraction) for radius, fraction in pairs for wave in (math.cos, math.sin))


def randn(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> Tile:
    """A random float32 for each offset, from the standard normal distribution."""
    return randn4x(seed, offset, n_rounds)[0]
