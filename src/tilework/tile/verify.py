"""The verifier: checks the rules of the tile IR that span several operations, such as scopes and a loop's types."""

from collections.abc import Sequence, Set

from tilework.core import dtypes
from tilework.core.errors import CompileError
from tilework.tile import ir

_INDEX = ir.TileType(ir.INDEX)
_FLAG = ir.TileType(dtypes.bool_)


def verify(function: ir.Function) -> None:
    """Raise `CompileError` if a function is malformed."""
    defined = {*function.parameters, *function.scratch, *function.program_ids, *function.grid}
    _verify_block(function.body, defined, ir.Op(location=function.location))


def _verify_block(block: ir.Block, outer: Set[object], owner: ir.Op) -> None:
    defined: set[object] = set(outer)
    for op in block.ops:
        _require_defined(op.operands, defined, op)
        match op:
            case ir.Load(access) | ir.Store(access) | ir.Atomic(access):
                _require_defined([access.memory], defined, op)
                _require(all(index.dtype == ir.INDEX for index in access.indices), "indices must be int64", op)
                if isinstance(op, ir.Store):
                    _require(op.value.dtype == access.dtype, f"cannot store {op.value.type} as {access.dtype}", op)
                    ir.broadcast(access.shape, op.value.shape)
            case ir.Prefetch(memory, offset):
                _require_defined([memory], defined, op)
                _require_types([offset], [_INDEX], op)
            case ir.Check():
                _require_types(op.operands, [_FLAG, _INDEX], op)
            case ir.For():
                _require(op.step != 0, "a loop's step cannot be zero", op)
                _require(op.unroll >= 1, "a loop's unroll factor must be positive", op)
                _require_types([op.index, op.start, op.stop], [_INDEX] * 3, op)
                _require_types(op.initial[: op.guarded], [_FLAG] * op.guarded, op)
                _verify_block(op.body, defined | {op.index, *op.carried}, op)
                for values in (op.initial, op.carried, op.body.yields):
                    _require_types(values, [result.type for result in op.results], op)
            case ir.If():
                _require_types([op.condition], [_FLAG], op)
                for branch in op.blocks:
                    _verify_block(branch, defined, op)
                    _require_types(branch.yields, [result.type for result in op.results], op)
        defined.update(op.results if isinstance(op, ir.For | ir.If) else [op])
    _require_defined(block.yields, defined, owner)


def _require(condition: bool, message: str, op: ir.Op) -> None:
    if not condition:
        raise CompileError(message, op.location)


def _require_defined(values: Sequence[object], defined: set[object], op: ir.Op) -> None:
    visible = all(value in defined or isinstance(value, ir.Constant) for value in values)
    _require(visible, "a value is used outside the loop, branch or kernel that made it", op)


def _require_types(values: Sequence[ir.Value], expected: list[ir.TileType], op: ir.Op) -> None:
    found = [value.type for value in values]
    _require(found == expected, f"expected {', '.join(map(str, expected))}, not {', '.join(map(str, found))}", op)
