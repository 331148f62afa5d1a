"""A compiled model as plain data, which is what the disk cache holds."""

from dataclasses import dataclass

import numpy as np

from tilework.engine.arithmetic import Instruction


@dataclass(frozen=True)
class Plan:
    """Whatever depends on the shape is given as the position of an instruction of `arithmetic`."""

    inputs: list[tuple[str, str, list[int | str]]]  # name, type and shape
    outputs: list[tuple[str, str, list[int | str]]]
    draws: bool  # whether it takes one more input, for random numbers
    dimensions: list[str]
    arithmetic: list[Instruction]
    assumptions: list[tuple[int, bool, bool]]  # as in the graph: a size, `exact` and `guessed`
    output_shapes: list[list[int]]
    arena_size: int
    size_tensors: list[tuple[int, list[int]]]  # an offset in the arena, and the int64 values to write there
    launches: list[tuple[int, int]]  # a binary, and its number of parameters
    origins: list[list[str]]  # for each launch, the ONNX nodes fused into it
    kernels: list[str]  # for each launch, its kernel's name
    work: list[list[int]]  # as in `Binding`
    index_limits: list[int | None]  # for each launch, the length of the axis whose indices it checks
    index_names: list[str]  # for each launch, as in `nodes.Gather`
    words: list[int]  # as in `Binding`
    bases: list[int]


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    binaries: list[bytes]
    weights: np.ndarray  # bytes
