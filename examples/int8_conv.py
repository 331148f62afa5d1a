"""A quantized convolution, with exact integer sums.

A convolution is a matrix product whose rows are pixels. No matrix of patches is ever built: an index may be a tile, so
each row of a load has an address of its own. Four channels travel in one 32-bit word, which is the form that the int8
instructions of CPUs and GPUs take.
"""

import numpy as np

import tilework as tw
import tilework.language as tl


@tw.jit
def convolve(x, w, bias, scales, out, width, ZERO: tl.constexpr, PIXELS: tl.constexpr, FILTERS: tl.constexpr):
    """x [height, width, words] by w [taps, taps, words, filters], to out [pixel, filters]. Padding keeps the size."""
    first, start = tl.program_id(0) * PIXELS, tl.program_id(1) * FILTERS
    pixels, reach = first + tl.arange(0, PIXELS)[:, None], w.shape[0] // 2
    rows, columns = pixels // width - reach, pixels % width - reach
    total = tl.broadcast_to(bias.load([start], [FILTERS]), [PIXELS, FILTERS])
    for down in range(w.shape[0]):
        for across in range(w.shape[1]):
            for word in range(w.shape[2]):
                # Padding is a real zero, which is the zero point in each of the four bytes.
                inputs = x.load([rows + down, columns + across, word], [PIXELS, 1], fill=ZERO * 0x01010101)
                total = tl.dot(inputs, w.load([down, across, word, start], [1, FILTERS]), total, packed=True)
    # A store converts to the array's type, and a float saturates to that type's range.
    out.store([first, start], tl.round(total * scales.load([start], [FILTERS])))


def conv(x, zero, w, scales):
    """x is uint8 [height, width, channels], w is int8 [taps, taps, channels, filters], and 4 divides the channels."""
    (height, width, _), filters = x.shape, w.shape[-1]
    packed = np.ascontiguousarray(w.swapaxes(2, 3)).view(np.int32).swapaxes(2, 3).copy()
    bias = -zero * w.sum(axis=(0, 1, 2), dtype=np.int32)  # sum((x - zero) * w) is sum(x * w) - zero * sum(w)
    out, grid = np.empty((height * width, filters), np.int8), (tw.cdiv(height * width, 4), tw.cdiv(filters, 16))
    convolve[grid](x.view(np.uint32), packed, bias, scales, out, width, zero, PIXELS=4, FILTERS=16)
    return out.reshape(height, width, filters)


def main():
    rng, zero = np.random.default_rng(0), 131
    x, w = rng.integers(0, 256, (9, 11, 12), np.uint8), rng.integers(-128, 128, (3, 3, 12, 21), np.int8)
    scales = rng.uniform(1e-3, 2e-3, 21).astype(np.float32)
    padded = np.pad(x.astype(np.int32) - zero, [(1, 1), (1, 1), (0, 0)])
    sums = np.einsum("yxcij,ijcf->yxf", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1)), w)
    expected = np.rint(sums.astype(np.float32) * scales).clip(-128, 127)
    np.testing.assert_array_equal(conv(x, zero, w, scales), expected)
    print("The convolution is right, bit for bit.")


if __name__ == "__main__":
    main()
