"""Chains of views against NumPy: all of them through scheduling, and random ones through compiled kernels.

To try more than the tests do: python tests/support/view_chains.py [--depth 4] [--models 20] [2x3 2x1x2 nx2 ...]
"""

import argparse
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import tilework as tw
from planned_steps import Memory, scheduled
from small_models import model_of, windows
from tilework.backends.cpu.targets import level_target
from tilework.core import dtypes, symbolic
from tilework.core.symbolic import Shape, Size
from tilework.graph import nodes
from tilework.graph.builder import Tensor, constant
from tilework.graph.graph import Graph, operands_first
from tilework.graph.passes.simplify import simplify

# With vectors of two elements, small tensors meet the scheduler's rules about whole vectors and squares.
TARGET = replace(level_target("sse4"), vector_bytes=8)
LENGTHS = 1, 2, 3  # of the named dimension, n
MOST_REPEATED = 8  # elements; a larger tensor is not tiled
MOST_COMPILED = 1000  # elements


class View(NamedTuple):
    kind: str
    shape: Shape  # of the result
    axis: int = 0
    start: Size = 0
    step: int = 1
    order: tuple[int, ...] = ()

    def of_tensor(self, x: Tensor) -> Tensor:
        before, after = x.shape[: self.axis], x.shape[self.axis :]
        match self.kind:
            case "slice":
                return x.slice(self.axis, self.start, self.shape[self.axis], self.step)
            case "gather" if isinstance(after[0], int):
                return x.take(constant(-1, dtypes.int64), self.axis)
            case "gather":  # with an index to check, it would be a kernel
                return x.slice(self.axis, after[0] - 1, 1).reshape(self.shape)
            case "expand":
                return x.broadcast(self.shape)
            case "tile":
                return x.reshape((*before, 1, *after)).broadcast((*before, 2, *after)).reshape(self.shape)
            case "transpose":
                return x.transpose(self.order)
        return x.reshape(self.shape)

    def of_array(self, x: np.ndarray, n: int = 0) -> np.ndarray:
        start, *shape = (symbolic.evaluate(size, {"n": n}) for size in (self.start, *self.shape))
        match self.kind:
            case "slice":
                return x.take(start + self.step * np.arange(shape[self.axis]), self.axis)
            case "gather":
                return x.take(-1, self.axis)
            case "expand":
                return np.broadcast_to(x, shape)
            case "tile":
                return np.concatenate([x, x], self.axis)
            case "transpose":
                return x.transpose(self.order)
        return x.reshape(shape)

    def as_onnx(self, x: str, rank: int) -> tuple[str, list]:
        """The call, and the values of its further inputs."""
        match self.kind:
            case "slice":
                end = 2**63 - 1 if self.step > 0 else -(2**63)
                end = 1 if (self.start, self.step) == (0, 1) else end
                return f"Slice({x}", [[self.start], [end], [self.axis], [self.step]]
            case "gather":
                return f"Gather<axis = {self.axis}>({x}", [-1]
            case "expand":
                return f"Expand({x}", [[size if axis == self.axis else 1 for axis, size in enumerate(self.shape)]]
            case "tile":
                return f"Tile({x}", [[1 + (axis == self.axis) for axis in range(rank)]]
            case "transpose":
                return f"Transpose<perm = {list(self.order)}>({x}", []
        return f"Reshape({x}", [[-1, *self.shape[1:]]]


def views(shape: Shape, expanded: Size, most_repeated: int = MOST_REPEATED) -> Iterator[View]:
    """The views to try on a tensor of this shape. An axis of 1 may grow to `expanded`."""
    total = symbolic.product(shape)
    for axis, size in enumerate(shape):

        def resized(new: Size, axis: int = axis) -> Shape:
            return (*shape[:axis], new, *shape[axis + 1 :])

        yield View("gather", (*shape[:axis], *shape[axis + 1 :]), axis)
        if symbolic.evaluate(total, {"n": 2}) <= most_repeated:
            yield View("tile", resized(2 * size), axis)
        if size == 1:
            yield View("expand", resized(expanded), axis)
            continue
        yield View("slice", resized(1), axis)
        yield View("slice", resized(size - 1), axis, 1)
        yield View("slice", shape, axis, size - 1, -1)
        if size != 2:
            yield View("slice", resized(symbolic.ceil_div(size, 2)), axis, 0, 2)
    for order in list(itertools.permutations(range(len(shape))))[1:]:
        yield View("transpose", tuple(shape[axis] for axis in order), order=order)
    factors = range(1, total + 1) if isinstance(total, int) else (1, 2, *shape, total)
    pairs = [(first, rest) for first in factors if (rest := symbolic.exact_div(total, first)) is not None]
    yield from (View("reshape", new) for new in dict.fromkeys([(total,), *pairs]) if new != shape)


