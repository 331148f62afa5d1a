"""A plan as plain data: a program whose instructions call blocks, read sizes from data, branch and loop.

It works on numbered *registers*, which hold int64 sizes, and *slots*. A slot holds a dense tensor with its shape, or a
*host value*: a sequence, an empty optional, or an array whose type only a run knows. No instruction changes a tensor
that another slot shares, but for a call that updates a state. A run starts with input `i` in slot `i` and the named
dimensions in the first registers, and it ends after the last instruction.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from tilework.runtime.block import Block


class Op(IntEnum):
    """The instruction set. Each comment names the operands in order. A `target` is the position of an instruction."""

    SET = 0  # register, number
    ADD = 1  # register, number
    NEGATE = 2  # register
    READ_AXIS = 3  # register, slot, axis
    READ_ELEMENT = 4  # register, slot, index, itemsize: a signed integer, or with an itemsize of 1 a bool
    READ_SCALAR = 5  # register, slot, node, itemsize: likewise, but the run fails unless there is just one element
    MAKE_SCALAR = 6  # slot, register: a new int64 tensor of rank 0
    JUMP = 7  # target
    JUMP_IF_OUTSIDE = 8  # target, register, low, high: jump unless low <= register <= high
    JUMP_IF_AT_LEAST = 9  # target, register, other register
    CALL = 10  # target, call: run a block, or jump if its sizes fail a shape guard
    SHARE = 11  # slot, other slot: the first now holds the other's tensor too
    FREE = 12  # slot, which may be empty already
    APPEND = 13  # slot, other slot, node: add a row to a stack, which takes the shape of its first row
    SEAL = 14  # slot: a stack gets no more rows, and may now be read
    HOST = 15  # host call
    UNBOX = 16  # target, unboxing: jump if the host value has another type
    COMPARE = 17  # target, comparison: jump if the tensor differs from the constant
    MISS = 18  # graph break: stop, since no code has been compiled for what the run has met; -1 is none


class Instruction(NamedTuple):
    op: int
    a: int = 0
    b: int = 0
    c: int = 0
    d: int = 0


class Operand(NamedTuple):
    """A slot, with the name of its tensor's element type in the model, or None if it holds a host value."""

    slot: int
    dtype: str | None


class Call(NamedTuple):
    """The operands of one call of a block."""

    block: int
    dimensions: dict[str, int]  # the register of each; the block may need fewer
    inputs: list[int]  # slots
    outputs: list[int]  # slots, which get new tensors
    within: list[str]  # the names of the If and Loop nodes around it, outermost first
    loop: int | None  # the node of the innermost loop, if it is in one


class HostCall(NamedTuple):
    """One call of an operator in `executor/host/`. Its results are host values."""

    operator: str
    attributes: dict[str, Any]  # an array is in the form that `stored_types.array_to_json` gives
    inputs: list[Operand | None]
    outputs: list[int | None]  # slots
    name: str  # of its node, or "" if it only moves a value
    node: int
    within: list[str]  # as in `Call`
    loop: int | None


class Unboxing(NamedTuple):
    """A host value's expected type, and the slot that then gets it as a tensor. With none, it must not be a tensor."""

    source: int
    result: Operand | None
    rank: int


class Comparison(NamedTuple):
    """A tensor, and the constant that the code after it was compiled for."""

    slot: int
    constant: dict[str, Any]  # as `stored_types.array_to_json` gives it


class GraphBreak(NamedTuple):
    """A place where the plan speculates, with all that the compiler must see to add a case there."""

    key: str
    dimensions: dict[str, int]  # registers
    values: dict[str, Operand]


Declared = tuple[str, str | None, list[int | str] | None, str, bool, str | None]  # the fields of a `TensorInfo`


@dataclass(frozen=True)
class Plan:
    """A model's instructions, with the tables that their operands index."""

    inputs: list[Declared]
    outputs: list[Declared]
    dimensions: list[str]  # those that the inputs' shapes bind
    arguments: list[Operand]  # for each input
    results: list[Operand]  # for each output
    registers: int  # how many there are
    slots: int
    code: list[Instruction]
    calls: list[Call]
    blocks: list[str] = field(default_factory=list)  # the name under which the cache has each
    nodes: list[str] = field(default_factory=list)  # how messages describe them
    host_calls: list[HostCall] = field(default_factory=list)
    unboxings: list[Unboxing] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    cases: dict[str, list[Any]] = field(default_factory=dict)  # what runs have shown at each graph break
    # For some outputs, the input that a run may update in place. If it has, the two share a tensor at its end.
    states: dict[str, str] = field(default_factory=dict)

    def state_slot(self, output: str) -> int | None:
        """The slot of the input that this output may update in place, if there is one."""
        pairs = zip(self.inputs, self.arguments, strict=True)
        return next((x.slot for (name, *_), x in pairs if name == self.states.get(output)), None)

    @staticmethod
    def of_block(block: Block) -> "Plan":
        """The plan of a model that is one block. It misses, at no graph break, if the sizes fail a shape guard."""
        inputs, outputs = (
            [(name, dtype, shape, "tensor", False, None) for name, dtype, shape in side]
            for side in (block.inputs, block.outputs)
        )
        names = list(dict.fromkeys(size for _, _, shape in block.inputs for size in shape if isinstance(size, str)))
        operands = [Operand(slot, dtype) for slot, (_, dtype, _) in enumerate(block.inputs + block.outputs)]
        arguments, results = operands[: len(inputs)], operands[len(inputs) :]
        registers = {name: at for at, name in enumerate(names)}
        call = Call(0, registers, [x.slot for x in arguments], [x.slot for x in results], [], None)
        code = [Instruction(Op.CALL, 2, 0), Instruction(Op.JUMP, 3), Instruction(Op.MISS, -1)]
        return Plan([*inputs], [*outputs], names, arguments, results, len(names), len(operands), code, [call])

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Plan":
        """Rebuild a plan from its `vars`, after JSON has turned their tuples into lists."""

        def operand(pair: Any) -> Any:
            return pair and Operand(*pair)

        host_calls = map(HostCall._make, fields["host_calls"])
        records: dict[str, Any] = {
            "arguments": list(map(operand, fields["arguments"])),
            "results": list(map(operand, fields["results"])),
            "code": list(map(Instruction._make, fields["code"])),
            "calls": list(map(Call._make, fields["calls"])),
            "host_calls": [each._replace(inputs=list(map(operand, each.inputs))) for each in host_calls],
            "unboxings": [Unboxing(source, operand(result), rank) for source, result, rank in fields["unboxings"]],
            "comparisons": list(map(Comparison._make, fields["comparisons"])),
            "graph_breaks": [
                GraphBreak(key, dimensions, {name: operand(each) for name, each in values.items()})
                for key, dimensions, values in fields["graph_breaks"]
            ],
        }
        return Plan(**fields | records)
