"""Seeded damage to a test model and its inputs: to its bytes, or to one of its fields, so that it still parses."""

import random
from collections.abc import Iterator

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from tilework.importer import registry
from tilework.importer.registry import MICROSOFT

INTEGERS = [0, 1, -1, 2, -2, 3, 4, 5, 7, 16, 33, -100, 1000, 2**16, 2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**62]
INTEGERS += [2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1e-30, 1e9, -1e9, 3e38, float("inf"), float("-inf"), float("nan")]
NAMES = ["", " ", "n", "a*b", "1", '"\n}; @x = %y\\', "*/ #error", "</script>", "{0} %s", "é\u2028", "\0", "x" * 5000]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
MICROSOFT_OPERATORS = {name: each for (domain, name), each in registry.OPERATORS.items() if domain == MICROSOFT}


class Mutant:
    def __init__(self, model: onnx.ModelProto, feeds: dict, seed: int) -> None:
        self.random, self.feeds = random.Random(seed), dict(feeds)
        self.model = onnx.ModelProto.FromString(model.SerializeToString())
        moves = [self.field, self.attribute, self.node, self.values, self.size]
        for move in self.random.choices(moves, [4, 5, 1, 3, 2], k=self.random.choice([1, 1, 1, 2, 3])):
            move()
        if self.random.random() < 0.3:
            self.freeze()
        self.content = self.model.SerializeToString()
        if self.random.random() < 0.15:
            self.content = self.damaged(self.content)

    def damaged(self, content: bytes) -> bytes:
        at, other = sorted(self.random.randrange(len(content) + 1) for _ in range(2))
        head, byte = content[:at], self.random.randbytes(1)
        return self.random.choice([head, head + content[other:], *[head + byte + content[at + 1 :]] * 4])

    def field(self) -> None:
        """Change, drop or repeat any field of any message."""
        places = [(each, field) for each in messages(self.model) for field, _ in each.ListFields()]
        if not places:
            return
        owner, field = self.random.choice(places)
        held, choice = getattr(owner, field.name), self.random.random()
        if choice < 0.15:
            owner.ClearField(field.name)
        elif hasattr(held, "append"):
            at = self.random.randrange(len(held))
            if choice < 0.3:
                del held[at]
            elif choice < 0.45 or isinstance(held[at], Message):
                held.append(held[at])
            else:
                held[at] = self.like(held[at], field)
        elif not isinstance(held, Message):
            setattr(owner, field.name, self.like(held, field))

    def like(self, old, field):
        if field.enum_type:
            return self.random.choice(field.enum_type.values).number
        if isinstance(old, int):
            if field.cpp_type == field.CPPTYPE_INT64 and field.name != "version":
                return self.random.choice(INTEGERS)
            return self.random.randrange(28)  # a type or an opset
        if isinstance(old, float):
            return self.random.choice(FLOATS)
        if isinstance(old, bytes):
            return self.damaged(old)
        names = [name for node in self.of_kind(onnx.NodeProto) for name in (*node.input, *node.output)]
        return self.random.choice(NAMES + names)

    def attribute(self) -> None:
        """Give a node an attribute that its operator has, with a strange value."""
        for node in self.some(self.of_kind(onnx.NodeProto)):
            for name, kind in self.some(self.attributes_of(node)):
                old = next((each for each in node.attribute if each.name == name), None)
                numbers = list(old.ints) if old and old.ints else [1] * self.random.choice([1, 2, 2, 2, 3, 4])
                numbers[self.random.randrange(len(numbers))] = number = self.random.choice(INTEGERS)
                real = self.random.choice(FLOATS)
                kinds = {"INT": number, "INTS": numbers, "FLOAT": real, "FLOATS": [real] * len(numbers)}
                value = kinds.get(AttributeProto.AttributeType.Name(kind), self.random.choice(NAMES))
                if old:
                    node.attribute.remove(old)
                node.attribute.append(helper.make_attribute(name, value))

    def attributes_of(self, node: onnx.NodeProto) -> list[tuple[str, int]]:
        """Their names and types. Where onnx has no schema, a type that the node does not show is a guess."""
        if node.domain == MICROSOFT and node.op_type in MICROSOFT_OPERATORS:
            guess = self.random.choice([AttributeProto.INT] * 3 + [AttributeProto.INTS, AttributeProto.FLOAT])
            definition = MICROSOFT_OPERATORS[node.op_type]
            inputs = {name for name, each in definition.signature.parameters.items() if each.kind != each.KEYWORD_ONLY}
            guessed = dict.fromkeys(definition.attributes.keys() - inputs, guess)
            return sorted((guessed | {each.name: each.type for each in node.attribute}).items())
        declared = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
        return sorted((name, int(each.type)) for name, each in declared.items())

    def node(self) -> None:
        for node in self.some(self.of_kind(onnx.NodeProto)):
            node.op_type = self.random.choice(sorted(MICROSOFT_OPERATORS) if node.domain == MICROSOFT else OPERATORS)
            if self.random.random() < 0.7:
                node.ClearField("attribute")

    def values(self) -> None:
        """Indices, sizes and counts are where a number can do harm."""
        arrays = [name for name, x in self.feeds.items() if isinstance(x, np.ndarray)]
        for chosen in self.some([*arrays, *self.of_kind(TensorProto)]):
            if isinstance(chosen, str):
                self.feeds[chosen] = self.spoiled(self.feeds[chosen])
            elif (array := readable(chosen)) is not None:
                chosen.CopyFrom(numpy_helper.from_array(self.spoiled(array), chosen.name))

    def spoiled(self, array: np.ndarray) -> np.ndarray:
        array = array.copy()
        if array.size and array.dtype.kind in "iuf":
            number = np.array(self.random.choice(FLOATS if array.dtype.kind == "f" else INTEGERS))
            with np.errstate(all="ignore"):
                array.flat[self.random.randrange(array.size)] = number.astype(array.dtype)
        return array

    def size(self) -> None:
        """Give an input another shape, and its feed too, so that the run goes ahead."""
        for info in self.some([x for x in self.model.graph.input if isinstance(self.feeds.get(x.name), np.ndarray)]):
            old = self.feeds[info.name]
            shape, at = list(old.shape), self.random.randint(0, old.ndim)
            shape[at : at + self.random.choice([0, 1, 1, 1])] = self.random.choice([[], [0], [1], [2], [3], [17]])
            self.feeds[info.name] = np.resize(old, shape) if old.size else np.zeros(shape, old.dtype)
            named = [f"{info.name}{axis}" for axis in range(len(shape))]
            kind = info.type.tensor_type.elem_type
            info.type.CopyFrom(helper.make_tensor_type_proto(kind, self.random.choice([shape, named])))

    def freeze(self) -> None:
        """All inputs but perhaps the first become constants, which takes other paths through the importer."""
        for name in list(self.feeds)[self.random.choice([0, 1, 1, 1]) :]:
            if isinstance(self.feeds[name], np.ndarray) and self.feeds[name].dtype.kind in "biuf":
                self.model.graph.initializer.append(numpy_helper.from_array(self.feeds.pop(name), name))

    def of_kind(self, kind: type) -> list:
        return [each for each in messages(self.model) if isinstance(each, kind)]

    def some(self, items: list) -> list:
        return self.random.sample(items, min(1, len(items)))


def messages(message: Message) -> Iterator[Message]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from messages(each)


def readable(tensor: TensorProto) -> np.ndarray | None:
    if tensor.data_location == TensorProto.EXTERNAL or not all(0 <= size < 2**16 for size in tensor.dims):
        return None
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError):
        return None
