"""The entry point that TorchDynamo calls with each graph that it captures.

PyTorch's AOTAutograd first makes the graph functional. Its wrapper then writes back what the graph mutates, and
restores the aliasing of outputs, so Tilework only ever sees a pure function of tensors and integers.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.utils import _pytree as pytree

from tilework.compat.pytorch.compiled_graph import CompiledGraph
from tilework.compat.pytorch.graph_export import export_graph
from tilework.core.errors import InputError
from tilework.executor.signature import nearest_hint

_OPTIONS = ("device", "threads", "precision", "winograd", "plugins")  # those of `tilework.compile`
# Operators that the exporter gets wrong, so they are spelled out first. It takes any batch norm to be in eval mode.
_MISTRANSLATED = (torch.ops.aten._native_batch_norm_legit_functional, torch.ops.aten._native_batch_norm_legit)
_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def compile_graph(
    graph: Any, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `mode` and `options` are those given to `torch.compile`."""
    if mode is not None:
        raise InputError(f"mode={mode!r} is one of Inductor's; Tilework takes options={{...}} instead")
    given = dict(options or {})
    for name in given.keys() - set(_OPTIONS):
        raise InputError(f"there is no option {name!r}; there are {', '.join(_OPTIONS)}{nearest_hint(name, _OPTIONS)}")
    if _needs_gradients(graph):
        return _refuse_gradients  # Dynamo guards on the gradient mode, so a call under `no_grad` gets its own graph

    def compile_functional(functional: Any, _: Sequence[Any]) -> CompiledGraph:
        return CompiledGraph(export_graph(functional, graph), given)

    decompositions = {**get_decompositions(_MISTRANSLATED), _ATTENTION: _repeat_shared_heads}
    backend = aot_autograd(fw_compiler=compile_functional, decompositions=decompositions)
    compiled: Callable[..., Any] = backend(graph, example_inputs)
    return compiled


def _repeat_shared_heads(query: Any, key: Any, value: Any, *arguments: Any, **keywords: Any) -> Any:
    """Give each head of a grouped-query attention its own keys, which the exporter takes for granted."""
    if key.shape[1] == query.shape[1]:
        return NotImplemented
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    return _ATTENTION(query, key, value, *arguments, **keywords)


def _needs_gradients(graph: Any) -> bool:
    """Whether a graph computes a result, or changes an input, in a way that autograd would have to follow."""
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    inputs = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    changed = [x for x in inputs if isinstance(x, torch.Tensor) and not x.is_inference() and x._version]
    return any(getattr(x, "grad_fn", None) is not None for x in pytree.tree_leaves([results, changed]))


def _refuse_gradients(*_: Any) -> NoReturn:
    raise InputError(
        "this call needs gradients, but Tilework compiles only for inference\n"
        "hint: call it under torch.no_grad() or torch.inference_mode(), or use module.requires_grad_(False)"
    )
