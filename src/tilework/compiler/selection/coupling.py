"""The specification of pairwise coupling."""

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr
from tilework.compiler.selection.spec import fixed_spec
from tilework.graph.coupling import PairwiseCoupling
from tilework.kernels.coupling import couple as couple_kernel

_CYCLES_FOR_A_CLASS = 200  # over the few sweeps that are usual


@fixed_spec("pairwise_coupling")
def couple(flow: Dataflow, node: PairwiseCoupling, q: Expr) -> Expr:
    arguments = {"q": flow.row_major(q), "TOLERANCE": node.tolerance, "SWEEPS": node.sweeps}
    cycles = _CYCLES_FOR_A_CLASS * node.shape[0] * node.shape[1]
    return flow.call(couple_kernel, arguments, node.shape[:1], node.dtype, node.shape, cycles)
