"""A GPU kernel as C text, with what a launch must know of it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuSource:
    """What the lowering makes of a function.

    The text may assume that some arguments are multiples of a number, in order to move 16 bytes at once with no test.
    A launch whose arguments are not runs the `general` kernel instead, which assumes nothing.
    """

    text: str
    name: str
    threads: int  # in a block
    checks: bool  # whether it takes a status buffer
    dynamic_bytes: int  # of shared memory that the text does not declare, and a launch must ask for
    multiples: tuple[tuple[int, int], ...]  # an argument's position, and its factor; for an offset, that of the address
    general: "GpuSource | None" = None
