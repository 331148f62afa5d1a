"""Splits a graph's results into the outputs that Tilework computes, and the views of those that PyTorch then takes.

Every output of a model is a new dense array. But results that share memory in eager mode must go on sharing it, since
code after the graph may write to one and read the other.
"""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tilework.compat.pytorch.tensors import to_tensor


@dataclass(frozen=True)
class Output:
    """What PyTorch expects of one of the model's outputs."""

    is_integer: bool  # a size, which Python gets as an `int`
    axis_order: tuple[int, ...] | None  # outermost first, for a layout that is not contiguous

    @staticmethod
    def like(value: Any) -> "Output":
        """Describe a traced value."""
        if not isinstance(value, torch.Tensor):
            return Output(True, None)
        # A broadcast axis has no place in the order. Hints are used because they add no guards.
        sizes, strides = ([optimization_hint(x) for x in each] for each in (value.shape, value.stride()))
        placed = [axis for axis in range(value.ndim) if sizes[axis] > 1 and strides[axis]]
        by_stride = iter(sorted(placed, key=lambda axis: -strides[axis]))
        order = tuple(next(by_stride) if axis in placed else axis for axis in range(value.ndim))
        return Output(False, None if list(order) == sorted(order) else order)

    def of(self, array: np.ndarray) -> Any:
        """An array in the type and layout that PyTorch has traced, on which views of it may rely."""
        if self.is_integer:
            return int(array)
        tensor = to_tensor(array)
        if self.axis_order is None:
            return tensor
        return torch.empty_permuted(tensor.shape, self.axis_order, dtype=tensor.dtype, device="cpu").copy_(tensor)


def view_written_inputs(graph: Any, metadata: Any) -> None:
    """Make each result that is a view of an input's new value a view of the input itself.

    AOTAutograd uses only such a result's layout, which must be that of the caller's memory. `metadata` is its record of
    the graph, whose first results are the new values.
    """
    end, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    results, written = list(end.args[0]), metadata.mutated_inp_runtime_indices
    new_values = dict(zip(written, results, strict=False))
    for at, info in enumerate(metadata.output_info, len(written)):
        if info.output_type == OutputType.alias_of_input and info.base_idx in new_values:
            chain, view = _view_chain(results[at]), inputs[info.base_idx]
            for node in reversed(chain[: chain.index(new_values[info.base_idx])]):
                with graph.inserting_before(end):
                    view = graph.call_function(node.target, (view, *node.args[1:]), node.kwargs)
                view.meta["val"] = node.meta["val"]
            results[at] = view
    end.args = (tuple(results),)


def split_results(graph: Any, places: Mapping[Any, int]) -> tuple[list[Any], Callable[..., Sequence[Any]]]:
    """Make a graph return only distinct nodes, of which none is a view of another's memory.

    Returns those nodes, and the function that makes the original results from the list of the graph's arguments and
    those nodes' values. `places` gives each input's place in that list.
    """
    end, rest = graph.output_node(), torch.fx.Graph()
    chains = [_view_chain(node) for node in end.all_input_nodes]
    sharers = Counter(chain[-1] for chain in chains)
    # A view of an input must be a true one, since AOTAutograd may take it again by the result's strides and offset.
    shared = [chain for chain in chains if sharers[chain[-1]] > 1 or chain[-1] in places]
    deferred = {node for chain in shared for node in chain[:-1]}
    views = [node for node in graph.nodes if node in deferred]
    needed = (x for node in (*views, end) for x in node.all_input_nodes if x not in deferred)
    sources = dict.fromkeys(needed)
    outputs, arguments = [node for node in sources if node not in places], rest.placeholder("arguments")
    copies = {node: rest.placeholder(f"output_{at}") for at, node in enumerate(outputs)}
    copies |= {x: rest.call_function(operator.getitem, (arguments, places[x])) for x in sources if x in places}
    for node in views:
        copies[node] = rest.call_function(node.target, *torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__))
    rest.output(torch.fx.map_arg(end.args[0], copies.__getitem__))
    end.args = (tuple(outputs),)
    graph.eliminate_dead_code()
    return outputs, torch.fx.GraphModule(torch.nn.Module(), rest).forward


def _view_chain(node: Any) -> list[Any]:
    """A node, the node that it is a view of, and so on, ending with the one that owns the memory."""
    chain = [node]
    while getattr((node.args[0] if node.target is operator.getitem else node).target, "is_view", False):
        chain.append(node := node.args[0])
    return chain