def numbered(shape: tuple[int, ...], modulus: int = 2**20) -> np.ndarray:
    """Whole numbers, so that every sum is exact."""
    return ((np.arange(math.prod(shape), dtype=np.float32) + 1) ** 2 % modulus).reshape(shape)


def _spelling(node: nodes.Node) -> tuple:
    if not isinstance(node, nodes.Slice | nodes.Reshape | nodes.Transpose | nodes.Broadcast):
        return ()
    return type(node), *(_spelling(x) if x is node.x else x for x in node.parameters().values())


def _graph(y: Tensor) -> Graph:
    return Graph(tuple(x for x in operands_first([y.node]) if isinstance(x, nodes.Input)), {"y": y.node})


def _check_plan(graph: Graph, expected: dict[int, np.ndarray], chain: tuple[View, ...]) -> None:
    schedule = scheduled(graph, TARGET)
    steps, inputs, (output,) = schedule.launches, schedule.inputs, schedule.outputs
    for n, wanted in expected.items():
        feeds = [numbered(tuple(symbolic.evaluate(size, {"n": n}) for size in x.shape)) for x in graph.inputs]
        memory = Memory(dict(zip(inputs, feeds, strict=True)), {"n": n})
        for step in steps:
            memory.run(step)
        assert memory[output].tolist() == wanted.ravel().tolist(), f"at n = {n}: {chain}"


def check_every_chain(shape: Shape, depth: int) -> int:
    """Each chain starts at a kernel's result, and ends as an output, in an epilogue, and as a kernel's input.

    Chains that simplify to the same graph fare alike from then on, so one stands for all. Gives how many are left.
    """
    source = Tensor(nodes.Input("x", dtypes.float32, shape)).scan("add", 0)
    lengths = [0] if isinstance(source.size, int) else LENGTHS
    arrays = {n: numbered(tuple(symbolic.evaluate(size, {"n": n}) for size in shape)).cumsum(0) for n in lengths}
    seen, pending = {((), *(x.tobytes() for x in arrays.values()))}, [(source, arrays, ())]
    for x, arrays, shorter in pending:
        for view in views(x.shape, source.size):
            chain, graph = (*shorter, view), simplify(_graph(view.of_tensor(x)))
            # An axis that has turned out empty has no element to pick.
            expected = {n: view.of_array(array, n) for n, array in arrays.items() if array.size}
            y = Tensor(graph.outputs["y"])
            if (state := (_spelling(y.node), *(array.tobytes() for array in expected.values()))) in seen:
                continue
            seen.add(state)
            pending += [(y, expected, chain)] if len(chain) < depth else []
            _check_plan(graph, expected, chain)
            _check_uses(y, expected, chain)
    return len(seen)


def _check_uses(y: Tensor, expected: dict[int, np.ndarray], chain: tuple[View, ...]) -> None:
    """The first sum is an epilogue of the kernel before the views, and the second of a kernel beside them."""
    y, expected = y.with_rank(y.rank or 1), {n: np.atleast_1d(x) for n, x in expected.items()}
    other = Tensor(nodes.Input("other", dtypes.float32, y.shape))
    _check_plan(simplify(_graph(y + other)), {n: x + numbered(x.shape) for n, x in expected.items()}, chain)
    _check_plan(_graph(y.scan("add", -1) + y), {n: x.cumsum(-1) + x for n, x in expected.items()}, chain)


def _scattered(x: np.ndarray) -> np.ndarray:
    return np.concatenate([x[:-1], x[-1:] + x[:1]])


# What a compiled model does with a view `v`: ONNX text that gives `y`, and NumPy's answer. `w` is a square matrix.
USES = {
    "output": ("y = Identity(v)", lambda v, w: v),
    "epilogue": ("y = Add(v, w0)", lambda v, w: v + w[0]),
    "reduction": ("y = ReduceSum(v, last)", lambda v, w: v.sum(-1, keepdims=True)),
    "scan": ("y = CumSum(v, first)", lambda v, w: v.cumsum(0)),
    "left factor": ("y = MatMul(v, w)", lambda v, w: v @ w),
    "right factor": ("r = Reshape(v, columns)  y = MatMul(w, r)", lambda v, w: w @ v.reshape(len(w), -1)),
    "bytes": ("b = Cast<to = 3>(w)  p = MatMulInteger(v, b)  y = Cast<to = 1>(p)", lambda v, w: v @ w),
    "concat": ("y = Concat<axis = -1>(v, v)", lambda v, w: np.concatenate([v, v], -1)),
    "pad": ("y = Pad(v, pads, , last)", lambda v, w: np.pad(v, [(0, 0)] * (v.ndim - 1) + [(1, 2)])),
    "gather": ("y = Gather<axis = -1>(v, ends)", lambda v, w: v[..., [-1, 0]]),
    "scatter": (
        'u = Slice(v, zero, one)  s = ScatterND<reduction = "add">(v, bottom, u)  y = Concat<axis = 0>(s, v)',
        lambda v, w: np.concatenate([_scattered(v), v]),
    ),
    "conv": (
        "r = Reshape(v, image)  y = Conv<pads = [1, 1]>(r, taps)",
        lambda v, w: windows(v.reshape(1, -1, len(w)), [3], [1], [1], [1, 1]).sum((1, 3))[:, None],
    ),
}
_SIZES = [1, 2, 3], [1, 4, 8], [1, 8, 17]
_NUMBERS = {"last": [-1], "first": 0, "pads": [1, 2], "ends": [-1, 0], "zero": [0], "one": [1], "bottom": [[-1]]}


