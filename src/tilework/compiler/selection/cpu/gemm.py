"""What a CPU's matmul and convolution share as GEMMs: the register tile, cache blocking, and the panels of weights."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilework.compiler.dataflow import Dataflow
from tilework.compiler.expressions import Expr
from tilework.compiler.layouts import Layout, Mode
from tilework.compiler.packing import WORD, Panels, Weight
from tilework.compiler.selection.cpu.saturation import guard_masks, may_saturate
from tilework.compiler.selection.movement import zero_padded
from tilework.compiler.selection.operands import as_words, constant_value, widened
from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.core.instructions import MULTIPLY_ADD, MULTIPLY_THEN_ADD, WIDENED_BYTES, Cost
from tilework.core.options import Configuration
from tilework.core.symbolic import TYPICAL_LENGTH, Shape, Size, ceil_div, maximum, round_up, typical
from tilework.core.target import CpuTarget
from tilework.graph.nodes import BYTES, Node
from tilework.kernels.cpu.int8 import SaturationGuards

ALLOWED_TILES = {"ROWS": range(1, 33), "COLUMNS": range(1, 513)}
_ONE_ROW_VECTORS = 8  # so many sums hide most of the multipliers' latency
_CANDIDATE_TILES = 5
_LEAST_BLOCK_TILES = 32  # so many tiles repay reading a panel from beyond the second-level cache


class RegisterTile(NamedTuple):
    """A shape for the microkernel's accumulators, with its estimated cost."""

    rows: int
    columns: int
    cycles: float  # estimated, for the whole GEMM


