"""Translates the expressions of a native function."""

import ast
import struct
from typing import Any, Protocol, get_args, get_origin

from tilework.backends.cpu.native import intrinsics, operators
from tilework.backends.cpu.native.builder import FALSE, TRUE, FunctionBuilder, Operand, Storage, integer
from tilework.backends.cpu.native.ir_types import (
    ANY_POINTER,
    BOOL,
    FLOAT,
    INT,
    VOID,
    ArrayOf,
    Number,
    PointerTo,
    Prototype,
    Record,
    Type,
    Unsupported,
    resolve,
)
from tilework.backends.cpu.native.types import NULL, FixedArray, Routine, Symbol

# Arm's `yield` does nothing on most cores. `isb` pauses, and also lets a worker see code that has just been linked.
_PAUSE = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.isb(i32 15)"}
_OVERFLOWS = {"add_overflows": "sadd", "multiply_overflows": "smul"}
_NO_VALUE = Operand(VOID, "")


class Globals(Protocol):
    """The module that a function is compiled into."""

    architecture: str

    def address(self, thing: Routine | Symbol[Any] | bytes) -> Operand:
        """Return the address of a function, a C variable or a string, which is added to the module if it is new."""


class ExpressionCompiler:
    """Translates expressions in the scope of one function."""

    def __init__(self, routine: Routine, module: Globals) -> None:
        self.builder = FunctionBuilder()
        self.variables: dict[str, Storage] = {}
        self._module, self._scope = module, routine.__wrapped__.__globals__
        self._local_names = set(routine.__wrapped__.__code__.co_varnames)

    def is_static(self, node: ast.expr) -> bool:
        """Whether an expression has only literals and module-level names, so that Python can evaluate it."""
        parts = list(ast.walk(node))
        if any(isinstance(x, ast.Call) or (isinstance(x, ast.Name) and x.id in self._local_names) for x in parts):
            return False
        followed = (x.value for x in reversed(parts) if isinstance(x, ast.Subscript))  # the innermost first
        return not any(isinstance(self.static(x), Symbol) for x in followed)

    def static(self, node: ast.expr) -> Any:
        """Evaluate an expression that must be known at compile time."""
        try:
            return eval(compile(ast.Expression(node), "<native>", "eval"), self._scope)
        except Exception as error:
            raise Unsupported(f"`{ast.unparse(node)}` is not a constant: {error}") from None

    def type_named(self, node: ast.expr) -> Type:
        return resolve(self.static(node), self._scope)

    def value(self, node: ast.expr) -> Operand:
        builder = self.builder
        match node:
            case _ if self.is_static(node):
                return self._constant(self.static(node))
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return builder.load(self.place(node))
            case ast.Call():
                return self._call(node)
            case ast.BoolOp() | ast.Compare() | ast.UnaryOp(ast.Not()):
                return self._choose(node, TRUE, FALSE, only_bools=True)
            case ast.IfExp(test, body, orelse):
                return self._choose(test, body, orelse)
            case ast.BinOp(left, operator, right):
                return operators.binary(builder, operator, self.value(left), self.value(right))
            case ast.UnaryOp(operator, operand):
                return operators.unary(builder, operator, self.value(operand))
        raise Unsupported(f"native code has no {type(node).__name__} expression")

    def place(self, node: ast.expr) -> Storage:
        """Find the storage that a variable, a field or an element names."""
        match node:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Name(name) if name in self._local_names:
                raise Unsupported(f"'{name}' is used before it is assigned")
            case ast.Attribute(record, name):
                return self.builder.field(self.value(record), name)
            case ast.Subscript(pointer, index):
                element = self.builder.advance(self.value(pointer), self.value(index))
                if isinstance(element.type, PointerTo) and element.type.target:
                    return Storage(element.type.target, element.text)
                raise Unsupported("cast a Ptr[Any] before following it")
        raise Unsupported(f"`{ast.unparse(node)}` is not a variable, a field or an element")

    def branch(self, node: ast.expr, yes: str, no: str, only_bools: bool = False) -> None:
        """Jump to one of two blocks, evaluating no more of a condition than Python would."""
        builder = self.builder
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                self.branch(operand, no, yes)
            case ast.BoolOp(operator, [*firsts, last]):
                for each in firsts:
                    following = builder.label()
                    targets = (following, no) if isinstance(operator, ast.And) else (yes, following)
                    self.branch(each, *targets, only_bools)
                    builder.start_block(following)
                self.branch(last, yes, no, only_bools)
            case ast.Compare(left, [ast.In() | ast.NotIn() as test], [ast.Tuple(choices)]):
                subject, found = self.value(left), FALSE
                for choice in choices:
                    is_equal = operators.compare(builder, ast.Eq(), subject, self.value(choice))
                    found = operators.binary(builder, ast.BitOr(), found, is_equal)
                builder.branch(found, *((yes, no) if isinstance(test, ast.In) else (no, yes)))
            case ast.Compare(left, tests, rights):
                a = self.value(left)
                for comparison, right in zip(tests, rights, strict=True):
                    following, b = builder.label(), self.value(right)
                    builder.branch(operators.compare(builder, comparison, a, b), following, no)
                    builder.start_block(following)
                    a = b
                builder.jump(yes)
            case _:
                value = self.value(node)
                if only_bools and value.type != BOOL:  # Python would give the operand itself
                    raise Unsupported(f"outside a condition, `and` and `or` take bools, not {value.type}")
                builder.branch(builder.truth(value), yes, no)

    def _choose(self, test: ast.expr, *arms: ast.expr | Operand, only_bools: bool = False) -> Operand:
        """Evaluate one of two arms. The first gives the result its type."""
        builder, result = self.builder, None
        yes, no, done = builder.label(), builder.label(), builder.label()
        self.branch(test, yes, no, only_bools)
        for label, arm in zip((yes, no), arms, strict=True):
            builder.start_block(label)
            value = arm if isinstance(arm, Operand) else self.value(arm)
            result = result or builder.variable(value.type)
            builder.store(result, value)
            builder.jump(done)
        builder.start_block(done)
        assert result
        return builder.load(result)

    def _constant(self, value: Any) -> Operand:
        match value:
            case bool():
                return TRUE if value else FALSE
            case int():
                return integer(value)
            case float():
                return Operand(FLOAT, f"0x{struct.pack('>d', value).hex()}")
            case Routine() | Symbol() | bytes():
                return self._module.address(value)
            case _ if value is NULL:
                return Operand(ANY_POINTER, "null")
        raise Unsupported(f"{value!r} is not a value of native code")

    def _call(self, node: ast.Call) -> Operand:
        callee = self.static(node.func) if self.is_static(node.func) else None
        if isinstance(callee, type) and hasattr(callee, "_fields_"):
            return self._new_structure(Record(callee), node)
        if node.keywords:
            raise Unsupported("native code passes arguments by position")
        if callee is None or isinstance(callee, Routine):
            return self.builder.call(self.value(node.func), [self.value(each) for each in node.args])
        if getattr(callee, "__module__", None) == intrinsics.__name__:
            return self._intrinsic(callee.__name__, node.args)
        if get_origin(callee) is FixedArray and len(node.args) == 1:
            array = ArrayOf(resolve(get_args(callee)[0], self._scope), self.static(node.args[0]))
            return self.builder.load(self.builder.zeroed(array))
        arguments = [self.value(each) for each in node.args]
        if callee in (abs, min, max):
            return self._builtin(callee.__name__, arguments)
        if len(arguments) == 1 and (get_origin(callee) or callee in (int, float, bool)):
            return self._cast(arguments[0], resolve(callee, self._scope))
        raise Unsupported(f"native code cannot call `{ast.unparse(node.func)}` like this")

    def _new_structure(self, record: Record, node: ast.Call) -> Operand:
        if node.args:
            raise Unsupported(f"give the fields of {record} by name")
        fields = {each.arg or "": self.value(each.value) for each in node.keywords}
        made = self.builder.load(self.builder.zeroed(record))
        for name, value in fields.items():
            self.builder.store(self.builder.field(made, name), value)
        return made

    def _builtin(self, name: str, arguments: list[Operand]) -> Operand:
        builder = self.builder
        match name, arguments:
            case "abs", [x] if x.type == FLOAT:
                return Operand(FLOAT, builder.compute(f"call double @llvm.fabs.f64({x})"))
            case "abs", [x]:
                return self._builtin("max", [x, operators.unary(builder, ast.USub(), x)])
            case "min" | "max", [first, second, *others]:
                a, b = operators.promote(builder, first, second)
                is_better = operators.compare(builder, ast.Lt() if name == "min" else ast.Gt(), b, a)
                best = operators.select(builder, is_better, b, a)
                return self._builtin(name, [best, *others]) if others else best
        raise Unsupported(f"`{name}` cannot take {len(arguments)} arguments")

    def _cast(self, value: Operand, wanted: Type) -> Operand:
        builder = self.builder
        match value.type, wanted:
            case _ if wanted == BOOL:
                return builder.truth(value)
            case _ if (value.type, wanted) == (FLOAT, INT):
                return Operand(INT, builder.compute(f"call i64 @llvm.fptosi.sat.i64.f64({value})"))
            case PointerTo() | Prototype(), _ if wanted == INT:
                return Operand(INT, builder.compute(f"ptrtoint {value} to i64"))
            case _, PointerTo() | Prototype() if value.type == INT:
                return Operand(wanted, builder.compute(f"inttoptr {value} to ptr"))
            case (PointerTo() | Prototype(), PointerTo()) | (PointerTo(), Prototype()):
                return Operand(wanted, value.text)
            case _, Number():
                return builder.widen(builder.narrow(value, wanted), wanted)
        return builder.convert(value, wanted)

    def _intrinsic(self, name: str, arguments: list[ast.expr]) -> Operand:
        builder = self.builder
        match name, arguments:
            case "address_of", [node]:
                place = self.place(node)
                address = builder.load(place).text if isinstance(place.type, Record) else place.address
                return Operand(PointerTo(place.type), address)
            case "size_of", [node]:
                return integer(self.type_named(node).size)
            case "architecture_is", [node]:
                return self._constant(self.static(node) == self._module.architecture)
            case "pause", []:
                builder.emit(f"call void {_PAUSE[self._module.architecture]}")
                return _NO_VALUE
            case _, [left, right] if name in _OVERFLOWS:
                a, b = (builder.convert(self.value(each), INT) for each in (left, right))
                pair = builder.compute(f"call {{i64, i1}} @llvm.{_OVERFLOWS[name]}.with.overflow.i64({a}, {b})")
                return Operand(BOOL, builder.compute(f"extractvalue {{i64, i1}} {pair}, 1"))
            case _, [node, *operands, ordering] if name.startswith(("atomic_", "compare_")):
                return self._atomic(name, self.place(node), operands, self.static(ordering))
        raise Unsupported(f"`{name}` cannot take {len(arguments)} arguments")

    def _atomic(self, name: str, place: Storage, operands: list[ast.expr], ordering: Any) -> Operand:
        if place.is_aggregate or not isinstance(ordering, intrinsics.Ordering):
            raise Unsupported(f"`{name}` takes a number or a pointer first, and an ordering last")
        builder, stored, at = self.builder, place.type, f"ptr {place.address}"
        order = f"{ordering.value}, align {stored.size}"
        match name, [f"{stored.llvm} {builder.narrow(self.value(each), stored)}" for each in operands]:
            case "atomic_load", []:
                return builder.widen(builder.compute(f"load atomic {stored.llvm}, {at} {order}"), stored)
            case "atomic_store", [value]:
                builder.emit(f"store atomic {value}, {at} {order}")
                return _NO_VALUE
            case "atomic_add", [value]:
                return builder.widen(builder.compute(f"atomicrmw add {at}, {value} {order}"), stored)
            case "compare_exchange", [expected, value]:
                pair = builder.compute(f"cmpxchg {at}, {expected}, {value} {ordering.value} monotonic")
                return Operand(BOOL, builder.compute(f"extractvalue {{{stored.llvm}, i1}} {pair}, 1"))
        raise Unsupported(f"`{name}` cannot take {len(operands) + 2} arguments")
