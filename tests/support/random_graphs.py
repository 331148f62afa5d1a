"""Checks the random graphs of graph_generator.py: compiled, beside the NumPy evaluator and onnx.reference.

`python tests/support/random_graphs.py 5000` checks that many, and `5000 6000` that range.
"""

import contextlib
import sys
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import tilework as tw
from graph_generator import NAMES, RandomGraph
from small_models import softmax, windows
from tilework.graph.evaluate import evaluate
from tilework.importer import import_model

LARGE, SMALL = [(19, 19), (5, 19), (16, 3), (21, 17)], [(1, 1), (2, 2), (3, 2), (0, 4), (2, 0), (7, 1)]
# As a share of the largest element. A float16 result is rounded once, by up to 2**-11.
SLACK = {np.dtype(np.float32): 2e-4, np.dtype(np.float16): 2e-4 + 2**-10}


class Pad(OpRun):
    """onnx.reference cannot crop."""

    def _run(self, x, pads, value, mode):
        ends = pads.reshape(2, -1).T
        kept = x[tuple(slice(max(-a, 0), size - max(-b, 0)) for (a, b), size in zip(ends, x.shape, strict=True))]
        if (np.array(x.shape) + ends.clip(max=0).sum(1) < 0).any():
            return (np.full(x.shape + ends.sum(1), value),)
        return (
            np.pad(kept, ends.clip(0), mode, **{"constant_values": value} if mode == "constant" else {})
            if x.ndim
            else x,
        )


def pooled_windows(x, taps, pads, strides, fill):
    """With each window's elements along the last axis. As in ONNX Runtime, an axis that is too short has one window."""
    rank = len(taps)
    after = np.maximum(pads[rank:], np.subtract(taps, x.shape[2:]) - pads[:rank])
    every = windows(x, taps, strides, [1] * rank, [*pads[:rank], *after], fill)
    return every.reshape(*every.shape[:-rank], -1)


class MaxPool(OpRun):
    """onnx.reference misplaces the padding when every stride is 1."""

    def _run(self, x, kernel_shape, pads, strides, **_):
        return (pooled_windows(x, kernel_shape, pads, strides, -np.inf).max(-1).astype(x.dtype),)


class AveragePool(OpRun):
    """onnx.reference gives nothing for an axis that is shorter than the window."""

    def _run(self, x, kernel_shape, pads, strides, **_):
        sums, counts = (pooled_windows(each, kernel_shape, pads, strides, 0).sum(-1) for each in (x, np.ones_like(x)))
        return ((sums / counts).astype(x.dtype),)


class Slice(OpRun):
    """onnx.reference follows NumPy where the specification clamps a backward slice's start to 0."""

    def _run(self, x, starts, ends, axes, steps=None):
        for start, end, axis, step in zip(starts, ends, axes, [1] * len(axes) if steps is None else steps, strict=True):
            x = x[(*[slice(None)] * axis, slice(max(start, -x.shape[axis]), end, step))]
        return (x,)


class Attention(OpRun):
    """onnx.reference adds its masks, so a NaN in a hidden key spoils the row. This takes one query at a time."""

    def _run(self, q, k, v, mask=None, past_key=None, past_value=None, lengths=None, **options):
        shape, before, after = (*q.shape[:3], k.shape[2]), options["left_window_size"], options["right_window_size"]
        mask = np.array(True) if mask is None else mask
        bias = np.broadcast_to(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask, shape)
        ends = np.broadcast_to(shape[3] if lengths is None else lengths, shape[:1])
        result, cap = np.zeros((*shape[:3], v.shape[3]), q.dtype), options["softcap"]
        k, v = (np.broadcast_to(x, (shape[0], x.shape[1], shape[3], x.shape[3])) for x in (k, v))
        for row, head, at in np.ndindex(shape[:3]):
            place, shared = at if lengths is None else at + ends[row] - shape[2], head * k.shape[1] // shape[1]
            last = min(ends[row] - 1, place if options["is_causal"] else place + after if after >= 0 else shape[3])
            keys = range(max(place - before, 0) if before >= 0 else 0, last + 1)
            if seen := [key for key in keys if bias[row, head, at, key] != -np.inf]:
                scores = k[row, shared, seen] @ q[row, head, at] / q.shape[3] ** 0.5
                scores = (np.tanh(scores / cap) * cap if cap else scores) + bias[row, head, at, seen]
                result[row, head, at] = softmax(scores) @ v[row, shared, seen]
        return (result,)


