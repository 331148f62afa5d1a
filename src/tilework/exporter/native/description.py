"""The tables that describe an exported model to its library, and the types of the library's header."""

import ctypes
import enum
from typing import Annotated, Any

from tilework.backends.cpu.native.plan_tables import PlanTable
from tilework.backends.cpu.native.pool import PoolStep
from tilework.backends.cpu.native.types import FixedArray, Int32, Ptr, Symbol, structure

MAGIC = b"Tilework weights"  # a weights file starts with this, and then the export's identity
IDENTITY_WORDS = 4
HEADER_BYTES = len(MAGIC) + 8 * IDENTITY_WORDS
PIECE_BYTES = 512 << 10  # at most; a piece is checked while the read has left it in the processor's cache
UNUSED = -1  # in the place of an offset or a size


class Code(enum.IntEnum):
    """What the functions of the header return. There, each name starts with `TW_`."""

    OK = 0
    BAD_ARGUMENT = 1
    BAD_INPUT = 2
    NOT_COMPILED = 3
    NO_MEMORY = 4
    BAD_WEIGHTS = 5
    BAD_CPU = 6
    BUSY = 7


@structure
class CallersTensor(ctypes.Structure):
    """The header's `tw_tensor`."""

    data: Ptr[Any]
    dtype: Int32
    rank: Int32
    shape: Ptr[int]


@structure
class Declaration(ctypes.Structure):
    """The header's `tw_info`."""

    name: bytes
    dtype: Int32
    rank: Int32
    shape: Ptr[int]
    dims: Ptr[bytes]


@structure
class Port(ctypes.Structure):
    """One of the model's inputs or outputs."""

    declared: Declaration
    itemsize: int
    type_text: bytes
    shape_text: bytes


@structure
class CheckRow(ctypes.Structure):
    """How to explain a check that has failed in a step's kernel."""

    format: bytes  # `PlannedLaunch.failure_format`
    limit: int  # a size of the step's block, or `UNUSED`
    is_named: bool  # the kernel has subtracted the limit from a negative value, and the message gives the highest one


@structure
class ResultRow(ctypes.Structure):
    slot: int
    dtype: int
    is_bool: bool


@structure
class PlanRow(ctypes.Structure):
    table: Ptr[PlanTable]
    steps: Ptr[PoolStep]
    checks: Ptr[CheckRow]  # for each step
    step_count: int
    notes: Ptr[bytes]  # for each instruction, what a message says of it
    results: Ptr[ResultRow]
    is_one_block: bool


@structure
class LevelRow(ctypes.Structure):
    """The model as it is compiled for one CPU level."""

    name: bytes
    features: Ptr[bytes]  # that it needs, and then null
    plans: Ptr[PlanRow]  # in the order to try them
    scratch_bytes: int  # for each worker
    weight_bytes: int
    places: Ptr[int]  # for each piece of the file, its offset among this level's weights, or `UNUSED`


@structure
class PieceRow(ctypes.Structure):
    """A part of the weights file."""

    offset: int
    size: int
    checksum: int


@structure
class Description(ctypes.Structure):
    inputs: Ptr[Port]
    input_count: int
    outputs: Ptr[Port]
    output_count: int
    levels: Ptr[LevelRow]  # the best first
    level_count: int
    plan_count: int  # of each level
    pieces: Ptr[PieceRow]
    piece_count: int
    file_bytes: int
    identity: Annotated[FixedArray[int], IDENTITY_WORDS]


MODEL = Symbol[Description]("tw_description")
