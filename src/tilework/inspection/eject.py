"""Writes the kernels that compute one ONNX node as a plugin, for `tilework eject`. It only reads launch records."""

import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.compiler.bindings import ELEMENTWISE, Binding, anchor_of, operand_types
from tilework.compiler.expressions import Expr, Number, Storage
from tilework.compiler.pipeline import Compilation
from tilework.compiler.scheduling import Launch, Output
from tilework.core.errors import InputError
from tilework.core.symbolic import Symbolic
from tilework.graph import nodes, scans
from tilework.graph.block_nodes import BlockMatMul
from tilework.graph.printer import type_text
from tilework.inspection.kernel_source import LIBRARY, copied_source, heading
from tilework.inspection.plugin_text import LINE_LENGTH, bindings_text, docstring, escaped, literal
from tilework.kernels import movement
from tilework.system import host

LISTING_HINT = "hint: `tilework inspect` lists the nodes that each step computes"
_WITH_WEIGHTS = nodes.Conv | nodes.MatMul | nodes.BlockQuantizedMatMul | BlockMatMul | scans.Recurrence


@dataclass(frozen=True)
class Ejected:
    """The launches that compute a node, and the bindings that would give them a plugin's kernels."""

    node: str
    anchor: str  # the node that the bindings name: this one, or the one into whose kernel it is fused
    launches: list[Launch]
    bindings: list[Binding]

    @property
    def kernel_names(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.launches))


def eject(node: str, plans: Sequence[Compilation], host_nodes: Sequence[str], has_regions: bool) -> Ejected:
    """Find a node's kernels in the first of a model's plans that computes it. Raises `InputError` if it has none."""
    plan = next((each for each in plans if any(node in x.origin for x in each.launches)), None)
    if plan is None:
        reason = _why_no_kernel(node, plans, host_nodes, has_regions)
        raise InputError(f"the node {node!r} has no kernel to eject: {reason}\n{LISTING_HINT}")
    anchor, launches = _launches_of(node, plan.launches)
    if any(each.choice and isinstance(each.choice.node, nodes.Custom) for each in launches):
        relation = "is" if anchor == node else f"is fused into {anchor!r}, which is"
        raise InputError(f"the node {node!r} {relation} a custom operator, whose kernels are already yours to edit")
    if any(each.is_replaced for each in launches):
        raise InputError(
            f"a plugin already replaces the kernel of the node {node!r}\n"
            "hint: edit that plugin, or leave it out to eject the library's kernel again"
        )
    return Ejected(node, anchor, launches, _bindings(anchor, launches, has_regions or speculates(plan)))


def speculates(plan: Compilation) -> bool:
    """Whether a plan has a speculative shape guard, so that even its static sizes may differ in another plan."""
    return any(each.speculative for each in plan.graph.guards)


def _why_no_kernel(node: str, plans: Sequence[Compilation], host_nodes: Sequence[str], has_regions: bool) -> str:
    if any(each.endswith(f" {node!r}") for each in host_nodes):
        return "it runs on the host, in NumPy"
    imported = [x for plan in plans for x in plan.graph.nodes() if node in x.origin]
    varying = [x for x in imported if not all(isinstance(each, nodes.Const) for each in x.operands)]
    if varying and all(isinstance(x, nodes.View) for x in varying):
        return "it is only a view, which changes how other kernels address memory"
    if has_regions and not imported:
        return "it was folded away, or these inputs do not reach it"
    return "it was folded away, or no output needs it"


def _launches_of(node: str, launches: Sequence[Launch]) -> tuple[str, list[Launch]]:
    """The anchor of the kernels that compute a node, and their launches.

    Padding and copying are left out if the node has other kernels, since a plan for other sizes may not need them.
    """
    holders = [each for each in launches if node in each.origin]
    if not any(_anchor(each) == node for each in holders):
        if elementwise := [each for each in holders if not each.choice]:
            return node, elementwise
        anchors = list(dict.fromkeys(map(_anchor, holders)))
        if len(anchors) > 1:
            names = _listed(map(repr, anchors))
            raise InputError(f"the node {node!r} is fused into the kernels of {names}\nhint: eject one of those")
        (node,) = anchors
    own = [each for each in launches if _anchor(each) == node]
    is_in_padding = all(each.kernel is movement.pad for each in holders if each.choice)
    return node, [each for each in own if is_in_padding or each.kernel is not movement.pad]


def _anchor(launch: Launch) -> str:
    return anchor_of(launch.choice.node) if launch.choice else ""


def _bindings(anchor: str, launches: Sequence[Launch], sizes_vary: bool) -> list[Binding]:
    """One binding for each method and list of operand types."""
    groups: dict[tuple[str, tuple[str, ...] | None], list[Launch]] = {}
    for each in launches:
        key = (each.choice.method, _operands(each.choice.node, sizes_vary)) if each.choice else (ELEMENTWISE, None)
        groups.setdefault(key, []).append(each)
    bindings = []
    for (method, operands), own in groups.items():
        config, kernels = own[0].choice.config if own[0].choice else {}, {each.name: each.kernel for each in own}
        bindings.append(Binding(anchor, method, config=config, kernels=kernels, operands=operands))
    # Where two match a node the later wins, so the one with fewer open sizes must be later.
    return sorted(bindings, key=lambda each: -"".join(each.operands or ()).count("?"))


