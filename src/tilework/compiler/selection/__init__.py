"""Selection: chooses each node's kernel and configuration, and the layouts of its operands.

A view or element-wise node only grows a lazy expression. Any other node goes to the registry, which holds the kernels
that one compile may use: the library's specifications, listed here, with the user's bindings and the tuning records.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilework.compiler.bindings import Binding, matches, widens
from tilework.compiler.dataflow import Dataflow, Run, Store
from tilework.compiler.expressions import Expr, PendingKernel, Storage
from tilework.compiler.fusion import Fusion
from tilework.compiler.selection import (
    block_matmul,
    block_quantized,
    concat,
    coupling,
    custom,
    movement,
    paged_cache,
    recurrent,
    reductions,
    scans,
    trees,
)
from tilework.compiler.selection.cpu import attention as cpu_attention
from tilework.compiler.selection.cpu import conv as cpu_conv
from tilework.compiler.selection.cpu import dequantized as cpu_dequantized
from tilework.compiler.selection.cpu import matmul as cpu_matmul
from tilework.compiler.selection.cpu import paged_attention as cpu_paged_attention
from tilework.compiler.selection.cpu import recentred as cpu_recentred
from tilework.compiler.selection.cpu import widened as cpu_widened
from tilework.compiler.selection.cpu import winograd as cpu_winograd
from tilework.compiler.selection.gpu import attention as gpu_attention
from tilework.compiler.selection.gpu import conv as gpu_conv
from tilework.compiler.selection.gpu import matmul as gpu_matmul
from tilework.compiler.selection.gpu import paged_attention as gpu_paged_attention
from tilework.compiler.selection.operands import widened
from tilework.compiler.selection.spec import Candidate, KernelSpec, suits, why_disallowed
from tilework.core import dtypes
from tilework.core.options import CompileOptions, Configuration, Tuning
from tilework.core.target import GpuTarget, Target
from tilework.graph import block_nodes, nodes, paged
from tilework.graph import scans as scan_nodes
from tilework.graph.coupling import PairwiseCoupling
from tilework.graph.graph import Refusal
from tilework.graph.rewrite import Declined
from tilework.graph.trees import TreeEnsemble

Spec = KernelSpec[Any, Any]
Library = dict[type[nodes.Node], list[type[Spec]]]

# Where several specifications apply to a node, the cheapest candidate wins, and the earlier of two equal ones.
_EVERY_DEVICE: Library = {
    block_nodes.BlockMatMul: [block_matmul.matmul],
    block_nodes.BlockRows: [block_matmul.rows],
    nodes.Concat: [concat.concat],
    nodes.Custom: [custom.CustomKernel],
    nodes.Gather: [movement.gather],
    nodes.Normalize: [reductions.normalize],
    nodes.BlockQuantizedMatMul: [block_quantized.matmul],
    nodes.Pad: [movement.pad],
    nodes.Reduce: [reductions.reduce],
    nodes.Softmax: [reductions.softmax],
    paged.PagedWrite: [paged_cache.write],
    PairwiseCoupling: [coupling.couple],
    scan_nodes.QuantizedRecurrence: [recurrent.ByUnits],
    scan_nodes.Scan: [scans.scan],
    scan_nodes.Scatter: [scans.scatter],
    scan_nodes.TopK: [scans.top_k],
}
CPU_LIBRARY: Library = _EVERY_DEVICE | {
    nodes.Attention: [cpu_attention.Attention],
    nodes.Conv: [
        cpu_conv.DepthwiseConv,
        cpu_conv.PointwiseConv,
        cpu_conv.DirectConv,
        cpu_widened.WidenedConv,
        cpu_winograd.WinogradConv,
    ],
    nodes.MatMul: [
        cpu_matmul.MatMul,
        cpu_recentred.RecentredMatMul,
        cpu_widened.WidenedMatMul,
        cpu_dequantized.DequantizedMatMul,
    ],
    nodes.Pool: [cpu_conv.pool],
    paged.PagedAttention: [cpu_paged_attention.PagedAttention],
    scan_nodes.Recurrence: [recurrent.ByRows, recurrent.ByUnits],
    TreeEnsemble: [trees.on_cpu],
}
GPU_LIBRARY: Library = _EVERY_DEVICE | {
    nodes.Attention: [gpu_attention.Attention],
    nodes.Conv: [gpu_conv.DepthwiseConv, gpu_conv.PointwiseConv, gpu_conv.DirectConv],
    nodes.MatMul: [gpu_matmul.MatMul],
    nodes.Pool: [gpu_conv.pool],
    paged.PagedAttention: [gpu_paged_attention.attention],
    scan_nodes.Recurrence: [recurrent.ByRows],
    TreeEnsemble: [trees.on_gpu],
}


@dataclass(frozen=True, eq=False)
class Choice:
    """How a node is computed, and how else it could have been."""

    node: nodes.Node
    method: str
    config: Configuration
    candidates: list[Candidate]  # of every method that applies, the cheapest first
    binding: Binding | None = None  # the user's, if that made the choice

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.method, self.config)


@dataclass(frozen=True)
class Selection:
    """The result of the stage."""

    statements: list[Store | Run]
    inputs: list[Storage]
    outputs: list[Storage]
    choices: dict[Choice, list[PendingKernel]]  # each with the kernels that it calls; the last one finishes the node
    refusals: list[Refusal]


def select_kernels(fusion: Fusion, registry: Registry) -> Selection:
    """Walk the graph, operands first, and call the chosen kernel for each node that cannot be inlined."""
    graph, flow = fusion.graph, Dataflow(registry.target, fusion.graph.inputs)
    rooms = concat.ConcatRooms(flow, fusion.order)
    values: dict[nodes.Node, Expr] = {}
    choices: dict[Choice, list[PendingKernel]] = {}
    for node in fusion.order:
        operands = [values[x] for x in node.operands]
        if (value := flow.inline(node, operands)) is None:
            spec, choice = registry.choose(node, operands)
            earlier = len(flow.kernels)
            value = spec.call(flow, choice.config)
            choices[choice] = flow.kernels[earlier:]
        is_stored = node in fusion.materialized and (value.pending or value.operations)
        values[node] = rooms.materialize(node, value) if is_stored else value
    outputs = [flow.output(values[node]) for name, node in graph.outputs.items() if name not in graph.states]
    flow.overwrite({state: values[graph.outputs[name]] for name, state in graph.states.items()})
    return Selection(flow.statements, list(flow.inputs.values()), outputs, choices, registry.refusals)


class Registry:
    """Chooses a specification and a configuration for each node: a binding's, a tuning record's, or the cheapest."""

    def __init__(self, target: Target, options: CompileOptions, bindings: Sequence[Binding] = ()) -> None:
        self.target, self._options = target, options
        self._library = GPU_LIBRARY if isinstance(target, GpuTarget) else CPU_LIBRARY
        # A replaced kernel outranks a pinned tuning, and a later binding an earlier one.
        self._bindings = sorted(bindings, key=lambda each: bool(each.kernels))[::-1]
        self.refusals: list[Refusal] = []
        self.misfits: dict[Binding, str] = {}  # why a binding could not be followed for a node that it names

    def choose(self, node: nodes.Node, operands: Sequence[Expr]) -> tuple[Spec, Choice]:
        """Choose the specification and configuration for one node, and record why others did not apply."""
        usable: dict[str, Spec] = {}
        unusable: dict[str, str] = {}
        for kind in self._library[type(node)]:
            spec = kind(node, operands, self.target, self._options)
            if (verdict := spec.applies()) is True:
                usable[spec.method] = spec
            elif isinstance(verdict, Declined):
                unusable[spec.method] = f"{spec.method} does not apply to it, since {verdict.reason}"
                self.refusals.append(Refusal(spec.method.rpartition(".")[2], node.origin[:1], verdict.reason))
            else:
                unusable[spec.method] = f"{spec.method} does not apply to it with these options on this device"
        candidates = sorted((each for spec in usable.values() for each in spec.candidates()), key=lambda x: x.cost)

        def completed(method: str, config: Configuration) -> Configuration:
            own = [each.config for each in candidates if each.method == method]
            if usable[method].takes_only_candidates:
                return next(each for each in own if config.items() <= each.items())
            return {**own[0], **config}

        for binding in self._bindings:
            if binding.method in usable | unusable and matches(binding, node):
                if problem := unusable.get(binding.method) or why_disallowed(usable[binding.method], binding):
                    self.misfits[binding] = problem
                    continue
                spec = usable[binding.method]
                if widens(binding, node):
                    wide = [widened(x) if dtypes.is_bfloat16(x.dtype) else x for x in operands]
                    spec = type(spec)(node, wide, self.target, self._options)
                    candidates = spec.candidates()
                config = spec.adapted(completed(binding.method, binding.config), binding)
                return spec, Choice(node, binding.method, config, candidates, binding)
        tuned = self._options.tunings.get(layer_key(node)) if self._options.tunings else None
        # Nodes with one key differ in their weights' values, so a record may not suit them all.
        best = tuned if tuned and tuned.method in usable and suits(usable[tuned.method], tuned) else candidates[0]
        return usable[best.method], Choice(node, best.method, best.config, candidates)


def layer_key(node: nodes.Node) -> str:
    """What a tuning record is filed under. It is the same for all nodes that differ only in their operands' values."""
    if isinstance(node, nodes.Custom):
        return _digest(node.launch.fingerprint)
    operands = [(x.dtype.name, x.shape, isinstance(x, nodes.Const)) for x in node.operands]
    details = (node.window, node.groups, bool(node.direct_because)) if isinstance(node, nodes.Conv) else ()
    return _digest((type(node).__name__, operands, details))


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
