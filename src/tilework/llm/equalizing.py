"""Equalizes the columns of a decoder's matrices before they are quantized, with no calibration data.

A block of 32 weights along a row shares one scale, so a column of large weights costs its neighbours their precision.
Dividing a column by a factor changes nothing if its input is multiplied by the same, and every matrix has something
before it that can do that for free: a norm's weight, or the rows of another matrix. This is cross-layer equalization.
"""

from dataclasses import replace

import numpy as np

from tilework.llm.checkpoint import Config, LayerWeights, Linear, Vector

_LARGEST_FACTOR = 16.0  # it bounds the change in a value, which a float16 cache must hold


def equalized(layer: LayerWeights, config: Config) -> LayerWeights:
    """A float layer that computes the same as this one, whose matrices each have columns of about one size."""
    attention = _factors(_column_energy(layer.query, layer.key, layer.value))
    mlp, inner = _factors(_column_energy(layer.gate, layer.up)), _factors(_column_energy(layer.down))
    # The heads that share their values must share their factors.
    by_head = _column_energy(layer.output).reshape(config.kv_heads, -1, config.head_size)
    values = _factors(by_head.mean(1, keepdims=True))
    return replace(
        layer,
        attention_norm=layer.attention_norm * attention,
        query=_rescaled(layer.query, attention),
        key=_rescaled(layer.key, attention),
        value=_rescaled(layer.value, attention, values.ravel()),
        output=_rescaled(layer.output, np.broadcast_to(values, by_head.shape).ravel()),
        mlp_norm=layer.mlp_norm * mlp,
        gate=_rescaled(layer.gate, mlp),
        up=_rescaled(layer.up, mlp, inner),
        down=_rescaled(layer.down, inner),
    )


def _column_energy(*linears: Linear) -> Vector:
    """Sum each column's squares over matrices that read one input. Rows are normalized, as each has its own scales."""
    energies = []
    for each in linears:
        squares = np.square(np.asarray(each.matrix), dtype=np.float32)
        energies.append(1 / np.maximum(squares.sum(1), np.finfo(np.float32).tiny) @ squares)
    return np.asarray(np.sum(energies, 0), np.float32)


def _factors(energy: Vector) -> Vector:
    """The size of each column, relative to the mean. A column of zeros is left alone."""
    factors = np.clip(np.sqrt(energy / energy.mean()), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    return np.where(energy > 0, factors, np.float32(1))


def _rescaled(linear: Linear, inputs: Vector, outputs: Vector | None = None) -> Linear:
    """Divide each column by its factor in `inputs`, and multiply each output by its factor in `outputs`."""
    matrix = np.divide(np.asarray(linear.matrix), inputs, dtype=np.float32)
    if outputs is None:
        return Linear(matrix, linear.bias)
    matrix *= outputs[:, None]
    return Linear(matrix, None if linear.bias is None else linear.bias * outputs)