@functools.lru_cache(256)  # a model's layers repeat their shapes
def register_tiles(
    target: CpuTarget,
    rows: Size,
    width: Size,
    depth: Size,
    itemsize: int,
    *,
    loop: Cost = MULTIPLY_ADD,
    whole_vectors: bool = False,
    columns: int | None = None,
) -> tuple[RegisterTile, ...]:
    """The tiles that fit in the registers and should be fastest for [rows, depth] by [depth, width], best first."""
    lanes, wide = target.lanes, max(1, itemsize // 4)

    def tiles(size: Size, tile: int) -> float:
        return -(-size // tile) if isinstance(size, int) else typical(size, TYPICAL_LENGTH) / tile + 0.5

    def issue_slots(height: int, vectors: int) -> float:
        products, loads = height * vectors * wide, height + vectors * wide
        in_flight = target.multipliers * target.multiply_latency * loop.latency_bound
        # Loads that keep up still cost a little, and those from the panel more, since they miss the first level.
        iteration = max(products, in_flight, loads) + loop.row_cost * height + 0.25 * vectors
        crowded = 2 * typical(depth) * vectors * lanes * itemsize > target.l2_bytes
        return tiles(rows, height) * tiles(width, vectors * lanes) * iteration * (1.03 if crowded else 1)

    fitting = [
        (height, vectors)
        for vectors in ([columns // lanes] if columns else range(1, 7))
        for height in range(1, loop.most_rows + 1)
        if ((height + loop.registers_per_vector) * vectors + loop.other_registers) * wide <= target.registers
    ]
    if rows == 1 and loop.latency_bound and not columns:  # a weight that meets one row is not kept in a register
        fitting.append((1, _ONE_ROW_VECTORS // wide))
    most = width if isinstance(width, int) and width > 0 and not whole_vectors else math.inf
    best: dict[tuple[int, int], float] = {}
    for height, vectors in sorted(fitting, key=lambda tile: issue_slots(*tile)):
        cycles = issue_slots(height, vectors) * typical(depth) / target.multipliers
        best.setdefault((height, int(min(vectors * lanes, most))), cycles)
    return tuple(RegisterTile(*tile, cycles) for tile, cycles in best.items())[:_CANDIDATE_TILES]


def holds_pairs(node: Node, x: Expr) -> bool:
    """Whether `x`, given as the node's first operand, is words of two int16 and not the node's own int32."""
    return x.dtype == dtypes.int32 != node.operands[0].dtype


def unrolling(target: CpuTarget, rows: int, row_bytes: int, depth: Size) -> int:
    """How far to unroll a loop of multiply-adds. LLVM moves unrolled loads early, which takes spare registers."""
    spare = target.registers - (rows + 1) * -(-row_bytes // target.vector_bytes)
    roomy = spare > (rows if target.architecture == "aarch64" else 1)  # there it loads two steps of each row at once
    return next((each for each in (4, 3, 2) if roomy and isinstance(depth, int) and depth % each == 0), 1)


@dataclass(frozen=True)
class Microkernel:
    """A GEMM's packed weights, and the constants of its inner loop."""

    target: CpuTarget
    panels: Expr  # [batch, panel, depth, columns]
    rows: int
    columns: int
    unroll: int
    prefetch_lines: int  # 0 if the weights stay in the second-level cache
    weight_bytes: int  # of an element of the panels in memory; 16-bit weights are widened as they are loaded
    pairs_fit: tuple[int, ...] | None  # as the int8 kernels take it; None for floats
    masks: np.ndarray | None = None  # as in `SaturationGuards`
    takes_pairs: bool = False  # as in `Gemm`

    def arguments(self, x: Expr) -> dict[str, Any]:
        """The arguments that the matmul and convolution kernels share, to multiply the plain array `x`."""
        prefetch = self.prefetch_lines, self.target.cache_line_bytes // self.weight_bytes
        constants = {"ROWS": self.rows, "COLUMNS": self.columns, "UNROLL": self.unroll, "PREFETCH": prefetch}
        if self.pairs_fit is None:
            return {"x": x, "panels": self.panels, **constants, "PACKED": 2 if self.takes_pairs else 0}
        guards = None
        if self.masks is not None:
            guards = SaturationGuards(_by_steps(x, self.unroll), Expr.constant(Weight(self.masks)))  # type: ignore[arg-type]
        return {"x": x, "panels": self.panels, "guards": guards, **constants, "PAIRS_FIT": self.pairs_fit}

    def row_blocks(self, rows: Size, row_bytes: Size) -> tuple[Size, Size]:
        """The register tiles in a cache block of rows, and the number of blocks.

        Weights that stay in the second-level cache are swept for every tile, so results are written in order. Larger
        ones are swept once for each block, which is as large as that cache allows.
        """
        tiles = ceil_div(rows, self.rows)
        if not self.prefetch_lines:
            return 1, tiles
        most = max(_LEAST_BLOCK_TILES, self.target.l2_bytes // (2 * self.rows * max(1, typical(row_bytes))))
        blocks = maximum(1, (tiles + most // 2) // most)
        return ceil_div(tiles, blocks), blocks

    @property
    def one_row_panels(self) -> int:
        """How many panels a single row takes at once. More would only leave fewer programs to share out."""
        target = self.target
        delivered = round(target.l2_bytes_per_cycle * target.multiply_latency)  # while one multiply-add is under way
        enough = -(-delivered // (self.columns * self.weight_bytes))
        in_flight = target.multipliers * target.multiply_latency * target.lanes // self.columns
        return max(1, min(enough, in_flight, typical(self.panels.shape[1])))


class Gemm:
    """Configures and packs a GEMM of `rows` of activations by weights of `shape`, [batch, taps, channels, width].

    An inner loop covers the channels.

    If `batched`, each matrix of the batch has rows of its own. Otherwise they are groups, and every row meets them all.
    If it `takes_pairs`, each element of both operands is an int32 that holds two int16 of the summed axis.
    """

    def __init__(
        self,
        target: CpuTarget,
        rows: Size,
        activations: DType,
        weights: Expr,
        shape: Shape,
        batched: bool = False,
        takes_pairs: bool = False,
    ) -> None:
        self._target, self._rows, self._shape, self._batched = target, rows, shape, batched
        self.is_int8 = weights.dtype in BYTES
        self._itemsize = WORD if self.is_int8 else widened(weights).dtype.itemsize  # in a register
        self._run = ceil_div(shape[2], WORD) if self.is_int8 else shape[2]
        # How many words may have their pairs added in 16 bits, at best. Only constant weights can be checked for that.
        in_pairs = may_saturate(target, activations, weights.dtype) and constant_value(weights) is not None
        self._paired_words = 2 - typical(self._run) % 2 if in_pairs else 0
        instruction = target.dot_instruction(target.activation_type, "int8", kind="vector")
        is_usable = instruction and (in_pairs or not instruction.saturates)
        self._takes_pairs, self._loop = takes_pairs, MULTIPLY_THEN_ADD if takes_pairs else MULTIPLY_ADD
        if self.is_int8:
            self._loop = instruction.cost if instruction and is_usable else WIDENED_BYTES

    def configurations(self) -> list[tuple[Configuration, float]]:
        """The likeliest register tiles with their cycles, best first."""
        _, taps, _, width = self._shape
        tiles = register_tiles(self._target, self._rows, width, taps * self._run, self._itemsize, loop=self._loop)
        return [({"ROWS": each.rows, "COLUMNS": each.columns}, each.cycles) for each in tiles]

    def microkernel(
        self, flow: Dataflow, weights: Expr, config: Configuration, needs_fallback: bool = False
    ) -> Microkernel:
        """Pack the weights, which now have the GEMM's shape: a constant at compile time, anything else at run time.

        If it `needs_fallback`, bytes get guards and every slower variant even where their weights are small.
        """
        target, rows, columns, values = self._target, config["ROWS"], config["COLUMNS"], constant_value(weights)
        count, taps, _, width = self._shape
        words = 0 if values is None else self._paired_words
        stored = self._itemsize if self.is_int8 or values is None else values.itemsize
        unroll = max(words, 1)
        if self._loop == MULTIPLY_ADD:
            unroll = unrolling(target, rows, columns * self._itemsize, self._run)

        weight_bytes = typical((1 if self._batched else count) * taps * self._run * width) * stored
        lines = -(-unroll * columns * stored // target.cache_line_bytes)  # that one step of the inner loop reads
        tiles = max(1, typical(self._rows, TYPICAL_LENGTH) // rows)
        prefetches = min(-(-lines // tiles), max(1, lines // 2)) if weight_bytes > target.l2_bytes // 2 else 0

        masks = []
        if values is None:
            panels = _packed_at_run_time(flow, widened(weights), columns)
        else:
            panels = widened(Expr.constant(Weight(values, Panels(columns))))
            by_tap = Panels(columns).by_tap(values) if words else values
            while words and ((mask := guard_masks(by_tap, words, unroll)).any() or needs_fallback):
                masks += [] if self._batched else [mask]  # a batch may be broadcast, which guards do not follow
                words -= 1
        pairs_fit = tuple(range(words + len(masks), words - 1, -1)) if self.is_int8 else None
        guards = np.stack(masks) if masks else None
        return Microkernel(
            target, panels, rows, columns, unroll, prefetches, stored, pairs_fit, guards, self._takes_pairs
        )


def _by_steps(x: Expr, words: int) -> Expr:
    """View a plain array of 32-bit words as wider signed integers, each of which holds `words` of them."""
    (leaf,), shape = x.leaves, (*x.shape[:-1], x.shape[-1] // words)
    layout = leaf.layout
    if words > 1:
        *outer, last = layout.modes
        modes = [*(Mode(mode.size, mode.stride // words) for mode in outer), Mode(last.size // words, 1)]
        layout = Layout.of([modes], layout.offset // words)
    return Expr.of(leaf.source, np.dtype(f"i{WORD * words}"), shape, layout)


def _packed_at_run_time(flow: Dataflow, weights: Expr, columns: int) -> Expr:
    """Pack a tensor that is not a constant in the `Panels` format, at run time."""
    (batch, taps, channels, width), is_int8 = weights.shape, weights.dtype in BYTES
    group = WORD if is_int8 else 1
    depth, count = ceil_div(channels, group), ceil_div(width, columns)
    whole = zero_padded(flow, weights, (batch, taps, depth * group, round_up(width, columns)))
    panels = flow.transpose(whole.reshape((batch, taps * depth, group, count, columns)), (0, 3, 1, 4, 2))
    panels = as_words(flow, panels) if is_int8 else flow.row_major(panels)
    return panels.reshape((batch, count, taps * depth, columns))