CORRECTIONS = [Attention, AveragePool, MaxPool, Pad, Slice]


def in_float32(model: onnx.ModelProto) -> onnx.ModelProto:
    """A float16 graph with every float16 widened, since onnx.reference would round after each node."""
    wide = onnx.ModelProto.FromString(model.SerializeToString())
    for info in (*wide.graph.input, *wide.graph.output):
        info.type.tensor_type.elem_type = TensorProto.FLOAT
    for x in wide.graph.initializer:
        if x.data_type == TensorProto.FLOAT16:
            x.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(x).astype(np.float32), x.name))
    for node in wide.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT16:
            node.attribute[0].i = TensorProto.FLOAT
    return wide


def by_reference(graph: RandomGraph, feeds: dict) -> dict:
    model = in_float32(graph.model) if graph.dtype == np.float16 else graph.model
    wide = {name: x.astype(np.float32) for name, x in feeds.items()}
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(model, new_ops=CORRECTIONS).run(None, wide)
        return {info.name: np.asarray(x, graph.dtype) for info, x in zip(model.graph.output, results, strict=True)}


def assert_same(found: dict, expected: dict, where: str) -> None:
    for name, wanted in expected.items():
        slack = SLACK[wanted.dtype] * float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1))
        np.testing.assert_allclose(found[name], wanted, 0, slack, err_msg=f"{name} at {where}", strict=True)


def fill_arena_with_nans(model: tw.Model, feeds: dict) -> None:
    """So that a kernel which reads what nothing has written gives NaN, and not a harmless 0."""
    with contextlib.suppress(tw.InputError):
        model.run({name: np.full_like(x, np.nan) for name, x in feeds.items()})


def check_random_graph(seed: int) -> bool:
    """The compiled model gives what the unoptimized graph does, or refuses the sizes that the importer refuses.

    It runs at large, small and large sizes in turn. It also agrees with onnx.reference at the first sizes where no
    tensor is empty, which that often cannot take. Returns whether there were any.
    """
    graph = RandomGraph(seed)
    model, referenced = tw.compile(graph.model), False
    names = [name for name in NAMES if any(name in info.shape for info in model.inputs)]
    first, last = graph.random.sample(LARGE, 2)
    for sizes in [first, graph.random.choice(SMALL), last] if names else [()]:
        dimensions = dict(zip(names, sizes, strict=False))
        feeds = graph.feeds(dimensions)
        try:
            expected = evaluate(fixed := import_model(graph.model, shapes=dimensions), feeds)
        except (tw.ModelError, tw.InputError):
            expected = None
        fill_arena_with_nans(model, feeds)  # a size of 0 or 1 may have a plan of its own
        fill_arena_with_nans(model, graph.feeds(dict(zip(names, first, strict=False))))
        try:
            found = model.run(feeds)
        except tw.InputError:
            found = None
        assert (found is None) == (expected is None), f"only one side refuses {dimensions}"
        assert_same(found, expected or {}, f"{dimensions}")
        # The importer drops an empty part of a Concat, so its own nodes do not show every empty tensor.
        if (
            expected
            and not referenced
            and not any(0 in x.shape for x in (*fixed.nodes(), *fixed.inputs, *graph.values))
        ):
            assert_same(found, by_reference(graph, feeds), f"{dimensions}, by onnx")
            referenced = True
    return referenced


if __name__ == "__main__":
    outcomes = Counter()
    for number in range(*map(int, sys.argv[1:])):
        try:
            outcomes["agree" if check_random_graph(number) else "agree with the evaluator only"] += 1
        except Exception as error:
            outcomes["fail"] += 1
            print(number, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
    print(dict(outcomes))
