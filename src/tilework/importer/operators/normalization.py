"""Norms and softmaxes."""

from collections.abc import Callable, Sequence

from tilework.core import dtypes
from tilework.core.errors import require, supported
from tilework.graph.builder import Tensor, iota, where
from tilework.graph.scaling import fold_leaves_range
from tilework.importer.element_types import as_result, convert, element_type, type_of
from tilework.importer.operators.arithmetic import log1p
from tilework.importer.operators.conv import per_channel
from tilework.importer.operators.layout import flatten
from tilework.importer.operators.reductions import arg_max
from tilework.importer.registry import operator
from tilework.system.limits import unrolled


@operator("BatchNormalization", widens=True)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
    opset: int,
) -> list[Tensor]:
    given = [each.cast(x.dtype) for each in (scale, bias, mean, variance)]
    spatial = spatial or scale.rank == 1  # before opset 7 there was one value for each channel in either case
    gain, shift, centre, spread = (per_channel(each, x) if spatial else each.unsqueeze(0) for each in given)
    statistics = []
    if training_mode or (opset < 14 and outputs > 1):
        axes = [axis for axis in range(x.rank) if axis != 1] if spatial else [0]
        centre = x.mean(axes)
        spread = _mean_square(x - centre, axes)
        own = [each.reshape(mean.shape).cast(mean.dtype) for each in (centre, spread)]
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), own, strict=True)]
        statistics = running + own
    deviation = (spread + epsilon).sqrt()
    factor = gain / deviation
    offset = centre * factor
    if fold_leaves_range(gain, deviation, factor) or fold_leaves_range(centre, factor, offset):
        return [(x - centre) / deviation * gain + shift, *statistics]
    return [x * factor + (shift - offset), *statistics]


@operator("LayerNormalization", widens=True, typed_by=1)
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    axes, stash = range(x.axis(axis), x.rank), element_type(stash_type)
    scaled = _stashed(x, stash_type).normalize(axes, epsilon).cast(scale.dtype) * scale
    mean = x.mean(axes)
    inverse_deviation = 1 / (_mean_square(x - mean, axes) + epsilon).sqrt()
    return [scaled + bias if bias else scaled, convert(mean, stash), convert(inverse_deviation, stash)]


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """Cast `x` to the type that statistics are computed in: ONNX's `stash_type`, but at least float32."""
    return x.cast(dtypes.float64 if dtypes.float64 in (x.dtype, element_type(stash_type)) else dtypes.float32)


@operator("RMSNormalization", widens=True, typed_by=1)
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    wide = _stashed(x, stash_type)
    unit = wide / (_mean_square(wide, range(x.axis(axis), x.rank)) + epsilon).sqrt()
    return as_result(unit.cast(scale.dtype) * scale, type_of(scale))


@operator("SimplifiedLayerNormalization", widens=True, typed_by=1)
def simplified_layer_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    """ONNX Runtime's RMS norm, which also outputs the reciprocal of each root mean square."""
    inverse = 1 / (_mean_square(x, range(x.axis(axis), x.rank)) + epsilon).sqrt()
    result = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [result, convert(inverse, element_type(stash_type))]


@operator("InstanceNormalization", widens=True)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require(x.rank > 2, f"the input {x.shape} has no spatial axis")
    return x.normalize(range(2, x.rank), epsilon) * per_channel(scale, x) + per_channel(bias, x)


@operator("GroupNormalization", widens=True)
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Tensor:
    groups = x.reshape([x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]])
    unit = _stashed(groups, stash_type).normalize(range(2, groups.rank), epsilon).cast(x.dtype)
    if opset >= 21:  # before, there was one scale and bias per group
        unit = unit.reshape(x.shape)
    return (unit * per_channel(scale, unit) + per_channel(bias, unit)).reshape(x.shape)


@operator("MeanVarianceNormalization", widens=True)
def mean_variance_norm(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    axes = axes or range(x.rank)
    centred = x - x.mean(axes)
    return centred / (_mean_square(centred, axes).sqrt() + epsilon)


@operator("LpNormalization", widens=True)
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    supported("p", p, 1, 2)
    length = abs(x).sum([axis]) if p == 1 else (x * x).sum([axis]).sqrt()
    return where(length.equal(0), 0, x / length)


@operator("LRN", widens=True)
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    require(size > 0, f"size={size} is not positive")
    spatial = [0] * (x.rank - 2)
    squares = (x * x).pad([0, (size - 1) // 2, *spatial], [0, size // 2, *spatial])
    first, *rest = (squares.slice(1, offset, x.shape[1]) for offset in unrolled(size, "channels in a window"))
    return x * (sum(rest, first) * (alpha / size) + bias).apply("pow", -beta)


def _mean_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    return (x * x).mean(axes)


def _along_axis(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int) -> Tensor:
    """Apply a softmax-like function along `axis`. Before opset 13, it covers all the axes from `axis` on."""
    if opset >= 13:
        return function(x, x.axis(-1 if axis is None else axis))
    first = x.axis(min(1, x.rank - 1) if axis is None else axis)
    return function(x, first) if first == x.rank - 1 else function(flatten(x, axis=first), 1).reshape(x.shape)


@operator("Softmax", widens=True)
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return _along_axis(Tensor.softmax, x, axis, opset)


@operator("LogSoftmax", widens=True)
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    def compute(x: Tensor, axis: int) -> Tensor:
        shifted = x - x.reduce("maximum", [axis])
        # Leaving the largest term, 1, out of the sum keeps the digits of a log probability near zero.
        is_peak = shifted.equal(0)
        return shifted - log1p(where(is_peak, 0, shifted.exp()).sum([axis]) + (is_peak.cast(x.dtype).sum([axis]) - 1))

    return _along_axis(compute, x, axis, opset)


@operator("Hardmax", widens=True)
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    def compute(x: Tensor, axis: int) -> Tensor:
        return arg_max(x, axis=axis).equal(iota(x.shape[axis]).along(axis, x.rank)).cast(x.dtype)

    return _along_axis(compute, x, axis, opset)
