"""Extracts the 4 bits at offset 8 from each of a million values."""

import numpy as np

import tilework as tw
import tilework.language as tl


@tw.jit
def extract(x, out, offset, width, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    out.store([start], tl.bit_extract(x.load([start], [BLOCK]), offset, width))


def main():
    x = np.arange(1_000_000, dtype=np.uint32)
    out = np.empty_like(x)
    extract[(tw.cdiv(len(x), 1024),)](x, out, 8, 4, BLOCK=1024)
    np.testing.assert_array_equal(out, (x & 0xF00) >> 8)
    print(f"All {len(x):,} fields are right.")


if __name__ == "__main__":
    main()
