"""Compiles native functions to a module of LLVM IR. This file has the statements, and `expressions` the rest."""

import ast
import inspect
import linecache
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilework.backends.cpu.native import operators
from tilework.backends.cpu.native.builder import Operand, integer, parameter_list, passed_as
from tilework.backends.cpu.native.expressions import ExpressionCompiler
from tilework.backends.cpu.native.ir_types import C_STRING, INT, VOID, Unsupported, prototype_of, resolve
from tilework.backends.cpu.native.types import Routine, Symbol
from tilework.core.target import system_of


class NativeSourceError(Exception):
    """A native function cannot be compiled. The message names its file and line."""


def llvm_module(entries: Sequence[Callable[..., Any]], triple: str) -> str:
    """Return the LLVM IR of these functions, which are exported by name, and of everything that they reach."""
    return _Module(entries, triple).text()


class _Module:
    """The functions, declarations and strings of one module."""

    def __init__(self, entries: Sequence[Any], triple: str) -> None:
        self.architecture = triple.partition("-")[0]
        self._system = system_of(triple)
        self._entries = [self._version(each) for each in entries]
        self._addresses: dict[object, Operand] = {}
        self._uses: Counter[object] = Counter()
        self._parts = [f'target triple = "{triple}"']
        self._pending: list[Routine] = []
        self._files: dict[str, ast.Module] = {}

    def text(self) -> str:
        for entry in self._entries:
            with _at_line(entry, entry.__wrapped__.__code__.co_firstlineno):
                self.address(entry)
        definitions: dict[Routine, tuple[str, str]] = {}
        while self._pending:
            routine = self._pending.pop()
            name = self._addresses[routine].text
            definitions[routine] = _FunctionCompiler(routine, self).definition(name, self._tree(routine))
        for routine, (header, body) in definitions.items():
            linkage = "" if routine in self._entries else "internal "
            # LLVM inlines a function with one caller anyway. Unless told to do so first, it optimizes the same code
            # again at each level of a chain of calls, and the build takes half as long again.
            inlining = " alwaysinline" if linkage and self._uses[routine] == 1 else ""
            self._parts.append(f"define {linkage}{header} nounwind{inlining} {{\n{body}\n}}")
        return "\n\n".join(dict.fromkeys(self._parts))

    def address(self, thing: Routine | Symbol[Any] | bytes) -> Operand:
        thing = self._version(thing) if isinstance(thing, Routine) else thing
        key = thing.name if isinstance(thing, Symbol) else thing
        if key not in self._addresses:
            self._addresses[key] = self._add(thing)
        self._uses[key] += 1
        return self._addresses[key]

    def _version(self, routine: Routine) -> Routine:
        """Return the target system's version of a function."""
        version = routine.versions.get(self._system, routine)
        if version is not routine and prototype_of(version) != prototype_of(routine):
            raise Unsupported(f"{routine.__name__} has another signature on {self._system}")
        return version

    def _add(self, thing: Routine | Symbol[Any] | bytes) -> Operand:
        if isinstance(thing, bytes):
            name, escaped = f"@string.{len(self._addresses)}", "".join(f"\\{byte:02x}" for byte in thing)
            self._parts.append(f'{name} = private constant [{len(thing) + 1} x i8] c"{escaped}\\00"')
            return Operand(C_STRING, name)
        if isinstance(thing, Symbol):
            self._parts.append(f"@{thing.name} = external global i8")
            return Operand(resolve(vars(thing)["__orig_class__"], {}), f"@{thing.name}")
        prototype, name = prototype_of(thing), f"@{thing.__name__}"
        if thing.is_external:
            self._parts.append(f"declare {prototype.result.llvm} {name}({parameter_list(prototype)})")
            return Operand(prototype, name)
        self._pending.append(thing)
        # Functions of different modules may share a name, with each other or with one of the C library's.
        return Operand(prototype, name if thing in self._entries else f"{name}.{len(self._addresses)}")

    def _tree(self, routine: Routine) -> ast.FunctionDef:
        """Find a function's syntax tree by the line of its decorator. Each file is parsed once."""
        code = routine.__wrapped__.__code__
        if code.co_filename not in self._files:
            self._files[code.co_filename] = ast.parse("".join(inspect.findsource(routine.__wrapped__)[0]))
        functions = (node for node in ast.walk(self._files[code.co_filename]) if isinstance(node, ast.FunctionDef))
        return next(x for x in functions if x.decorator_list and x.decorator_list[0].lineno == code.co_firstlineno)


@contextmanager
def _at_line(routine: Routine, line: int) -> Iterator[None]:
    """Report what is unsupported in this block as an error at a line of a function."""
    try:
        yield
    except Unsupported as error:
        file = routine.__wrapped__.__code__.co_filename
        source = linecache.getline(file, line).strip()
        raise NativeSourceError(f"{file}:{line}: in {routine.__name__}: {error}\n    {source}") from None


