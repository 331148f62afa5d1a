"""Seeded random ONNX graphs, made to stress fusion, layouts and the memory plan.

Every operation is continuous, or else reads only exact values, so that rounding never decides a result.
random_graphs.py checks them.
"""

import math
import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tilework as tw
from tilework.core.symbolic import Shape, symbol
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
        self.dtype = np.dtype(np.float16 if self.random.random() < 0.2 else np.float32)
        self.element = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.moves = MOVES + FLOAT32_MOVES * (self.dtype == np.float32)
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
        outputs = [helper.make_tensor_value_info(name, self.element, None) for name in names]
        needed = set(names)
        for node in reversed(self.nodes):
            needed.update(node.input if node.output[0] in needed else ())
        graph = helper.make_graph(
            [node for node in self.nodes if node.output[0] in needed], "random", self.inputs, outputs, self.constants
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)])

    def grow(self) -> None:
        for _ in range(10):
            counts = len(self.nodes), len(self.inputs), len(self.constants)
            x = self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)
            if name := getattr(self, self.random.choice(self.moves))(x):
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
        return np.asarray(self.numbers.integers(-12, 13, shape) / 8, self.dtype)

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
        return self.literal(self.eighths(shape) * scale, self.dtype)

    def number(self, value: float) -> str:
        return self.literal(value, self.dtype)

    def input(self, shape: Shape) -> str:
        sizes = [size if isinstance(size, int) else str(size) if str(size) in NAMES else 1 for size in shape]
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", self.element, sizes))
        return self.inputs[-1].name

    def operand(self, shape: Shape, scale: float = 1) -> str:
        """A new tensor of this shape: a constant, an input, or an input that lies in another order."""
        if all(isinstance(size, int) for size in shape) and self.random.random() < 0.6:
            return self.constant(shape, scale)
        order = self.order(len(shape)) if self.random.random() < 0.3 else list(range(len(shape)))
        x = self.input(tuple(shape[order.index(axis)] for axis in range(len(shape))))
        x = x if order == sorted(order) else self.node("Transpose", x, perm=order)
        return x if scale == 1 else self.node("Mul", x, self.number(scale))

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

    def flags(self, shape: Shape, share: float = 0.5) -> str:
        """Random bools, of which about this share is true."""
        return self.node("Less", self.operand(shape), self.number(round(25 * share - 12) / 8))

    def with_nans(self, name: str, where: str | None) -> str:
        return self.node("Where", where, self.number(np.nan), name) if where else name

    def zero_point(self, dtype, shape=()) -> str:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        ends = [low, high, 0, (low + high + 1) // 2]
        anywhere = self.numbers.integers(low, high, shape, endpoint=True)
        return self.literal(np.full(shape, self.random.choice(ends)) if self.random.random() < 0.4 else anywhere, dtype)

    def quantized(self, shape: Shape, axis: int | None = None) -> tuple[str, str, str]:
        """Bytes with their scale and zero point, which may vary along a static axis. No value is near a tie."""
        each = (
            (shape[axis],) if axis is not None and isinstance(shape[axis], int) and self.random.random() < 0.5 else ()
        )
        scale = self.literal(self.numbers.choice([1, 3], each) / 64, np.float32)
        zero = self.zero_point(self.random.choice([np.int8, np.uint8]), each)
        return self.node("QuantizeLinear", self.operand(shape), scale, zero, axis=axis or 0), scale, zero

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
        condition = self.node("Less", self.input(self.narrowed(x.shape)), self.number(0))
        return self.node("Where", condition, x.name, self.partner(x))

    def widen(self, x: Value) -> str:
        wide = self.node("Cast", x.name, to=TensorProto.DOUBLE)
        return self.node("Cast", self.node("Mul", wide, wide), to=TensorProto.FLOAT)

    def count(self, x: Value) -> str:
        length = self.node("Gather", self.node("Shape", x.name), self.literal(-1))
        steps = self.node("Range", self.literal(0), length, self.literal(1)) if self.random.random() < 0.7 else length
        return self.node("Add", x.name, self.node("Sigmoid", self.node("Cast", steps, to=self.element)))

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

    def tile(self, x: Value) -> str | None:
        return self.node("Tile", x.name, self.literal(self.random.choices([1, 1, 2, 3], k=x.rank))) if x.rank else None

    def spread(self, x: Value) -> str | None:
        """A part of a tensor, repeated until it has that tensor's shape. The tensor itself may be used again."""
        if not x.rank:
            return None
        whole = self.random.choice([x.name, self.accumulate(x), self.softmax(x)])
        axes, start = self.order(x.rank)[: self.random.randint(1, x.rank)], self.random.choice([0, 0, -1])
        bounds = [start] * len(axes), [1 if start == 0 else 2**31] * len(axes), axes
        part, shape = self.node("Slice", whole, *map(self.literal, bounds)), self.node("Shape", whole)
        if self.random.random() < 0.7:
            repeated = self.node("Expand", part, shape)
        else:
            varies = self.literal([axis in axes for axis in range(x.rank)], bool)
            repeated = self.node("Tile", part, self.node("Where", varies, shape, self.literal(1)))
        return self.node("Sub", repeated, whole) if self.random.random() < 0.4 else repeated

    def shared_view(self, x: Value) -> str | None:
        """One view that a kernel reads, and so does that kernel's epilogue."""
        view = getattr(self, self.random.choice(["slice", "expand", "tile", "spread", "transpose"]))(x)
        kernel = self.random.choice(["Softmax", "LogSoftmax"])
        return view and self.node("Mul", self.node(kernel, view, axis=self.random.choice([0, -1])), view)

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

    def spelled_out_norm(self, x: Value) -> str:
        """Its squares are too large for float16."""
        large, axes = self.node("Mul", x.name, self.number(256)), self.literal([self.axis(x)])
        if self.random.random() < 0.5:
            large = self.node("Sub", large, self.node("ReduceMean", large, axes))
        squares = self.node(*self.random.choice([("Mul", large, large), ("Pow", large, self.number(2))]))
        variance = self.node("Add", self.node("ReduceMean", squares, axes), self.number(2**15))
        return self.node("Div", large, self.node("Sqrt", variance))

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
        scores = self.node("Mul", self.node("MatMul", x.name, keys), self.number(0.125))
        if self.random.random() < 0.5:
            scores = self.node("Add", scores, self.operand(self.narrowed((*x.shape[:-1], x.shape[-2]))))
        return self.node("MatMul", self.node("Softmax", scores), x.name)

    def attention_operands(self, query: str, shape: Shape, key_batch: Shape, keys) -> tuple[list[str], str]:
        """A query, keys and values with a few NaNs, and the padding mask that may hide some more."""
        padding = self.flags((*self.narrowed(key_batch[:1]), *[1] * len(key_batch[1:]), 1, keys), 0.7)
        swap = [*range(len(key_batch)), len(key_batch) + 1, len(key_batch)]
        hidden = self.node("Not", self.node("Transpose", padding, perm=swap))
        operands = [self.with_nans(query, self.random.choice([None, None, self.flags((*shape[:-1], 1), 0.1)]))]
        for width in (shape[-1], self.random.choice(SIZES)):
            where = self.random.choice([None, None, hidden, self.flags((*key_batch, keys, 1), 0.04)])
            operands.append(self.with_nans(self.operand((*key_batch, keys, width)), where))
        return operands, padding

    def showing_nans(self, name: str) -> str:
        """Each NaN as a number, since onnx.reference loses NaNs in some operators."""
        return self.node("Where", self.node("IsNaN", name), self.number(3), name)

    def masked_attention(self, x: Value) -> str | None:
        """Spelled out, with masks that replace scores or are added to them, and perhaps a guard against NaN."""
        if x.rank < 2:
            return None
        keys, query = self.size(), self.node("Tanh", x.name)
        (q, k, v), padding = self.attention_operands(query, x.shape, x.shape[:-2], keys)
        scores = self.node("MatMul", q, self.node("Transpose", k, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
        for _ in range(self.random.randint(0, 3)):
            shape = self.narrowed((*x.shape[:-1], keys))
            mask = self.random.choice([padding, self.flags(shape, 0.7)])
            low = self.number(self.random.choice([-np.inf, -np.inf, -64]))
            scores = self.node(
                *self.random.choice(
                    [
                        ("Mul", scores, self.number(0.25)),
                        ("Add", scores, self.operand(shape)),
                        ("Add", scores, self.node("Where", mask, self.number(0), low)),
                        ("Where", mask, scores, low),
                        ("Where", self.node("Not", mask), low, scores),
                    ]
                )
            )
        weights = self.node("Softmax", scores)
        if self.random.random() < 0.4:
            weights = self.node("Where", self.node("IsNaN", weights), self.number(0), weights)
        return self.showing_nans(self.node("MatMul", weights, v))

    def attention_operator(self, x: Value) -> str | None:
        if not 2 <= x.rank <= 4 or not all(isinstance(size, int) and size for size in (x.shape[-3:-2] + x.shape[-1:])):
            return None
        shape, keys, coin = (1,) * (4 - x.rank) + x.shape, self.size(), lambda: self.random.random() < 0.35
        query = self.node("Tanh", self.node("Expand", x.name, self.literal([1] * 4)))
        shared = self.random.choice([shape[1], math.gcd(shape[1], 2), 1])
        operands, padding = self.attention_operands(query, shape, (shape[0], shared), keys)
        mask = self.random.choice(["", padding, self.flags((*self.narrowed(shape[:3]), keys), 0.6)])
        if mask and coin():
            mask = self.node("Where", mask, self.operand((*self.narrowed(shape[:3]), keys)), self.number(-np.inf))
        lengths = ""
        if coin():
            share = self.node("Cast", self.node("Mul", self.input(shape[:1]), self.number(8)), to=TensorProto.INT64)
            lengths = self.node("Min", self.node("Abs", share), self.node("Shape", operands[1], start=2, end=3))
        options = {"is_causal": int(coin()), "softcap": 1.5 * coin()}
        options |= {f"{side}_window_size": self.random.choice([0, 2, 9]) for side in ("left", "right") if coin()}
        return self.showing_nans(self.node("Attention", *operands, mask, "", "", lengths, **options))

    def integer_product(self, x: Value) -> str | None:
        if x.rank < 2:
            return None
        depth = self.random.choice(SIZES)
        a, b = self.quantized((*x.shape[:-1], depth)), self.quantized((depth, x.shape[-1]), 1)
        if self.random.random() < 0.5:
            product = self.node("MatMul", self.node("DequantizeLinear", *a), self.node("DequantizeLinear", *b, axis=1))
            return self.node("Add", self.node("Mul", product, self.number(0.25)), x.name)
        sums = self.node("Cast", self.node("MatMulInteger", a[0], b[0], a[2], b[2]), to=TensorProto.FLOAT)
        return self.node("Add", self.node("Mul", sums, self.number(2**-14)), x.name)

    def integer_conv(self, x: Value) -> str | None:
        if x.rank < 3 or not isinstance(filters := x.shape[1], int) or not filters:
            return None
        groups, taps = self.random.choice([1, 1, filters]), self.random.choices([1, 3], k=x.rank - 2)
        channels = self.random.choice([1, 3, 8, 32] if groups == 1 else [1])
        image = self.quantized((x.shape[0], channels * groups, *x.shape[2:]))
        weight = self.quantized((filters, channels, *taps), 0)
        operands = self.node("DequantizeLinear", *image), self.node("DequantizeLinear", *weight, axis=0)
        result = self.node("Conv", *operands, group=groups, pads=[each // 2 for each in taps * 2])
        return self.node("Add", self.node("Mul", result, self.number(0.125)), x.name)

    def requantize(self, x: Value) -> str:
        """Eighths are never near a tie, since the scale is an odd number of sixty-fourths."""
        dtype = self.random.choice([np.int8, np.uint8, np.int16])
        scale, zero = self.number(self.random.choice([1, 3, 7]) / 64), self.zero_point(dtype)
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
        value = self.node("Mul", self.input(self.narrowed(x.shape)), self.number(2.75))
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
            self.node("Less", self.node("Abs", pooled), self.number(np.inf)),
            pooled,
            self.constant(()),
        )


MOVES = (
    *("unary", "unary", "binary", "binary", "binary", "binary", "gated", "where", "count"),
    *("transpose", "transpose", "transpose", "mirrored", "reshape", "reshape", "reshape", "slice", "slice", "expand"),
    *("tile", "spread", "spread", "shared_view", "concat", "concat", "pad", "gather"),
    *("reduce", "softmax", "normalize", "spelled_out_norm", "accumulate"),
    *("matmul", "matmul", "products_meet", "conv", "conv", "conv", "pool"),
    *("attend", "masked_attention", "attention_operator", "attention_operator"),
)
# They cast to float32, where a float16 graph would have to round.
FLOAT32_MOVES = ("widen", "requantize", "truncate", "integer_product", "integer_conv")


def elements(shape: Shape) -> int:
    return math.prod(size if isinstance(size, int) else 16 for size in shape)
