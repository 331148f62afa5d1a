"""The arithmetic and comparisons of native code, with Python's meaning."""

import ast

from tilework.backends.cpu.native.builder import FunctionBuilder, Operand, integer
from tilework.backends.cpu.native.ir_types import BOOL, FLOAT, INT, Number, PointerTo, Unsupported

_BITWISE = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_ON_INTEGERS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.LShift: "shl", ast.RShift: "ashr", **_BITWISE}
_ON_FLOATS = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
_PREDICATES = {  # on integers, and on floats
    ast.Eq: ("eq", "oeq"),
    ast.NotEq: ("ne", "une"),
    ast.Lt: ("slt", "olt"),
    ast.LtE: ("sle", "ole"),
    ast.Gt: ("sgt", "ogt"),
    ast.GtE: ("sge", "oge"),
}


def promote(builder: FunctionBuilder, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Convert two numbers to one type, int or float."""
    common = FLOAT if FLOAT in (a.type, b.type) else INT
    return builder.convert(a, common), builder.convert(b, common)


def binary(builder: FunctionBuilder, operator: ast.operator, a: Operand, b: Operand) -> Operand:
    kind = type(operator)
    if isinstance(a.type, PointerTo) and kind in (ast.Add, ast.Sub):
        return builder.advance(a, b if kind is ast.Add else binary(builder, operator, integer(0), b))
    if a.type == b.type == BOOL and kind in _BITWISE:
        return Operand(BOOL, builder.compute(f"{_BITWISE[kind]} {a}, {b.text}"))
    a, b = promote(builder, builder.convert(a, FLOAT) if kind is ast.Div else a, b)
    if a.type == INT and kind in (ast.FloorDiv, ast.Mod):
        return _floor_divide(builder, a, b)[kind is ast.Mod]
    if not (instruction := (_ON_FLOATS if a.type == FLOAT else _ON_INTEGERS).get(kind)):
        raise Unsupported(f"native code has no {kind.__name__} of {a.type}")
    return Operand(a.type, builder.compute(f"{instruction} {a}, {b.text}"))


def _floor_divide(builder: FunctionBuilder, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Return `divmod(a, b)`. LLVM rounds towards zero, which is one too high if the remainder's sign is not b's."""
    quotient, remainder = (Operand(INT, builder.compute(f"{name} {a}, {b.text}")) for name in ("sdiv", "srem"))
    signs_differ = compare(builder, ast.Lt(), binary(builder, ast.BitXor(), remainder, b), integer(0))
    excess = binary(builder, ast.BitAnd(), builder.truth(remainder), signs_differ)
    correction = select(builder, excess, b, integer(0))
    return binary(builder, ast.Sub(), quotient, excess), binary(builder, ast.Add(), remainder, correction)


def unary(builder: FunctionBuilder, operator: ast.unaryop, x: Operand) -> Operand:
    match operator:
        case ast.USub() if x.type == FLOAT:
            return Operand(FLOAT, builder.compute(f"fneg {x}"))
        case ast.USub():
            return binary(builder, ast.Sub(), integer(0), x)
        case ast.Invert():
            return binary(builder, ast.BitXor(), x, integer(-1))
    raise Unsupported(f"native code has no {type(operator).__name__}")


def compare(builder: FunctionBuilder, operator: ast.cmpop, a: Operand, b: Operand) -> Operand:
    if type(operator) not in _PREDICATES:
        raise Unsupported(f"native code has no comparison {type(operator).__name__}")
    if isinstance(a.type, Number):
        a, b = promote(builder, a, b)
    on_integers, on_floats = _PREDICATES[type(operator)]
    instruction = f"fcmp {on_floats}" if a.type == FLOAT else f"icmp {on_integers}"
    return Operand(BOOL, builder.compute(f"{instruction} {a}, {builder.convert(b, a.type).text}"))


def select(builder: FunctionBuilder, condition: Operand, a: Operand, b: Operand) -> Operand:
    return Operand(a.type, builder.compute(f"select {condition}, {a}, {b}"))
