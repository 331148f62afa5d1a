"""What the compiler needs to know about a processor. Data only: a back end fills it in."""

from dataclasses import dataclass, field
from typing import Literal

# How four 8-bit products are summed:
#   "vnni"    in one instruction, uint8 by int8
#   "sdot"    in one instruction, int8 by int8
#   "pairs"   uint8 by int8 through int16 pairs, which saturate unless the weights rule it out
#   "widen"   by widening first
ByteDot = Literal["vnni", "sdot", "pairs", "widen"]


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    byte_dot: ByteDot
    l1_bytes: int
    l2_bytes: int
    winograd: bool = field(default=True, kw_only=True)  # whether convolutions may go by Winograd's method

    @property
    def lanes(self) -> int:
        """How many 32-bit elements a vector holds. Tiles of every type are cut into pieces of this length."""
        return self.vector_bytes // 4

    @property
    def granule(self) -> int:
        """How many neighbouring elements one load takes."""
        return self.lanes

    @property
    def square(self) -> int:
        """The side of the tiles in which an array is best transposed."""
        return self.lanes

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@dataclass(frozen=True)
class GpuTarget(Target):
    """To the kernels that all devices share, a block of threads is one wide vector. `cpu` names the architecture."""

    dialect: str
    warp: int
    shuffles: bool
    matrix: bool  # whether the prelude has the matrix instructions
    shared_bytes: int
    compute_units: int

    @property
    def granule(self) -> int:
        return 4

    @property
    def square(self) -> int:
        return 32
