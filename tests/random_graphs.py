"""Seeded random ONNX graphs, made to stress fusion, layouts and the memory plan.

Every operation is continuous, or else reads only exact values, so that rounding never decides a result.
`python tests/random_graphs.py 5000` checks that many.
"""

import math
import random
import sys
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import tilework as tw
from small_models import windows
from tilework.core.symbolic import Shape, symbol
from tilework.graph.evaluate import evaluate
from tilework.importer import import_model

NAMES = ("n", "m")
SIZES = (1, 2, 3, 4, 4, 6, 8, 8, 16, 17, 32, 40)
MOST_ELEMENTS = 40_000


class Value(NamedTuple):
    name: str
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)


class RandomGraph:
    """Each method in MOVES adds a few nodes that read `x`, and gives the name of their result, or None."""

    def __init__(self, seed: int) -> None:
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.symbolic = self.random.random() < 0.5
        self.nodes, self.inputs, self.constants = [], [], []
        shape = self.random_shape()
        self.values = [Value(self.input(shape), shape)]
        for _ in range(self.random.randint(3, 14)):
            self.grow()
        names = [self.values[-1].name, *(value.name for value in self.random.choices(self.values, k=seed % 4))]
        names += [self.constant((2, 3))] * (seed % 11 == 0)
        self.model = self.with_outputs(
            [self.node("Identity", name) if names.count(name) > 1 else name for name in names]
        )

    def with_outputs(self, names: list[str]) -> onnx.ModelProto:
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        needed = set(names)
        for node in reversed(self.nodes):
            needed.update(node.input if node.output[0] in needed else ())
        graph = helper.make_graph(
            [node for node in self.nodes if node.output[0] in needed], "random", self.inputs, outputs, self.constants
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])

    def grow(self) -> None:
        for _ in range(10):
            counts = len(self.nodes), len(self.inputs), len(self.constants)
            x = self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)
            if name := getattr(self, self.random.choice(MOVES))(x):
                try:
                    shape = import_model(self.with_outputs([name])).outputs[name].shape
                except tw.ModelError:
                    shape = None
                if shape is not None and len(shape) <= 5 and elements(shape) <= MOST_ELEMENTS:
                    return self.values.append(Value(name, shape))
            del self.nodes[counts[0] :], self.inputs[counts[1] :], self.constants[counts[2] :]

    def feeds(self, dimensions: dict[str, int]) -> dict[str, np.ndarray]:
        shapes = {
            x.name: [dimensions.get(dim.dim_param, dim.dim_value) for dim in x.type.tensor_type.shape.dim]
            for x in self.inputs
        }
        return {name: self.eighths(shape) for name, shape in shapes.items()}

    # Parts

    def eighths(self, shape) -> np.ndarray:
        return np.asarray(self.numbers.integers(-12, 13, shape) / 8, np.float32)

    def size(self):
        named = self.symbolic and self.random.random() < 0.35
        return symbol(self.random.choice(NAMES)) if named else self.random.choice(SIZES)

    def random_shape(self) -> Shape:
        shape = tuple(self.size() for _ in range(self.random.choice([1, 2, 2, 3, 3, 4, 4, 4])))
        return shape if elements(shape) <= MOST_ELEMENTS // 4 else self.random_shape()

    def node(self, op: str, *inputs: str, **attributes) -> str:
        self.nodes.append(helper.make_node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def literal(self, value, dtype=np.int64) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def constant(self, shape, scale: float = 1) -> str:
        return self.literal(self.eighths(shape) * scale, np.float32)

    def input(self, shape: Shape) -> str:
        sizes = [size if isinstance(size, int) else str(size) if str(size) in NAMES else 1 for size in shape]
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", TensorProto.FLOAT, sizes))
        return self.inputs[-1].name

    def operand(self, shape: Shape, scale: float = 1) -> str:
        """A new tensor of this shape: a constant, an input, or an input that lies in another order."""
        if all(isinstance(size, int) for size in shape) and self.random.random() < 0.6:
            return self.constant(shape, scale)
        order = self.order(len(shape)) if self.random.random() < 0.3 else list(range(len(shape)))
        x = self.input(tuple(shape[order.index(axis)] for axis in range(len(shape))))
        x = x if order == sorted(order) else self.node("Transpose", x, perm=order)
        return x if scale == 1 else self.node("Mul", x, self.literal(scale, np.float32))

    def order(self, rank: int) -> list[int]:
        return self.random.sample(range(rank), rank)

    def axis(self, x: Value) -> int:
        return self.random.randrange(max(x.rank, 1))

    def narrowed(self, shape: Shape) -> Shape:
        return tuple(size if self.random.random() < 0.5 else 1 for size in shape)

    def partner(self, x: Value) -> str:
        """An earlier value that broadcasts against `x`, if there is one, which makes diamonds."""
        fitting = [
            y.name
            for y in self.values
            if y is not x and all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
        ]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        return self.operand(x.shape if self.random.random() < 0.4 else self.narrowed(x.shape))

    # Moves

    def unary(self, x: Value) -> str:
        return self.node(self.random.choice(["Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Gelu", "HardSwish"]), x.name)

    def binary(self, x: Value) -> str:
        return self.node(
            self.random.choice(["Add", "Sub", "Mul", "Max"]), *self.random.sample([x.name, self.partner(x)], 2)
        )

    def gated(self, x: Value) -> str:
        return self.node("Mul", x.name, self.node("Sigmoid", x.name))

    def where(self, x: Value) -> str:
        condition = self.node("Less", self.input(self.narrowed(x.shape)), self.literal(0, np.float32))
        return self.node("Where", condition, x.name, self.partner(x))

    def widen(self, x: Value) -> str:
        wide = self.node("Cast", x.name, to=TensorProto.DOUBLE)
        return self.node("Cast", self.node("Mul", wide, wide), to=TensorProto.FLOAT)

    def count(self, x: Value) -> str:
        length = self.node("Gather", self.node("Shape", x.name), self.literal(-1))
        steps = self.node("Range", self.literal(0), length, self.literal(1)) if self.random.random() < 0.7 else length
        return self.node("Add", x.name, self.node("Sigmoid", self.node("Cast", steps, to=TensorProto.FLOAT)))

    def transpose(self, x: Value) -> str | None:
        return self.node("Transpose", x.name, perm=self.order(x.rank)) if x.rank > 1 else None

    def mirrored(self, x: Value) -> str | None:
        order = self.order(x.rank)
        return self.node("Add", x.name, self.node("Transpose", x.name, perm=order)) if x.rank > 1 else None

    def reshape(self, x: Value) -> str | None:
        """Regroup some neighbouring axes, which need not follow the old boundaries."""
        start = self.axis(x)
        stop = self.random.randint(start, x.rank)
        static = math.prod(size for size in x.shape[start:stop] if isinstance(size, int))
        factor = self.random.choice([each for each in range(1, 33) if static % each == 0])
        middle = self.node("ReduceProd", self.node("Shape", x.name, start=start, end=stop))
        parts = self.random.sample([self.literal([factor]), self.node("Div", middle, self.literal([factor]))], 2)
        parts = parts if self.random.random() < 0.7 else [middle]
        sizes = self.node(
            "Concat", self.node("Shape", x.name, end=start), *parts, self.node("Shape", x.name, start=stop), axis=0
        )
        return self.node("Reshape", x.name, sizes, allowzero=1)

    def slice(self, x: Value) -> str:
        start, stop, step = self.random.choice(
            [(1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (1, 2, 1), (1, 99, 3), (-2, -99, -2), (0, 4, 1)]
        )
        return self.node("Slice", x.name, *(self.literal([each]) for each in (start, stop, self.axis(x), step)))

    def expand(self, x: Value) -> str:
        sizes = [self.random.choice([1, 3, 16]) if size == 1 else 1 for size in (1, *x.shape)]
        return self.node("Expand", x.name, self.literal(sizes[self.random.randint(0, 1) :]))

    def concat(self, x: Value) -> str:
        axis = self.axis(x)
        fitting = [
            y.name for y in self.values if y.shape[:axis] + y.shape[axis + 1 :] == x.shape[:axis] + x.shape[axis + 1 :]
        ]
        fresh = self.operand((*x.shape[:axis], self.size(), *x.shape[axis + 1 :]))
        others = self.random.choices([*fitting, fresh], k=self.random.randint(1, 2))
        return self.node("Concat", *self.random.sample([x.name, *others], len(others) + 1), axis=axis)

    def pad(self, x: Value) -> str:
        amounts = self.literal(self.random.choices([0, 0, 0, 1, 2, -1], k=2 * x.rank))
        return self.node("Pad", x.name, amounts, self.operand(()), mode=self.random.choice(["constant"] * 4 + ["edge"]))

    def gather(self, x: Value) -> str | None:
        axis = self.axis(x)
        if not x.rank or not isinstance(size := x.shape[axis], int) or not size:
            return None
        indices = self.numbers.integers(-size, size, self.random.choice([(), (3,), (2, 2), (17,)]))
        return self.node("Gather", x.name, self.literal(indices), axis=axis)

    def reduce(self, x: Value) -> str:
        axes = self.literal(self.order(x.rank)[: self.random.randint(1, 3)])
        total = self.node(
            self.random.choice(["ReduceSum", "ReduceMax"]), x.name, axes, keepdims=self.random.randint(0, 1)
        )
        return self.node("Tanh", total)  # finite even where nothing was reduced

    def softmax(self, x: Value) -> str:
        return self.node("Softmax", x.name, axis=self.axis(x))

    def normalize(self, x: Value) -> str:
        axis = self.axis(x)
        return self.node("LayerNormalization", x.name, self.operand(x.shape[axis:]), axis=axis, epsilon=0.5)

    def matmul(self, x: Value) -> str | None:
        if x.rank < 2:
            return None
        batch = self.narrowed(x.shape[:-2]) if self.random.random() < 0.3 else ()
        width = self.random.choice([x.shape[-1], self.size()])
        if self.random.random() < 0.2:
            return self.node("MatMul", self.operand((*batch, width, x.shape[-2]), 0.25), x.name)
        return self.node("MatMul", x.name, self.operand((*batch, x.shape[-1], width), 0.25))

    def products_meet(self, x: Value) -> str | None:
        if x.rank < 2:
            return None
        shape = (x.shape[-1], self.size())
        a, b = (self.node("MatMul", x.name, self.operand(shape, 0.25)) for _ in range(2))
        return self.node("Mul", self.node("Tanh", a), b)

    def attend(self, x: Value) -> str | None:
        if x.rank < 2:
            return None
        keys = self.node("Transpose", self.node("Tanh", x.name), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        scores = self.node("Mul", self.node("MatMul", x.name, keys), self.literal(0.125, np.float32))
        if self.random.random() < 0.5:
            scores = self.node("Add", scores, self.operand(self.narrowed((*x.shape[:-1], x.shape[-2]))))
        return self.node("MatMul", self.node("Softmax", scores), x.name)

    def integer_product(self, x: Value) -> str | None:
        if x.rank < 2:
            return None
        depth, width = self.random.choice(SIZES), x.shape[-1]
        scale, zero = self.literal(1 / 64, np.float32), self.literal(120, np.uint8)
        a = self.node("QuantizeLinear", self.operand((*x.shape[:-1], depth)), scale, zero)
        b = self.node("QuantizeLinear", self.operand((depth, width)), scale, self.literal(0, np.int8))
        sums = self.node("Cast", self.node("MatMulInteger", a, b, zero), to=TensorProto.FLOAT)
        return self.node("Add", self.node("Mul", sums, self.literal(2**-14, np.float32)), x.name)

    def requantize(self, x: Value) -> str:
        """Eighths are never near a tie, since the scale is an odd number of sixty-fourths."""
        dtype = self.random.choice([np.int8, np.uint8, np.int16])
        scale, zero = (
            self.literal(self.random.choice([1, 3, 7]) / 64, np.float32),
            self.literal(self.random.choice([0, 3, 100]), dtype),
        )
        codes = self.node("QuantizeLinear", self.input(self.narrowed(x.shape)), scale, zero)
        return self.node("Add", x.name, self.node("DequantizeLinear", codes, scale, zero))

    def truncate(self, x: Value) -> str:
        kinds = [
            TensorProto.INT8,
            TensorProto.INT32,
            TensorProto.INT64,
            TensorProto.BOOL,
            TensorProto.FLOAT16,
            TensorProto.BFLOAT16,
        ]
        value = self.node("Mul", self.input(self.narrowed(x.shape)), self.literal(2.75, np.float32))
        for kind in (*self.random.sample(kinds, 2), TensorProto.FLOAT):
            value = self.node("Cast", value, to=kind)
        return self.node("Sub", x.name, value)

    def accumulate(self, x: Value) -> str:
        flags = {"exclusive": self.random.randint(0, 1), "reverse": self.random.randint(0, 1)}
        return self.node("CumSum", self.node("Tanh", x.name), self.literal(self.axis(x)), **flags)

    def window(self, x: Value) -> dict:
        taps = self.random.choices([1, 1, 2, 3, 3], k=x.rank - 2)
        pads = [self.random.choice([0, each // 2, each // 2]) for each in taps * 2]
        return {"kernel_shape": taps, "pads": pads, "strides": self.random.choices([1, 1, 1, 2], k=x.rank - 2)}

    def conv(self, x: Value) -> str | None:
        if x.rank < 3 or not isinstance(channels := x.shape[1], int) or not channels:
            return None
        groups = self.random.choice([1, 1, 1, channels, math.gcd(channels, 2)])
        filters, window = self.random.choice([channels, channels, 2 * groups, 5 * groups]), self.window(x)
        weight = self.operand((filters, channels // groups, *window["kernel_shape"]), 0.125)
        return self.node("Conv", x.name, weight, self.constant((filters,)), group=groups, **window)

    def pool(self, x: Value) -> str | None:
        if x.rank < 3:
            return None
        pooled = self.node(self.random.choice(["MaxPool", "AveragePool"]), x.name, **self.window(x))
        return self.node(
            "Where",
            self.node("Less", self.node("Abs", pooled), self.literal(np.inf, np.float32)),
            pooled,
            self.constant(()),
        )


MOVES = (
    *("unary", "unary", "binary", "binary", "binary", "binary", "gated", "where", "widen", "count"),
    *("transpose", "transpose", "transpose", "mirrored", "reshape", "reshape", "reshape", "slice", "slice", "expand"),
    *("concat", "concat", "pad", "gather", "reduce", "softmax", "normalize", "requantize", "truncate", "accumulate"),
    *("matmul", "matmul", "products_meet", "attend", "integer_product", "conv", "conv", "conv", "pool"),
)


def elements(shape: Shape) -> int:
    return math.prod(size if isinstance(size, int) else 16 for size in shape)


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


class MaxPool(OpRun):
    """onnx.reference misplaces the padding when every stride is 1."""

    def _run(self, x, kernel_shape, pads, strides, **_):
        rank = len(kernel_shape)
        return (
            windows(x, kernel_shape, strides, [1] * rank, pads, -np.inf).max(tuple(range(-rank, 0))).astype(x.dtype),
        )


class Slice(OpRun):
    """onnx.reference follows NumPy where the specification clamps a backward slice's start to 0."""

    def _run(self, x, starts, ends, axes, steps):
        start = max(starts[0], -x.shape[axes[0]])
        return (x[(*[slice(None)] * axes[0], slice(start, ends[0], steps[0]))],)


CORRECTIONS = [MaxPool, Pad, Slice]


def assert_same(found: dict, expected: dict, where: str) -> None:
    for name, wanted in expected.items():
        slack = 2e-4 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
        np.testing.assert_allclose(found[name], wanted, 0, slack, err_msg=f"{name} at {where}", strict=True)


def check_random_graph(seed: int) -> bool:
    """The compiled model gives what the unoptimized graph does, or refuses the sizes that the importer refuses.

    It also agrees with onnx.reference at the first sizes where no tensor is empty, which that often cannot take.
    Returns whether there were any.
    """
    graph = RandomGraph(seed)
    model, referenced = tw.compile(graph.model), False
    names = [name for name in NAMES if any(name in info.shape for info in model.inputs)]
    for sizes in [(5, 19), (16, 3), *graph.random.sample([(1, 1), (0, 4), (2, 0), (7, 1)], 1)] if names else [()]:
        dimensions = dict(zip(names, sizes, strict=False))
        feeds = graph.feeds(dimensions)
        try:
            expected = evaluate(fixed := import_model(graph.model, shapes=dimensions), feeds)
        except (tw.ModelError, tw.InputError):
            expected = None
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
            with np.errstate(all="ignore"):
                truths = ReferenceEvaluator(graph.model, new_ops=CORRECTIONS).run(None, feeds)
            names_out = [each.name for each in graph.model.graph.output]
            assert_same(found, dict(zip(names_out, map(np.asarray, truths), strict=True)), f"{dimensions}, by onnx")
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
