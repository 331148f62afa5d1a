"""The specification of attention over a paged key-value cache on a GPU."""

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr
from tilework.compiler.selection.paged_cache import attention_arguments
from tilework.compiler.selection.spec import fixed_spec
from tilework.graph.paged import PagedAttention
from tilework.kernels.gpu.paged_attention import paged_attention


@fixed_spec("gpu.paged_attention")
def attention(flow: Dataflow, node: PagedAttention, *operands: Expr) -> Expr:
    sequences, tokens, heads, _ = node.shape
    arguments = attention_arguments(flow, node, *operands)
    return flow.call(paged_attention, arguments, (heads, tokens, sequences), node.dtype, node.shape)
