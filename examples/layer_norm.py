"""Layer normalization, forward and backward.

With z = (x - mean) / deviation along each row, the layer is y = z * gain + bias. The gradients of the gain and bias
are sums over all rows, so programs must combine their work: each sums some rows, then adds its part atomically.
"""

import numpy as np

import tilework as tw
import tilework.language as tl


@tw.jit
def forward_row(x, gain, bias, y, means, scales, width, epsilon, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside)
    mean = tl.sum(values) / width
    centred = tl.where(inside, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    result = centred * scale * tl.load(gain + columns, inside) + tl.load(bias + columns, inside)
    tl.store(y + row * width + columns, result, inside)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)


@tw.jit
def backward_rows(x, gain, means, scales, dy, dx, d_gain, d_bias, rows, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    gains = tl.load(gain + columns, inside)
    gain_sum, bias_sum = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets, scale = row * width + columns, tl.load(scales + row)
        z = (tl.load(x + offsets, inside) - tl.load(means + row)) * scale
        upstream = tl.load(dy + offsets, inside)  # zero outside, which keeps those columns out of every sum
        dz = upstream * gains
        # Moving x along a constant, or along z itself, does not move z. So those parts of dz are taken out.
        tl.store(dx + offsets, (dz - (tl.sum(dz) + z * tl.sum(dz * z)) / width) * scale, inside)
        gain_sum += upstream * z
        bias_sum += upstream
    tl.atomic_add(d_gain + columns, gain_sum, inside, sem="relaxed")
    tl.atomic_add(d_bias + columns, bias_sum, inside, sem="relaxed")


def forward(x, gain, bias, epsilon=1e-5):
    """For a contiguous matrix. Gives the result, and each row's statistics for the backward pass."""
    (rows, width), y = x.shape, np.empty_like(x)
    statistics = np.empty((2, rows), np.float32)
    forward_row[(rows,)](x, gain, bias, y, *statistics, width, epsilon, BLOCK=tw.next_power_of_2(width))
    return y, statistics


def backward(x, gain, statistics, dy, programs=16):
    (rows, width), gradients = x.shape, (np.empty_like(x), np.zeros_like(gain), np.zeros_like(gain))
    backward_rows[(programs,)](x, gain, *statistics, dy, *gradients, rows, width, BLOCK=tw.next_power_of_2(width))
    return gradients


def reference(x, gain, bias):
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5) * gain + bias


def main():
    rng = np.random.default_rng(0)
    (x, dy), (gain, bias) = rng.standard_normal((2, 50, 300), np.float32), rng.standard_normal((2, 300), np.float32)
    y, statistics = forward(x, gain, bias)
    np.testing.assert_allclose(y, reference(x, gain, bias), atol=1e-5)

    # Each gradient must predict how the loss, sum(y * dy), moves along a random direction.
    for at, gradient in enumerate(backward(x, gain, statistics, dy)):
        step, losses = 1e-6 * rng.standard_normal(gradient.shape), []
        for sign in (1, -1):
            inputs = [each.astype(np.float64) for each in (x, gain, bias)]
            inputs[at] += sign * step
            losses.append((reference(*inputs) * dy).sum())
        np.testing.assert_allclose((gradient * step).sum(), (losses[0] - losses[1]) / 2, rtol=1e-4)
    print("The result and all three gradients are right.")


if __name__ == "__main__":
    main()
