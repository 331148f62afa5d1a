"""Carries out a graph's planned steps in NumPy, which tests the planner far faster than compiling them would.

It knows the kernels that copy, transpose and scan. Memory starts as NaN, and an address outside a buffer is an error.
"""

from collections.abc import Mapping

import numpy as np

from tilework.core import scalar, symbolic
from tilework.engine.formulas import Formula, Job, Leaf, Storage
from tilework.engine.steps import Step

KERNELS = {"copy": lambda x: x, "transpose": lambda x: x.swapaxes(1, 2), "scan": lambda x: x.cumsum(1)}


class Memory:
    """The float32 buffers of one run."""

    def __init__(self, inputs: Mapping[Storage, np.ndarray], dimensions: Mapping[str, int]) -> None:
        self._buffers = {storage: x.ravel() for storage, x in inputs.items()}
        self._dimensions = dimensions

    def __getitem__(self, storage: Storage) -> np.ndarray:
        if storage not in self._buffers:
            self._buffers[storage] = np.full(self._number(storage.size) // 4, np.nan, np.float32)
        return self._buffers[storage]

    def run(self, step: Step) -> None:
        epilogue, destination, _ = step.arguments["out"]
        result = KERNELS[step.name](self._value(step.arguments["x"]))
        (leaf,) = destination.leaves
        addresses = self._addresses(leaf, destination)
        assert addresses.shape == result.shape
        self[leaf.source][addresses] = self._value(epilogue, result) if epilogue else result

    def _value(self, formula: Formula, stored: np.ndarray | None = None) -> np.ndarray:
        values = []
        for term in formula.terms:
            if not isinstance(term, Leaf):
                values.append(scalar.compute(term.op, *(values[each] for each in term.operands)))
            elif isinstance(term.source, Job):
                values.append(stored)
            else:
                values.append(self[term.source][self._addresses(term, formula)])
        return values[-1]

    def _addresses(self, leaf: Leaf, formula: Formula) -> np.ndarray:
        """From the modes of each axis, as a kernel works them out."""
        addresses = np.array(self._number(leaf.layout.offset))
        for size, modes in zip(formula.shape, leaf.layout.split(formula.shape), strict=True):
            along = np.zeros(1 if modes else self._number(size), int)
            for mode in modes:
                along = (along[:, None] + np.arange(self._number(mode.size)) * self._number(mode.stride)).ravel()
            addresses = addresses[..., None] + along
        assert addresses.min(initial=0) >= 0
        return addresses

    def _number(self, size: symbolic.Size) -> int:
        return size if isinstance(size, int) else symbolic.evaluate(size, self._dimensions)
