"""Carries out a graph's planned steps in NumPy, which tests the stages before code generation without compiling.

It knows the kernels that copy, transpose and scan. Memory starts as NaN, and an address outside a buffer is an error.
"""

from collections.abc import Mapping

import numpy as np

from tilework.compiler.expressions import Expr, Leaf, PendingKernel, Storage
from tilework.compiler.fusion import fuse
from tilework.compiler.scheduling import Launch, Schedule, schedule_launches
from tilework.compiler.selection import Registry, select_kernels
from tilework.core import scalar, symbolic
from tilework.core.options import CompileOptions
from tilework.core.target import Target
from tilework.graph.graph import Graph

KERNELS = {"copy": lambda x: x, "transpose": lambda x: x.swapaxes(1, 2), "scan": lambda x: x.cumsum(1)}


def scheduled(graph: Graph, target: Target) -> Schedule:
    """The launches of an optimized graph, with no code generated."""
    return schedule_launches(select_kernels(fuse(graph), Registry(target, CompileOptions())), target)


class Memory:
    """The float32 buffers of one run."""

    def __init__(self, inputs: Mapping[Storage, np.ndarray], dimensions: Mapping[str, int]) -> None:
        self._buffers = {storage: x.ravel() for storage, x in inputs.items()}
        self._dimensions = dimensions

    def __getitem__(self, storage: Storage) -> np.ndarray:
        if storage not in self._buffers:
            self._buffers[storage] = np.full(self._number(storage.size) // 4, np.nan, np.float32)
        return self._buffers[storage]

    def run(self, step: Launch) -> None:
        epilogue, destination, _ = step.arguments["out"]
        result = KERNELS[step.name](self._value(step.arguments["x"]))
        (leaf,) = destination.leaves
        addresses = self._addresses(leaf, destination)
        assert addresses.shape == result.shape
        self[leaf.source][addresses] = self._value(epilogue, result) if epilogue else result

    def _value(self, expression: Expr, stored: np.ndarray | None = None) -> np.ndarray:
        values = []
        for term in expression.terms:
            if not isinstance(term, Leaf):
                values.append(scalar.compute(term.op, *(values[each] for each in term.operands)))
            elif isinstance(term.source, PendingKernel):
                values.append(stored)
            else:
                values.append(self[term.source][self._addresses(term, expression)])
        return values[-1]

    def _addresses(self, leaf: Leaf, expression: Expr) -> np.ndarray:
        """From the modes of each axis, as a kernel works them out."""
        addresses = np.array(self._number(leaf.layout.offset))
        for size, modes in zip(expression.shape, leaf.layout.split(expression.shape), strict=True):
            along = np.zeros(1 if modes else self._number(size), int)
            for mode in modes:
                along = (along[:, None] + np.arange(self._number(mode.size)) * self._number(mode.stride)).ravel()
            addresses = addresses[..., None] + along
        assert addresses.min(initial=0) >= 0
        return addresses

    def _number(self, size: symbolic.Size) -> int:
        return size if isinstance(size, int) else symbolic.evaluate(size, self._dimensions)
