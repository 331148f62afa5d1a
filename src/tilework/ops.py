"""Convolution and matmul on arrays, by the same kernels that compiled models run.

A call compiles once for each set of types, shapes and options. `device` and `threads` are as in `tilework.compile`.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tilework.api import array_calls as calls
from tilework.core import dtypes
from tilework.core.errors import InputError
from tilework.graph import nodes
from tilework.graph.builder import Tensor, constant

__all__ = [
    "conv2d",
    "conv2d_nchwc_int8",
    "matmul",
    "pack_data",
    "pack_kernel",
    "prepare_weights",
    "unpack_data",
    "unpack_kernel",
]

_Ints: TypeAlias = int | Sequence[int]
_BLOCKS = (4, 8, 16)
_NAMED_PADDINGS = {"SAME": None, "VALID": (0, 0, 0, 0)}
_DATA_ORDER, _KERNEL_ORDER = (0, 1, 4, 2, 3), (0, 4, 1, 5, 2, 3)  # puts each block beside the axis that it is cut from


def conv2d_nchwc_int8(
    data: Any,
    kernel: Any,
    *,
    stride: _Ints = 1,
    padding: _Ints | str = 0,
    dilation: _Ints = 1,
    groups: int = 1,
    block: int = 4,
    bias: Any = None,
    relu: bool = False,
    device: str | None = None,
    threads: int | None = None,
) -> Any:
    """The exact int32 convolution of int8 or uint8 `data` with an int8 `kernel`, as [N, O/b, OH, OW, b].

    `data` is [N, C/b, H, W, b] or plain NCHW, and `kernel` [O/b, C/groups/b, KH, KW, b(out), b(in)], plain OIHW, or
    either from `prepare_weights`. The block `b` is 4, 8 or 16; a packed array brings its own. `padding` is one value,
    (vertical, horizontal), (top, left, bottom, right), "VALID" or "SAME". `bias` has an integer for each of O.
    """
    options = _window_options(stride, padding, dilation, groups, relu) | {"block": _block(block)}
    return calls.call(_blocked_conv, {"data": data, "kernel": kernel, "bias": _bias(bias)}, options, device, threads)


def conv2d(
    data: Any,
    kernel: Any,
    *,
    stride: _Ints = 1,
    padding: _Ints | str = 0,
    dilation: _Ints = 1,
    groups: int = 1,
    bias: Any = None,
    relu: bool = False,
    device: str | None = None,
    threads: int | None = None,
) -> Any:
    """Convolve NCHW `data` with an OIHW `kernel`, for any number of channels.

    Floats keep their type, and 8-bit integers give int32.
    """
    options = _window_options(stride, padding, dilation, groups, relu)
    return calls.call(_conv, {"data": data, "kernel": kernel, "bias": _bias(bias)}, options, device, threads)


def matmul(
    a: Any, b: Any, *, bias: Any = None, relu: bool = False, device: str | None = None, threads: int | None = None
) -> Any:
    """`a @ b` as in NumPy, with a `bias` for each column. Floats keep their type, and 8-bit integers give int32."""
    return calls.call(_matmul, {"a": a, "b": b, "bias": _bias(bias)}, {"relu": bool(relu)}, device, threads)


def prepare_weights(weights: Any) -> calls.PreparedWeights:
    """Copy a convolution's `kernel` or a matmul's `b`, so that it is packed for the device once, at its first call."""
    if isinstance(weights, calls.PreparedWeights):
        return weights
    return calls.PreparedWeights(calls.host_array("weights", weights))


def pack_data(data: Any, block: int = 4) -> np.ndarray:
    """Rearrange [N, C, H, W] as [N, C/b, H, W, b]."""
    array = _with_rank("data", data, 4)
    images, channels, *space = array.shape
    split = array.reshape(images, _blocks("input channels", channels, _block(block)), block, *space)
    return split.transpose(np.argsort(_DATA_ORDER)).copy()


def unpack_data(data: Any) -> np.ndarray:
    """Rearrange [N, C/b, H, W, b] as [N, C, H, W]."""
    array = _with_rank("packed data", data, 5)
    return array.transpose(_DATA_ORDER).copy().reshape(_plain_shape(array.shape))


def pack_kernel(kernel: Any, block: int = 4) -> np.ndarray:
    """Rearrange [O, I, KH, KW] as [O/b, I/b, KH, KW, b(out), b(in)]."""
    array, block = _with_rank("kernel", kernel, 4), _block(block)
    filters, depth, *taps = array.shape
    counts = _blocks("output channels", filters, block), _blocks("input channels per group", depth, block)
    return array.reshape(counts[0], block, counts[1], block, *taps).transpose(np.argsort(_KERNEL_ORDER)).copy()


def unpack_kernel(kernel: Any) -> np.ndarray:
    """Rearrange [O/b, I/b, KH, KW, b(out), b(in)] as [O, I, KH, KW]."""
    array = _with_rank("a packed kernel", kernel, 6)
    return array.transpose(_KERNEL_ORDER).copy().reshape(_plain_shape(array.shape))


# The operators, as graphs


def _blocked_conv(data: Tensor, kernel: Tensor, groups: int, block: int, **options: Any) -> Tensor:
    """Build `conv2d_nchwc_int8` as a plain convolution between reshapes."""
    _require(data.dtype in nodes.BYTES, f"data must be int8 or uint8, not {data.dtype}")
    _require(kernel.dtype == dtypes.int8, f"kernel must be int8, not {kernel.dtype}")
    _require(data.rank in (4, 5), f"data must be [N, C/b, H, W, b] or [N, C, H, W], not {data.shape}")
    _require(kernel.rank in (4, 6), f"kernel must be [O/b, I/b, KH, KW, b, b] or [O, I, KH, KW], not {kernel.shape}")
    blocks = {*data.shape[4:], *kernel.shape[4:]} | ({block} - {_BLOCKS[0]}) or {block}
    _require(len(blocks) == 1, f"data of {data.shape}, a kernel of {kernel.shape} and block={block} differ in block")
    block = _block(blocks.pop())
    if data.rank == 5:
        data = data.transpose(_DATA_ORDER).reshape(_plain_shape(data.shape))
    if kernel.rank == 6:
        kernel = kernel.transpose(_KERNEL_ORDER).reshape(_plain_shape(kernel.shape))
    for side, count in (("input", data.shape[1]), ("output", kernel.shape[0])):
        _require(count % groups == 0, f"the {count} {side} channels do not divide into {groups} groups")
        _blocks(f"{side} channels per group", count // groups, block)
    result = _conv(data, kernel, groups=groups, **options)
    images, filters, *space = result.shape
    return result.reshape((images, filters // block, block, *space)).transpose((0, 1, 3, 4, 2))


def _conv(
    data: Tensor,
    kernel: Tensor,
    stride: tuple[int, ...],
    padding: tuple[int, ...] | None,
    dilation: tuple[int, ...],
    groups: int,
    relu: bool,
    bias: Tensor | None = None,
) -> Tensor:
    _require(data.rank == kernel.rank == 4, f"data must be NCHW and kernel OIHW, not {data.shape} and {kernel.shape}")
    taps: Any = kernel.shape[2:]
    sizes: Any = data.shape[2:]
    _require(min(taps) > 0, f"a kernel of shape {kernel.shape} has no taps")
    before, outputs = [], []
    for axis, size in enumerate(sizes):
        span = (taps[axis] - 1) * dilation[axis] + 1
        last_start = (size - 1) // stride[axis] * stride[axis]  # "SAME" has a window at every stride within the data
        total = sum(padding[axis::2]) if padding else max(0, last_start + span - size)
        _require(span <= size + total, f"the kernel spans {span} pixels, but the padded data only {size + total}")
        before.append(padding[axis] if padding else total // 2)
        outputs.append((size + total - span) // stride[axis] + 1)
    if taps == (1, 1) and not any(padding or ()):  # so that pixels which no tap reads are not repacked
        data, stride = data.slice(2, 0, outputs[0], stride[0]).slice(3, 0, outputs[1], stride[1]), (1, 1)
    window = nodes.Window(taps, stride, dilation, tuple(before), tuple(outputs))
    x, weight = _widened(data, kernel)
    sums = Tensor(nodes.Conv(x.node, weight.node, window, groups, constant(0, x.dtype).node))
    return _epilogue(sums, 1, data.dtype, bias, relu)


def _matmul(a: Tensor, b: Tensor, relu: bool, bias: Tensor | None = None) -> Tensor:
    left, right = _widened(a, b)
    sums = left @ right
    return _epilogue(sums, sums.rank - 1 if b.rank > 1 else None, a.dtype, bias, relu)


def _widened(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Cast both operands to the accumulator's type. A pass turns an int32 matmul of bytes into the device's own."""
    if a.dtype in nodes.BYTES and b.dtype in nodes.BYTES:
        return a.cast(dtypes.int32), b.cast(dtypes.int32)
    problem = f"cannot multiply {a.dtype} by {b.dtype}: both must be 8-bit integers, or floats of one type"
    _require(a.dtype == b.dtype and dtypes.is_float(a.dtype), problem)
    wide = np.promote_types(a.dtype, dtypes.float32)
    return a.cast(wide), b.cast(wide)


