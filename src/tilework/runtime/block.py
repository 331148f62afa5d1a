"""A block of a plan: launches that always run one after another, as the plain data that the disk cache holds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilework.runtime.size_program import Instruction


class PlannedLaunch(NamedTuple):
    """One kernel launch of a block. It is a tuple so that JSON stores it as a short list."""

    binary: int  # an index into `CompiledBlock.binaries`
    kernel: str  # the kernel's name
    origin: list[str]  # the ONNX nodes fused into it
    operator: str  # this and the next are as in `Label`
    module: str
    arguments: list[int]  # sizes: this launch's part of `RunSetup.arguments`, which starts with its header
    bases: list[int]  # for each argument, the memory that it is an offset into, or `NO_BASE`
    weights: list[int]  # for each argument whose base is the weights, which of them it points into
    work: list[int]  # sizes: this launch's row of `RunSetup.work`
    index_limit: int | None  # a size: the length of the axis whose indices the kernel checks
    index_name: str  # what an error calls such an index, as in `nodes.Gather`

    @property
    def failure_format(self) -> str:
        """The message for a failed check, as a printf format of the reported value and then of any limit.

        With an `index_name`, the value is the index as it was given, and the limit is the highest one.
        """
        node = f" in the node {self.origin[0]!r}".replace("%", "%%") if self.origin else ""
        if self.index_limit is None:
            return f"a check failed{node}, reporting %ld"
        if self.index_name:
            return f"the {self.index_name.replace('%', '%%')} %ld is not between 0 and %ld{node}"
        return f"index %ld is out of range for an axis of size %ld{node}"


@dataclass(frozen=True)
class Block:
    """A graph's launches, memory needs and shape guards, for any sizes that pass the guards.

    A field that is marked as a size may depend on the input shapes. So it holds not a number, but the position of the
    instruction in `size_program` that computes the number.
    """

    inputs: list[tuple[str, str, list[int | str]]]  # name, type and shape
    outputs: list[tuple[str, str, list[int | str]]]
    states: list[str]  # the inputs that a run updates in place
    takes_random_seed: bool  # as one more input, after the others
    dimensions: list[str]  # the named dimensions, in the order that the size program takes them
    size_program: list[Instruction]
    guards: list[tuple[int, bool, bool]]  # as in `ShapeGuard`: a size, `exact` and `speculative`
    output_shapes: list[list[int]]  # sizes
    arena_size: int  # a size: the bytes that the temporaries take
    size_tensors: list[tuple[int, list[int]]]  # sizes: an offset in the arena, and int64 values to write there
    weights: list[tuple[int, int]]  # the offset and size of each, which together fill `CompiledBlock.weights`
    launches: list[PlannedLaunch]

    @property
    def arguments(self) -> list[int]:
        """The `arguments` of all launches, in order."""
        return [at for each in self.launches for at in each.arguments]

    @property
    def bases(self) -> list[int]:
        """The `bases` of all launches, in order."""
        return [base for each in self.launches for base in each.bases]

    @property
    def weight_numbers(self) -> list[int]:
        """The `weights` of all launches, in order."""
        return [number for each in self.launches for number in each.weights]


@dataclass(frozen=True)
class CompiledBlock:
    """A block with its machine code and weights: all that a `LoadedBlock` needs."""

    block: Block
    binaries: list[bytes]
    weights: np.ndarray  # all of the packed weights, as bytes