class _FunctionCompiler(ExpressionCompiler):
    """Translates the statements of one function."""

    def __init__(self, routine: Routine, module: _Module) -> None:
        super().__init__(routine, module)
        self._routine, self._prototype = routine, prototype_of(routine)
        self._loops: list[tuple[str, str]] = []  # where `continue` and `break` go

    def definition(self, name: str, tree: ast.FunctionDef) -> tuple[str, str]:
        """Return the function's header and body in LLVM IR."""
        builder, result, parameters = self.builder, self._prototype.result, []
        with _at_line(self._routine, tree.lineno):
            if tree.args.vararg or tree.args.kwonlyargs or tree.args.kwarg or tree.args.defaults:
                raise Unsupported("a native function has only positional parameters, with no defaults")
            for each, stored in zip(tree.args.posonlyargs + tree.args.args, self._prototype.parameters, strict=True):
                parameters.append(f"{passed_as(stored)} %in.{each.arg}")
                self.variables[each.arg] = builder.variable(stored)
                builder.store(self.variables[each.arg], builder.widen(f"%in.{each.arg}", stored))
            self._block(tree.body)
            if builder.is_reachable and result != VOID:
                raise Unsupported(f"it can reach its end without returning {result}")
        builder.emit("ret void" if result == VOID else "unreachable")
        return f"{result.llvm} {name}({', '.join(parameters)})", builder.body()

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            with _at_line(self._routine, statement.lineno):
                self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        builder = self.builder
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for target, operand in zip(targets, [self.value(each) for each in values], strict=True):
                    self._assign(target, operand)
            case ast.Assign(targets, value):
                operand = self.value(value)
                for target in targets:
                    self._assign(target, operand)
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value) if name not in self.variables:
                operand = self.value(value)
                self.variables[name] = builder.variable(self.type_named(annotation))
                builder.store(self.variables[name], operand)
            case ast.AugAssign(target, operator, value):
                place = self.place(target)
                builder.store(place, operators.binary(builder, operator, builder.load(place), self.value(value)))
            case ast.If(test, body, orelse):
                yes, no = builder.label(), builder.label()
                self.branch(test, yes, no)
                self._arms([(yes, body), (no, orelse)])
            case ast.Match(subject, cases):
                self._match(builder.convert(self.value(subject), INT), cases)
            case ast.While(test, body, []):
                head, inside, done = builder.label(), builder.label(), builder.label()
                builder.start_block(head)
                self.branch(test, inside, done)
                builder.start_block(inside)
                self._loop_body(body, head, done)
            case ast.For(target, ast.Call(ast.Name("range"), [_, *_] as bounds), body, []) if len(bounds) <= 3:
                self._for(target, bounds, body)
            case ast.Continue() | ast.Break():
                builder.jump(self._loops[-1][isinstance(node, ast.Break)])
            case ast.Return(None) if self._prototype.result == VOID:
                builder.end_block("ret void")
            case ast.Return(ast.expr() as value) if (result := self._prototype.result) != VOID:
                builder.end_block(f"ret {result.llvm} {builder.narrow(self.value(value), result)}")
            case _:
                raise Unsupported(f"native code has no such {type(node).__name__} statement")

    def _assign(self, target: ast.expr, value: Operand) -> None:
        if isinstance(target, ast.Name) and target.id not in self.variables:
            self.variables[target.id] = self.builder.variable(value.type)
        self.builder.store(self.place(target), value)

    def _arms(self, arms: Sequence[tuple[str, Sequence[ast.stmt]]]) -> None:
        """Translate the labelled alternatives of a branch, which all continue at one block."""
        done = self.builder.label()
        for label, body in arms:
            self.builder.start_block(label)
            self._block(body)
            self.builder.jump(done)
        self.builder.start_block(done)

    def _match(self, subject: Operand, cases: Sequence[ast.match_case]) -> None:
        arms = [(self.builder.label(), case.body) for case in cases] + [(self.builder.label(), [])]
        default, targets = arms[-1][0], dict[Operand, str]()
        for (label, _), case in zip(arms, cases, strict=False):
            for pattern in case.pattern.patterns if isinstance(case.pattern, ast.MatchOr) else [case.pattern]:
                with _at_line(self._routine, pattern.lineno):
                    match pattern, case.guard:
                        case ast.MatchAs(None, None), None:
                            default = label
                        case ast.MatchValue(value), None if isinstance(number := self.static(value), int):
                            targets.setdefault(integer(number), label)
                        case _:
                            raise Unsupported("a case is an integer constant, several of them or `_`, with no guard")
        table = " ".join(f"{number}, label %{label}" for number, label in targets.items())
        self.builder.end_block(f"switch {subject}, label %{default} [{table}]", default, *targets.values())
        self._arms(arms)

    def _for(self, target: ast.expr, bounds: Sequence[ast.expr], body: Sequence[ast.stmt]) -> None:
        builder, step = self.builder, self.static(bounds[2]) if len(bounds) == 3 else 1
        if not isinstance(step, int) or not step:
            raise Unsupported("the step of a range is a constant integer, other than zero")
        start, stop = [integer(0), *(builder.convert(self.value(each), INT) for each in bounds[:2])][-2:]
        head, inside, done = builder.label(), builder.label(), builder.label()
        builder.store(counter := builder.variable(INT), start)
        builder.start_block(head)
        index = builder.load(counter)
        builder.branch(operators.compare(builder, ast.Lt() if step > 0 else ast.Gt(), index, stop), inside, done)
        builder.start_block(inside)
        builder.store(counter, operators.binary(builder, ast.Add(), index, integer(step)))
        self._assign(target, index)
        self._loop_body(body, head, done)

    def _loop_body(self, body: Sequence[ast.stmt], head: str, done: str) -> None:
        self._loops.append((head, done))
        self._block(body)
        self._loops.pop()
        self.builder.jump(head)
        self.builder.start_block(done)