def _epilogue(sums: Tensor, axis: int | None, operand: dtypes.DType, bias: Tensor | None, relu: bool) -> Tensor:
    """Apply the epilogue: add the bias along `axis`, apply ReLU, and cast floats back to the operands' type."""
    floats = dtypes.is_float(operand)
    if bias:
        count = 1 if axis is None else sums.shape[axis]
        _require(bias.size == count, f"bias has {bias.size} values, but the result has {count} channels")
        fits = dtypes.is_float(bias.dtype) if floats else dtypes.is_integer(bias.dtype)
        _require(fits and (floats or np.can_cast(bias.dtype, sums.dtype)), f"cannot add {bias.dtype} to {sums.dtype}")
        sums += bias.cast(sums.dtype).reshape(()) if axis is None else bias.cast(sums.dtype).along(axis, sums.rank)
    result = sums.clip(low=0) if relu else sums
    return result.cast(operand) if floats else result


# Arguments


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)


def _window_options(stride: _Ints, padding: _Ints | str, dilation: _Ints, groups: int, relu: bool) -> dict[str, Any]:
    """Check and normalize a convolution's options. The padding becomes None for "SAME"."""
    if isinstance(padding, str) and padding.upper() not in _NAMED_PADDINGS:
        raise InputError(f"padding must be integers, 'VALID' or 'SAME', not {padding!r}")
    return {
        "stride": _repeated("stride", stride, 2, 1),
        "padding": _NAMED_PADDINGS[padding.upper()]
        if isinstance(padding, str)
        else _repeated("padding", padding, 4, 0),
        "dilation": _repeated("dilation", dilation, 2, 1),
        "groups": _repeated("groups", groups, 1, 1)[0],
        "relu": bool(relu),
    }


