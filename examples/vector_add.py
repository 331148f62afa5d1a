"""Vector addition, in both styles of the language.

A kernel describes one *program*, which handles one block of the data. A launch runs a grid of programs, on every core
of the CPU, or on the GPU that TILEWORK_DEVICE names.
"""

import numpy as np

import tilework as tw
import tilework.language as tl


@tw.jit
def add_by_pointer(x, y, out, length, BLOCK: tl.constexpr):
    """Triton's style: an array is the address of its first element, and a mask keeps the last block inside."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < length
    tl.store(out + offsets, tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)


@tw.jit
def add_by_array(x, y, out, BLOCK: tl.constexpr):
    """An array also knows its shape and strides, so it can clip a tile at its own edge."""
    start = tl.program_id(0) * BLOCK
    out.store([start], x.load([start], [BLOCK]) + y.load([start], [BLOCK]))


def main():
    x, y = np.random.default_rng(0).random((2, 100_003), np.float32)
    first, second = np.empty_like(x), np.empty_like(x)

    # A constexpr is compiled in, so it can size a tile. Any size will do, not only a power of two.
    add_by_pointer[(tw.cdiv(len(x), 1024),)](x, y, first, len(x), BLOCK=1024)
    # The grid may be a function of the arguments. The launch returns the compiled kernel.
    compiled = add_by_array[lambda meta: (tw.cdiv(len(x), meta["BLOCK"]),)](x[::-1], y, second, BLOCK=1000)

    np.testing.assert_array_equal(first, x + y)
    np.testing.assert_array_equal(second, x[::-1] + y)
    print("Both sums are right. The stages in compiled.asm are:", ", ".join(compiled.asm))


if __name__ == "__main__":
    main()
