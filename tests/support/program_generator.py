"""Seeded random ONNX models with nested control flow, sizes from data, sequences, optionals and host operators.

Every element is a small whole number, so that all types hold it exactly and rounding never decides a branch. Every node
is valid for all inputs. random_programs.py checks the models.
"""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
# Values cross the borders of regions in these types too. Arithmetic is on the first two.
CARGO = (FLOAT, INT64, TensorProto.INT32, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.STRING, BOOL)
MOST_DEPTH = 3


class Value(NamedTuple):
    name: str
    dtype: int
    rank: int | None  # None if only a run knows it
    kind: str = "tensor"  # or "sequence", of vectors and never empty, or "optional"

    def info(self, shape: Sequence[int | str] | None = None) -> onnx.ValueInfoProto:
        tensor = helper.make_tensor_type_proto(self.dtype, shape)
        wrap = {"sequence": helper.make_sequence_type_proto, "optional": helper.make_optional_type_proto}
        return helper.make_value_info(self.name, wrap[self.kind](tensor) if self.kind in wrap else tensor)


class RandomProgram:
    """Each method in MOVES and NESTING_MOVES adds a few nodes that read the tensor `x`, and gives their result."""

    def __init__(self, seed: int) -> None:
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.names, self.nodes, self.depth = (f"t{number}" for number in itertools.count()), [], 0
        self.constants: dict[tuple, onnx.TensorProto] = {}
        shapes = [("n",), ("n",), ("n", 2), ("n", "m"), (3,), (2, "m"), ()]
        x, y = self.random.choices(shapes, k=2)
        kind = self.random.choice(["tensor"] * 4 + ["sequence", "optional"])
        self.shapes = {"x": x, "y": y if kind == "tensor" else ("length",), "k": ()}
        self.inputs = [
            Value("x", FLOAT, None if self.chance(0.1) else len(x)),
            Value("y", self.random.choice([FLOAT, INT64]), len(self.shapes["y"]), kind),
            Value("k", INT64, 0),
        ]
        self.values = list(self.inputs)
        self.grow(self.random.randint(0, 1))
        self.values.append(self.random.choice(NESTING_MOVES)(self, self.tensor()))
        self.grow(self.random.randint(0, 2))
        results = [self.values[-1], *self.random.choices(self.values[3:], k=seed % 3)]
        # ONNX Runtime cannot hand a bfloat16 to NumPy.
        outputs = [self.like("Identity", self.number(x) if x.dtype == TensorProto.BFLOAT16 else x) for x in results]
        inputs = [x.info(None if x.rank is None else self.shapes[x.name]) for x in self.inputs]
        graph = helper.make_graph(self.nodes, "random", inputs, [x.info() for x in outputs], self.constants.values())
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)

    def feeds(self) -> dict:
        """A new request, with sizes and values of its own."""
        sizes = {name: self.random.choice([0, 1, 1, 2, 3, 4, 5]) for name in ("n", "m")}

        def array(x: Value) -> np.ndarray:
            shape = [sizes.get(size, size) for size in self.shapes[x.name]]
            if x.rank is None or x.kind != "tensor":
                shape = [self.random.randint(0, 3) for _ in range(x.rank or self.random.randint(0, 2))]
            return np.array(self.numbers.integers(-3, 5, shape), helper.tensor_dtype_to_np_dtype(x.dtype))

        def feed(x: Value) -> object:
            if x.kind == "sequence":
                return [array(x) for _ in range(self.random.randint(1, 3))]
            return None if x.kind == "optional" and self.chance(0.4) else array(x)

        return {x.name: feed(x) for x in self.inputs}

    # Nodes

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def constant(self, value: object, dtype: int = INT64) -> Value:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(dtype))
        tensor = self.constants.setdefault((repr(value), dtype), numpy_helper.from_array(array, next(self.names)))
        return Value(tensor.name, dtype, array.ndim)

    def add(self, operator: str, inputs: Sequence, results: Sequence[Value], **attributes) -> list[Value]:
        """Add a node whose outputs have the types of `results`. An input may be an int64 literal, or None."""
        names = ["" if x is None else (x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        outputs = [self.renamed(x) for x in results]
        self.nodes.append(helper.make_node(operator, names, [x.name for x in outputs], **attributes))
        return outputs

    def renamed(self, x: Value) -> Value:
        return x._replace(name=next(self.names))

    def like(self, operator: str, x: Value, *others, **given) -> Value:
        """Add a node whose result has the type of `x`, but for the fields of `Value` among the keywords."""
        changes = {name: given.pop(name) for name in Value._fields if name in given}
        return self.add(operator, [x, *others], [x._replace(**changes)], **given)[0]

    def cast(self, x: Value, dtype: int) -> Value:
        if TensorProto.STRING in (x.dtype, dtype) and INT64 not in (x.dtype, dtype) and x.dtype != dtype:
            x = self.cast(x, INT64)  # the text of a float is not specified
        return x if x.dtype == dtype else self.like("Cast", x, to=dtype, dtype=dtype)

    def number(self, x: Value) -> Value:
        return x if x.dtype in (FLOAT, INT64) else self.cast(x, INT64)

    def small(self, x: Value) -> Value:
        return self.like("Mod", x, self.constant(7, x.dtype), fmod=1)

    def flat(self, x: Value, most: int | None = None) -> Value:
        x = x if x.rank == 1 else self.like("Reshape", x, [-1], rank=1)
        return x if most is None else self.like("Slice", x, [0], [most])

    def size(self, x: Value) -> Value:
        return self.like("Size", x, dtype=INT64, rank=0)

    def vector(self, *elements: Value | int) -> Value:
        parts = [self.flat(x) if isinstance(x, Value) else self.constant([x]) for x in elements]
        return self.like("Concat", *parts, axis=0)

    def total(self, x: Value) -> Value:
        return self.like("ReduceSum", self.cast(x, INT64), keepdims=0, rank=0)

    def integer(self, low: int, high: int) -> Value:
        """An int64 scalar within these bounds, from data, from a size or from a loop's counter."""
        scalars = [x for x in self.values if x[1:] == (INT64, 0, "tensor")]
        if self.chance(0.4):
            source = self.random.choice(scalars[-2:])
        else:
            source = self.size(self.tensor()) if self.chance(0.3) else self.total(self.tensor())
        return self.like("Add", self.like("Mod", source, high - low + 1), low)

    def condition(self) -> Value:
        if self.chance(0.35):
            operator, limit = self.random.choice(["Equal", "Greater", "Less"]), self.random.randint(1, 3)
            return self.like(operator, self.size(self.tensor()), limit, dtype=BOOL)
        return self.like("Equal", self.integer(0, 1), 0, dtype=BOOL)

    def either(self, a: Value, b: Value) -> Value:
        return self.add("Where", [self.condition(), a, b], [a])[0]

    def tensor(self) -> Value:
        """A recent value, or else any, as a tensor of numbers."""
        x = self.random.choice(self.values[-2:] if self.chance(0.6) else self.values)
        if x.kind == "sequence":
            return self.read_sequence(x)
        return self.read_optional(x) if x.kind == "optional" else self.number(x)

    def grow(self, count: int) -> None:
        for _ in range(count):
            nests = self.depth < MOST_DEPTH and self.chance(0.3)
            self.values.append(self.random.choice(NESTING_MOVES if nests else MOVES)(self, self.tensor()))

    def subgraph(self, inputs: Sequence[Value], fill: Callable[[], list[Value]]) -> tuple[onnx.GraphProto, list[Value]]:
        """Make a graph of the nodes that `fill` adds, with the outputs that it gives."""
        around = self.nodes, self.values, self.depth
        self.nodes, self.values, self.depth = [], [*self.values, *inputs], self.depth + 1
        results = [self.like("Identity", x) for x in fill()]
        declared = [x.info(() if x.rank == 0 else None) for x in inputs]
        graph = helper.make_graph(self.nodes, next(self.names), declared, [x.info() for x in results])
        self.nodes, self.values, self.depth = around
        return graph, results

    def cargo(self, x: Value) -> Value:
        """The tensor as it is, or in another type, or in a sequence."""
        if self.chance(0.12):
            return self.make_sequence(x)
        return self.cast(x, self.random.choice(CARGO)) if self.chance(0.3) else x

    def conformed(self, x: Value, to: Value) -> Value:
        """Turn a tensor into a value of another's kind and element type."""
        x = self.cast(x, to.dtype)
        return self.make_sequence(x) if to.kind == "sequence" else x

    # Plain operators

    def arithmetic(self, x: Value) -> Value:
        other = self.cast(self.integer(-2, 2), x.dtype) if self.chance(0.7) else x
        return self.small(self.like(self.random.choice(["Add", "Sub", "Mul", "Max"]), x, other))

    def append(self, x: Value) -> Value:
        return self.like("Concat", self.flat(x), self.flat(self.cast(self.tensor(), x.dtype), 2), axis=0)

    def shorten(self, x: Value) -> Value:
        return self.like("Slice", x if x.rank else self.flat(x), [1], [2**63 - 1])

    def outer_sum(self, x: Value) -> Value:
        column = self.like("Unsqueeze", self.flat(x, 3), [1], rank=2)
        return self.small(self.like("Add", column, self.flat(self.cast(self.tensor(), x.dtype), 3)))

    def broadcast(self, x: Value) -> Value:
        """Add a vector that has either one element or as many as `x`."""
        x = self.flat(x)
        steps = self.like("Range", self.constant(0), self.either(self.size(x), self.constant(1)), 1, rank=1)
        return self.small(self.like("Add", x, self.cast(steps, x.dtype)))

    def shape(self, x: Value) -> Value:
        return self.small(self.like("Shape", x, dtype=INT64, rank=1))

    def pick(self, x: Value) -> Value:
        padded = self.like("Concat", self.flat(x), self.constant([1, 2], x.dtype), axis=0)
        return self.like("Gather", padded, self.integer(-2, 1), rank=0)

    def change_rank(self, x: Value) -> Value:
        if self.chance(0.5):
            return self.like("Squeeze", x, rank=None)
        return self.like("Unsqueeze", x, [0], rank=None if x.rank is None else x.rank + 1) if x.rank != 3 else x

    # Sizes from data

    def nonzero(self, x: Value) -> Value:
        return self.small(self.like("NonZero", x if x.rank else self.flat(x), dtype=INT64, rank=2))

    def compress(self, x: Value) -> Value:
        keep = self.like("Greater", self.flat(x), self.cast(self.integer(-1, 2), x.dtype), dtype=BOOL)
        return self.like("Compress", x if x.rank else self.flat(x), keep, rank=1)

    def slice(self, x: Value) -> Value:
        start, end = (self.vector(self.integer(-3, 4)) for _ in range(2))
        step = self.vector(self.integer(1, 2)) if self.chance(0.2) else [self.random.choice([1, 1, 2])]
        return self.like("Slice", x if x.rank else self.flat(x), start, end, [self.random.choice([0, -1])], step)

    def reshape(self, x: Value) -> Value:
        x = self.like("Concat", self.flat(x), self.constant([1], x.dtype), axis=0)
        shapes = [(-1, 1), (1, -1), (0, 1), (0, -1), (self.size(x), 1), (1, self.size(x))]
        return self.like("Reshape", x, self.either(*(self.vector(*s) for s in self.random.sample(shapes, 2))), rank=2)

    def reshape_to_any_rank(self, x: Value) -> Value:
        shape = self.like("Slice", self.constant([-1, 1, 1]), [0], self.vector(self.integer(1, 3)))
        return self.like("Reshape", x, shape, rank=None)

    def range(self, x: Value) -> Value:
        step = self.random.choice([1, 1, 2, -1])
        return self.like("Range", self.integer(-2, 2), self.like("Mod", self.total(x), 5, fmod=1), step, rank=1)

    def top_k(self, x: Value) -> Value:
        x = self.like("Concat", self.flat(x), self.constant([0], x.dtype), axis=0)
        k = self.vector(self.like("Min", self.integer(0, 3), self.size(x)))
        return self.add("TopK", [x, k], [x, x._replace(dtype=INT64)])[0]

    def repeat(self, x: Value) -> Value:
        if self.chance(0.5):
            return self.like("Expand", self.flat(x, 3), self.vector(self.integer(0, 2), 1), rank=2)
        return self.like("Tile", self.flat(x, 3), self.vector(self.integer(0, 2)))

    def reduce(self, x: Value) -> Value:
        """Sum along an axis that the data chooses."""
        x = x if x.rank == 2 else self.outer_sum(x)
        return self.small(self.like("ReduceSum", x, self.vector(self.integer(0, 1)), keepdims=0, rank=1))

    # Host values

    def unique(self, x: Value) -> Value:
        x = self.cast(x, INT64)  # which has only one zero
        found = self.add("Unique", [self.flat(x)], [x._replace(rank=1)] * 4, sorted=self.random.randint(0, 1))
        return self.small(self.random.choice(found))

    def make_sequence(self, x: Value) -> Value:
        x = self.flat(x)
        if self.chance(0.6):
            return self.like("SequenceConstruct", x, *[self.shorten(x)] * self.random.randint(0, 2), kind="sequence")
        padded = self.like("Concat", self.flat(x, 4), self.constant([1], x.dtype), axis=0)
        return self.like("SplitToSequence", padded, self.random.choice([1, 2]), kind="sequence")

    def change_sequence(self, x: Value) -> Value:
        part = self.flat(self.cast(self.tensor(), x.dtype), 3)
        longer = self.like("SequenceInsert", x, part, *[self.integer(-1, 1)] * self.chance(0.4))
        return self.like("SequenceErase", longer, self.integer(-2, 1)) if self.chance(0.3) else longer

    def read_sequence(self, x: Value) -> Value:
        if self.chance(0.2):
            return self.small(self.like("SequenceLength", x, dtype=INT64, rank=0, kind="tensor"))
        if self.chance(0.5):
            return self.like("SequenceAt", x, self.integer(-1, 0) if self.chance(0.5) else -1, kind="tensor")
        return self.like("ConcatFromSequence", x, axis=0, kind="tensor")

    def make_optional(self, x: Value) -> Value:
        full = x._replace(kind="optional")
        then, _ = self.subgraph([], lambda: self.add("Optional", [x], [full]))
        otherwise, _ = self.subgraph([], lambda: self.add("Optional", [], [full], type=x.info().type))
        return self.read_optional(
            self.add("If", [self.condition()], [full], then_branch=then, else_branch=otherwise)[0]
        )

    def read_optional(self, x: Value) -> Value:
        has = self.like("OptionalHasElement", x, dtype=BOOL, rank=0, kind="tensor")
        then, _ = self.subgraph([], lambda: [self.like("OptionalGetElement", x, kind="tensor")])
        otherwise, _ = self.subgraph([], lambda: [self.constant([2, 0], x.dtype)])
        result = Value("", x.dtype, 1 if x.rank == 1 else None)
        return self.add("If", [has], [result], then_branch=then, else_branch=otherwise)[0]

    # Control flow

    def keep(self, results: Sequence[Value]) -> Value:
        """Make all of a node's results available, and give one of them."""
        self.values += self.random.sample(results, len(results))
        return self.values.pop()

    def branch(self, x: Value) -> Value:
        def fill(types: Sequence[Value | None]) -> list[Value]:
            self.values.append(x)
            self.grow(self.random.randint(0, 2))
            return [self.conformed(self.tensor(), to) if to else self.cargo(self.tensor()) for to in types]

        then, first = self.subgraph([], lambda: fill([None] * self.random.randint(1, 2)))
        otherwise, second = self.subgraph([], lambda: fill(first))
        results = [a if a.rank == b.rank else a._replace(rank=None) for a, b in zip(first, second, strict=True)]
        return self.keep(self.add("If", [self.condition()], results, then_branch=then, else_branch=otherwise))

    def next_state(self, state: Value, states: Sequence[Value]) -> Value:
        """A state's next value: itself, another state, a change of itself, or anything else."""
        if self.chance(0.25):
            return self.random.choice([x for x in states if x[1:] == state[1:]])
        if state.kind == "sequence":
            return self.change_sequence(state)
        move = self.random.choice([RandomProgram.append, RandomProgram.shorten, RandomProgram.arithmetic, None])
        x = move(self, self.number(state)) if move else self.tensor()
        if state.rank is not None and x.rank != state.rank:
            x = self.like("Reshape", x, [-1] + [1] * (state.rank - 1), rank=state.rank) if state.rank else self.pick(x)
        return self.cast(x, state.dtype)

    def row(self, rank: int) -> Value:
        """A tensor whose shape is the same in every iteration, with as many axes as 0 or 1."""
        padded = self.like("Concat", self.flat(self.cast(self.tensor(), INT64)), self.constant([1, 2]), axis=0)
        x = self.flat(padded, 2) if rank else self.like("Gather", padded, 0, rank=0)
        return self.cast(x, self.random.choice(CARGO))

    def loop(self, x: Value) -> Value:
        initial = [self.cargo(each) for each in (x, self.tensor())[: self.random.randint(1, 2)]]
        initial = [initial[0], self.conformed(x, initial[0])] if self.chance(0.15) else initial
        states = [
            self.renamed(s._replace(rank=None) if s.kind == "tensor" and self.chance(0.2) else s) for s in initial
        ]
        counter, going = Value(next(self.names), INT64, 0), Value(next(self.names), BOOL, 0)
        has_count, has_condition = self.random.choice([(True, False), (True, True), (False, True)])
        is_counted = self.chance(0.3) and not has_condition
        count = self.constant(self.random.randint(1, 3)) if is_counted else self.integer(-1, 3)

        def fill() -> list[Value]:
            self.values.remove(going)
            self.grow(self.random.randint(0, 2))
            more = self.condition() if has_condition else going
            if not has_count:
                more = self.like("Less", counter, self.integer(0, 3), dtype=BOOL)
            rows = [self.row(self.random.randint(0, 1)) for _ in range(self.random.choice([0, 1, 1, 2]))]
            rows += [self.arithmetic(x)] if self.chance(0.2) else []
            return [more, *(self.next_state(each, states) for each in states), *rows]

        body, results = self.subgraph([counter, going, *states], fill)
        stacks = [x._replace(rank=None if x.rank is None else x.rank + 1) for x in results[1 + len(states) :]]
        limits = count if has_count else None, self.condition() if has_condition else None
        outputs = self.add("Loop", [*limits, *initial], [*states, *stacks], body=body)
        # After no iteration, the specification leaves a stack's other axes open.
        stacks = [each if is_counted else self.flat(self.number(each)) for each in outputs[len(states) :]]
        return self.keep([*outputs[: len(states)], *stacks])

    def scan(self, x: Value) -> Value:
        vector = self.like("Concat", self.flat(x, 3), self.constant([1], x.dtype), axis=0)
        table = self.like("Add", self.like("Unsqueeze", vector, [1], rank=2), self.constant([0, 1], x.dtype))
        sources = [(table, self.random.choice([0, -2])), (self.like("Transpose", table), self.random.choice([1, -1]))]
        sources = self.random.sample([*sources, (vector, 0)], self.random.randint(1, 2))
        initial = self.like("Concat", self.flat(self.cast(self.tensor(), x.dtype), 2), vector, axis=0)
        state, rows = self.renamed(initial), [self.renamed(each._replace(rank=each.rank - 1)) for each, _ in sources]

        def fill() -> list[Value]:
            self.grow(self.random.randint(0, 1))
            step = self.cast(self.like("Add", self.total(rows[-1]), self.total(self.tensor())), x.dtype)
            following = self.small(self.like("Sub", step, state, rank=1))
            return [following, self.random.choice([following, rows[0]]), self.number(self.row(1))]

        body, results = self.subgraph([state, *rows], fill)
        stacks = [each._replace(rank=each.rank + 1) for each in results[1:]]
        outputs = self.add(
            "Scan",
            [initial, *(each for each, _ in sources)],
            [state, *stacks],
            body=body,
            num_scan_inputs=len(sources),
            scan_input_axes=[axis for _, axis in sources],
            scan_input_directions=[self.random.randint(0, 1) for _ in sources],
            scan_output_axes=[self.random.randrange(-each.rank, each.rank) for each in stacks],
            scan_output_directions=[self.random.randint(0, 1) for _ in stacks],
        )
        return self.keep(outputs)

    def map_sequence(self, x: Value) -> Value:
        inputs = [self.make_sequence(x), *[self.tensor()] * self.chance(0.5)]

        def fill() -> list[Value]:
            self.grow(1)
            return [self.flat(self.tensor())]

        body, (result,) = self.subgraph([self.renamed(each._replace(kind="tensor")) for each in inputs], fill)
        return self.add("SequenceMap", inputs, [result._replace(kind="sequence")], body=body)[0]


_MOVES = """arithmetic arithmetic append shorten outer_sum broadcast shape pick change_rank nonzero compress slice slice
reshape reshape_to_any_rank range top_k repeat reduce unique make_sequence make_optional"""
MOVES = [getattr(RandomProgram, name) for name in _MOVES.split()]
NESTING_MOVES = [RandomProgram.branch, RandomProgram.loop] * 4 + [RandomProgram.scan, RandomProgram.map_sequence]


def with_shadowed_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model, in which each subgraph takes the names of all outer values that it does not read."""

    def subgraphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
        return [each.g for node in graph.node for each in node.attribute if each.HasField("g")]

    def reads(graph: onnx.GraphProto) -> set[str]:
        return {name for node in graph.node for name in node.input}.union(*map(reads, subgraphs(graph)))

    def rename(graph: onnx.GraphProto, outer: dict[str, str]) -> None:
        taken = {outer.get(name) for name in reads(graph)}
        free = (name for name in itertools.chain("xyk", map("v{}".format, itertools.count())) if name not in taken)
        own = [*(x.name for x in graph.input), *(name for node in graph.node for name in node.output)]
        names = outer | dict(zip(own, free, strict=False))
        for inner in subgraphs(graph):
            rename(inner, names)
        for info in (*graph.input, *graph.output):
            info.name = names[info.name]
        for node in graph.node:
            node.input[:], node.output[:] = ([names.get(x, x) for x in side] for side in (node.input, node.output))

    copy = onnx.ModelProto.FromString(model.SerializeToString())
    rename(copy.graph, {})
    return copy