def _operands(node: nodes.Node, sizes_vary: bool) -> tuple[str, ...]:
    """The operand types to list in a node's binding.

    With `sizes_vary`, other plans may compute the node at other sizes, so only those of weights are certain.
    """

    def is_fixed(x: nodes.Node) -> bool:
        return not sizes_vary or (isinstance(x, nodes.Const) and isinstance(node, _WITH_WEIGHTS))

    return tuple(operand_types(node, is_fixed))


def plugin_source(ejected: Ejected, model: str, file: str, processor: str, options: Sequence[str]) -> str:
    """The text of the plugin. `options` are the command-line words that the model must be compiled with."""
    kinds = [type(x) for launch in ejected.launches for x in launch.arguments.values()]
    records = [each for each in kinds if each.__module__.startswith(LIBRARY)]
    parts = [
        docstring(list(_header(ejected, model, file, processor, options))),
        copied_source(dict.fromkeys(each.kernel for each in ejected.launches), records) + "\n",
        heading("Where it runs"),
        bindings_text(ejected.bindings),
    ]
    return "\n".join(parts)


def _header(ejected: Ejected, model: str, file: str, processor: str, options: Sequence[str]) -> Iterator[str]:
    """Yield the lines of the plugin's docstring: how to use the file, and the arguments of each launch."""
    kernels = "kernel" if len(ejected.kernel_names) == 1 else "kernels"
    yield from _wrapped(f"The {kernels} of the node {ejected.anchor!r} in {model}, ejected for {processor}.")
    yield ""
    if ejected.anchor != ejected.node:
        yield from _wrapped(f"The node {ejected.node!r} has no kernel of its own, and is computed here.")
    yield "Edit anything below. It runs for this node only, once you give the file as a plugin:"
    yield ""
    for command in ("verify", "bench"):
        yield f"    {host.command_line(['tilework', command, model, *options, '--plugin', file])}"
    yield ""
    yield from _wrapped(f"In Python, pass plugins=[{literal(file)}] to tilework.compile.")
    yield "The tile sizes are in `config`, at the end. The packing of weights, the arguments and the grid follow them."
    yield "An array's loads compute its prologue, and stores to `out` the epilogue. So store each result only once."
    for launch in ejected.launches:
        yield ""
        yield from _launch_lines(launch)


def _launch_lines(launch: Launch) -> Iterator[str]:
    """A launch as it was when it was ejected: its grid, its arguments, and the nodes that are fused into it."""
    yield from _wrapped(f"`{launch.name}` was launched on the grid {_value(launch.grid)}, with:")
    width = max(map(len, launch.arguments))
    for name in launch.kernel._parameter_names:
        if name in launch.arguments:
            value = launch.arguments[name]
            text = _output(value, launch) if isinstance(value, Output) else _value(value)
            yield from _wrapped(text, f"    {name.ljust(width)}  ")
    own = launch.choice.node.origin if launch.choice else ()
    loaded = [name for x in launch.arguments.values() if isinstance(x, Expr) for name in x.origin]
    fused = {
        "It computes": own,
        "Its prologue computes": [name for name in launch.origin if name in loaded and name not in own],
        "Its epilogue computes": [name for name in launch.origin if name not in loaded and name not in own],
    }
    for start, names in fused.items():
        if names:
            yield from _wrapped(f"{start} {_listed(map(repr, names))}.")


def _output(out: Output, launch: Launch) -> str:
    text = type_text(launch.dtype, out.destination.shape)
    if out.epilogue and out.epilogue.operations:
        return f"{text}, stored as {out.destination.dtype} after: {', '.join(out.epilogue.operations)}"
    return text


def _value(value: Any) -> str:
    """An argument as the kernel sees it: an array's type and shape, a record's fields, or a constant."""
    if isinstance(value, Expr):
        text = type_text(value.dtype, value.shape)
        if isinstance(number := value.terms[-1], Number):
            return f"{text} of {number.value}"
        is_constant = all(isinstance(x.source, Storage) and x.source.weight for x in value.leaves)
        prologue = f" (loaded through: {', '.join(value.operations)})" * bool(value.operations)
        return f"{'constant ' * is_constant}{text}{prologue}"
    if dataclasses.is_dataclass(value) and not isinstance(value, Symbolic):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        fields = value._asdict()
    elif isinstance(value, tuple | list):
        return f"({', '.join(map(_value, value))}{',' * (len(value) == 1)})"
    else:
        return literal(value) if isinstance(value, str) else str(value)
    return f"{type(value).__name__}({', '.join(f'{name}={_value(x)}' for name, x in fields.items())})"


def _wrapped(text: str, start: str = "") -> list[str]:
    """Lines of the header. `start` leads the first, and the others are indented to match."""
    width, indent = LINE_LENGTH - len('"""'), " " * len(start)
    return textwrap.TextWrapper(width, start, indent, break_long_words=False, break_on_hyphens=False).wrap(
        escaped(text)
    )


def _listed(texts: Iterable[str]) -> str:
    *others, last = texts
    return f"{', '.join(others)} and {last}" if others else last