def random_chain(shape: Shape, rng: random.Random) -> Iterator[View]:
    expanded = rng.choice([math.prod(shape), 8])
    for _ in range(rng.randint(2, 4)):
        choices = [x for x in views(shape, expanded, MOST_COMPILED) if x.shape and math.prod(x.shape) <= MOST_COMPILED]
        kind = rng.choice(sorted({view.kind for view in choices}))
        yield (view := rng.choice([view for view in choices if view.kind == kind]))
        shape = view.shape


def first_element_repeated(shape: Shape, rng: random.Random) -> Iterator[View]:
    """It has the size, type and offset of the buffer beneath it."""
    for axis in range(len(shape)):
        yield View("slice", (1,) * (axis + 1) + shape[axis + 1 :], axis)
    for axis in range(len(shape)):
        yield View("expand", shape[: axis + 1] + (1,) * (len(shape) - axis - 1), axis)


def check_compiled_chains(seed: int, named: bool, chain_of: Callable[..., Iterator[View]] = random_chain) -> None:
    """One model with a chain for each of `USES`. With `named`, the sizes of its inputs are symbolic."""
    rng, lines, inputs, feeds, constants, expected = random.Random(seed), [], {}, {}, dict(_NUMBERS), {}
    for at, (use, (text, answer)) in enumerate(USES.items()):
        shape = tuple(rng.choice(sizes) for sizes in rng.sample(_SIZES, rng.randint(1, 3)))
        dtype = np.uint8 if use == "bytes" else np.float32
        feeds[f"x{at}"] = x = numbered(shape, 23).astype(dtype)
        inputs[f"x{at}"] = dtype, [f"n{at}_{axis}" if named else size for axis, size in enumerate(shape)]
        # Concat's result lies in a buffer, and CumSum's is a kernel's, which may take an epilogue.
        in_buffer = use == "bytes" or rng.random() < 0.3
        v, name = np.concatenate([x, x]) if in_buffer else x.cumsum(0), f"t{at}"
        lines.append(f"{name} = " + (f"Concat<axis = 0>(x{at}, x{at})" if in_buffer else f"CumSum(x{at}, first)"))
        for link, view in enumerate(chain_of(v.shape, rng)):
            call, values = view.as_onnx(name, v.ndim)
            arguments = {f"k{at}_{link}_{place}": value for place, value in enumerate(values)}
            v, name, constants = view.of_array(v), f"t{at}_{link}", constants | arguments
            lines.append(f"{name} = {', '.join([call, *arguments])})")
        v, width = v.astype(np.float32), v.shape[-1]
        w = numbered((width, width), 5)
        own = {"columns": [width, -1], "image": [1, -1, width], "taps": np.ones((1, v.size // width, 3), np.float32)}
        own |= {"w": w, "w0": w[0]}
        constants |= {f"{key}_{at}": value for key, value in own.items()}
        renamed = {key: f"{key}_{at}" for key in [*own, *"ybprsu"]} | {"v": name}
        lines.append(re.sub(r"\w+", lambda word, renamed=renamed: renamed.get(word[0], word[0]), text))
        expected[f"y_{at}"] = answer(v, w)
    model = model_of("\n".join([*lines, "y = Identity(x0)"]), inputs, **constants)
    for name, found in tw.compile(model, outputs=list(expected)).run(feeds).items():
        assert found.shape == expected[name].shape, f"{name} of seed {seed}"
        np.testing.assert_allclose(found, expected[name], 1e-6, err_msg=f"{name} of seed {seed}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--models", type=int, default=0)
    options = parser.parse_args()
    for text in options.shapes:
        sizes = tuple(symbolic.symbol("n") if size == "n" else int(size) for size in text.split("x"))
        print(f"{text}: {check_every_chain(sizes, options.depth)} distinct chains agree", flush=True)
    for each in range(options.models):
        check_compiled_chains(each, named=each % 2 == 1)
        print(f"model {each} agrees", flush=True)
