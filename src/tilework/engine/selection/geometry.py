"""Convolution and pooling kernels take three spatial axes, and the channels last. This gets a node there and back."""

from tilework.core.errors import ModelError
from tilework.engine.formulas import Formula
from tilework.engine.steps import Steps
from tilework.graph import nodes
from tilework.kernels.geometry import Geometry

SPACE = 3
LEAST_SYMBOLIC_SIDE = 12  # what the side of an image counts as, however far strides have cut it down


def geometry(node: nodes.Conv | nodes.Pool) -> Geometry:
    window, missing = node.window, SPACE - len(node.window.taps)
    if missing < 0:
        raise ModelError(f"{', '.join(node.origin)}: a window over more than {SPACE} axes is not supported")
    ones, zeros = (1,) * missing, (0,) * missing
    steps = ones + window.taps, ones + window.strides, ones + window.dilations
    return Geometry(*steps, (*zeros, *window.before), (*ones, *window.outputs))


def channels_last(steps: Steps, x: Formula) -> Formula:
    spread = x.reshape((*x.shape[:2], *[1] * (SPACE + 2 - len(x.shape)), *x.shape[2:]))
    return steps.transpose(spread, (0, 2, 3, 4, 1))


def channels_first(steps: Steps, node: nodes.Node, result: Formula) -> Formula:
    return steps.transpose(result, (0, 4, 1, 2, 3)).reshape(node.shape)


def is_pointwise(x: Formula, window: Geometry) -> bool:
    """Whether each output pixel reads just the input pixel at its own place."""
    return {*window.taps, *window.strides} == {1} and set(window.before) == {0} and window.outputs == x.shape[1:-1]
