"""`tilework.Binding`: how a plugin says which method, configuration and kernel compute one node of a model."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from tilework.backends.cpu.targets import LEVELS
from tilework.core import dtypes
from tilework.core.errors import InputError
from tilework.executor.signature import nearest_hint
from tilework.graph.nodes import MatMulLike, Node
from tilework.language.jit import Kernel

ELEMENTWISE = "elementwise"  # the method of a launch that only computes an expression into memory
_OPERAND = re.compile(r"(\w+)\[((?:(?:\d+|\?),)*(?:\d+|\?)?)\]")


@dataclass(frozen=True, eq=False)
class Binding:
    """Says how one node of a model is computed. A plugin lists these in `BINDINGS`.

    `tilework eject` and `tilework tune --save` write them.

    - `node` is the ONNX node that `tilework inspect` lists first for a step, and `method` the method that it shows.
    - `config` sets the method's tile sizes. Packing and the grid follow from them. A setting that the method lacks is
      passed to the kernels that have a parameter of that name.
    - `kernels` maps the names of the method's kernels to replacements, which take the same arguments by name.
    - `grids` maps such names to functions, which get the arguments as a dict and return the grid.
    - `operands` are the types that the node's operands must have, as in "float32[?, 3, 224, 224]".
    - `only_on` names a CPU level or a GPU architecture. On any other, the binding is ignored.
    """

    node: str
    method: str
    _: KW_ONLY
    config: Mapping[str, Any] = field(default_factory=dict)
    kernels: Mapping[str, Kernel[..., None]] = field(default_factory=dict)
    grids: Mapping[str, Callable[[dict[str, Any]], Sequence[Any]]] = field(default_factory=dict)
    operands: Sequence[str] | None = None
    only_on: str | None = None

    def __post_init__(self) -> None:
        def require(condition: object, field: str, wanted: str) -> None:
            if not condition:
                raise InputError(f"in the binding of {self.node!r}, {field} must be {wanted}: {getattr(self, field)!r}")

        def maps_to(values: Any, test: Callable[[Any], bool]) -> bool:
            return isinstance(values, Mapping) and all(isinstance(k, str) and test(v) for k, v in values.items())

        require(isinstance(self.node, str), "node", "a name")
        require(isinstance(self.method, str), "method", "a name")
        require(isinstance(self.only_on, str | None), "only_on", "a name")
        if self.only_on and (hint := _misspelling_hint(self.only_on)):
            raise InputError(f"in the binding of {self.node!r}, only_on names no processor: {self.only_on!r}{hint}")
        require(maps_to(self.config, is_hashable), "config", "a dict of constants")
        require(maps_to(self.kernels, lambda x: isinstance(x, Kernel)), "kernels", "a dict of plain @jit kernels")
        require(maps_to(self.grids, callable), "grids", "a dict of functions")
        require(self.grids.keys() <= self.kernels.keys(), "grids", "for names that are in kernels")
        is_list = isinstance(self.operands, list | tuple) and all(map(_parsed, self.operands))
        require(self.operands is None or is_list, "operands", 'a list of types, such as ["float32[?, 8]"]')


def _misspelling_hint(name: str) -> str:
    """A hint if a name is nearly that of a CPU level or a GPU architecture, and otherwise "".

    Any other name must be allowed, since an OpenCL or Level Zero device may have it.
    """
    known = list(LEVELS)
    if gpu := re.fullmatch(r"sm[-_ ]?(\d+)[a-z]?|gfx[-_ ]?([0-9a-f]+)", name.strip().lower()):
        known = [f"sm_{gpu[1]}" if gpu[1] else f"gfx{gpu[2]}"]
    return "" if name in known else nearest_hint(name, known)


def anchor_of(node: Node) -> str:
    """The name of a node's anchor, which is the first ONNX node of its origin.

    A binding names only the anchor, since neighbouring nodes may share the others.
    """
    return next(iter(node.origin), "")


def matches(binding: Binding, node: Node) -> bool:
    """Whether a node has the bound ONNX node as its anchor, and the operands that the binding lists."""
    if binding.node != anchor_of(node):
        return False
    if binding.operands is None:
        return True
    is_of_type = functools.partial(_is_of_type, is_widened=widens(binding, node))
    return len(binding.operands) == len(node.operands) and all(map(is_of_type, node.operands, binding.operands))


def still_fit(bindings: Sequence[Binding], node: Node, replacement: Node) -> bool:
    """Whether each binding that lists the shapes of a node's operands also allows those of its replacement."""

    def has_shapes(x: Node, operands: Sequence[str]) -> bool:
        return len(operands) == len(x.operands) and all(map(_is_of_shape, x.operands, operands))

    listed = [each.operands for each in bindings if each.operands and each.node in node.origin]
    return all(has_shapes(replacement, each) for each in listed if has_shapes(node, each))


def widens(binding: Binding, node: Node) -> bool:
    """Whether a product of bfloat16 factors gets them as float32, which a plugin may have been written for."""
    if not (isinstance(node, MatMulLike) and all(dtypes.is_bfloat16(x.dtype) for x in node.factors)):
        return False
    return bool(binding.kernels) if binding.operands is None else not any("bfloat16" in x for x in binding.operands)


def has_field(binding: Binding, record: type, name: str) -> bool:
    """Whether each of the binding's kernels comes with its own copy of a library record, and that has this field."""
    copies = [inspect.unwrap(kernel).__globals__.get(record.__name__) for kernel in binding.kernels.values()]
    return all(isinstance(each, type) and name in inspect.signature(each).parameters for each in copies)


def takes(binding: Binding, name: str) -> bool:
    """Whether one of the binding's kernels has a parameter of this name."""
    return any(name in kernel._parameter_names for kernel in binding.kernels.values())


def operand_types(node: Node, fixed: Callable[[Node], bool] = lambda x: True) -> list[str]:
    """A node's operands as a binding lists them. A size is "?" if it is symbolic, or its operand is not `fixed`."""
    sizes = {x: [str(n) if isinstance(n, int) and fixed(x) else "?" for n in x.shape] for x in node.operands}
    return [f"{x.dtype}[{', '.join(sizes[x])}]" for x in node.operands]


def _is_of_type(x: Node, text: str, is_widened: bool) -> bool:
    dtype, _ = _parsed(text) or ("", [])
    own = "float32" if is_widened and dtypes.is_bfloat16(x.dtype) else str(x.dtype)
    return dtype == own and _is_of_shape(x, text)


def _is_of_shape(x: Node, text: str) -> bool:
    _, sizes = _parsed(text) or ("", [])
    return len(sizes) == x.rank and all(wanted in ("?", str(size)) for wanted, size in zip(sizes, x.shape, strict=True))


def _parsed(text: object) -> tuple[str, list[str]] | None:
    """Parse a type such as "float32[?, 8]" into its element type and sizes. Returns None if it is malformed."""
    found = _OPERAND.fullmatch(text.replace(" ", "")) if isinstance(text, str) else None
    return found and (found[1], list(filter(None, found[2].split(","))))


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