def _repeated(name: str, given: Any, length: int, least: int) -> tuple[int, ...]:
    """Check that an option is integers of at least `least`, and repeat them to make `length` of them."""
    # The first two cases are only shortcuts, since this runs at every call.
    if type(given) is int and given >= least:
        return (given,) * length
    if type(given) is tuple and len(given) == length and set(map(type, given)) == {int} and min(given) >= least:
        return given
    values = list(given) if isinstance(given, tuple | list) else np.ravel(given).tolist()
    if not values or length % len(values) or not all(isinstance(n, int | np.integer) and n >= least for n in values):
        counts = {1: "an integer", 2: "1 or 2 integers", 4: "1, 2 or 4 integers"}[length]
        raise InputError(f"{name} must be {counts} of at least {least}, not {given!r}")
    return tuple(map(int, values)) * (length // len(values))


def _block(block: Any) -> int:
    if not isinstance(block, int | np.integer) or block not in _BLOCKS:
        raise InputError(f"the block must be 4, 8 or 16, not {block!r}")
    return int(block)


def _blocks(side: str, count: Any, block: int) -> int:
    """The number of blocks in `count` channels, which must be whole."""
    _require(count % block == 0, f"the {side}, {count}, are not a multiple of the block, {block}")
    return int(count // block)


def _bias(bias: Any) -> Any:
    """Narrow an integer bias to int32 if its values fit, since Python's and NumPy's default integers are int64."""
    if not isinstance(bias, np.ndarray | list | tuple | int):
        return bias
    array = calls.host_array("bias", bias)
    if not dtypes.is_integer(array.dtype) or np.can_cast(array.dtype, dtypes.int32):
        return array
    narrow = array.astype(dtypes.int32)
    _require(bool((narrow == array).all()), "bias has a value that does not fit in int32")
    return narrow


def _with_rank(name: str, x: Any, rank: int) -> np.ndarray:
    array = calls.host_array(name, x)
    _require(array.ndim == rank, f"{name} must have {rank} axes, not the shape {array.shape}")
    return array


def _plain_shape(packed: Sequence[Any]) -> tuple[Any, ...]:
    """The NCHW or OIHW shape that a packed shape stands for."""
    filters = packed[0] * packed[4] if len(packed) == 6 else packed[0]
    return filters, packed[1] * packed[-1], packed[2], packed[3]
