"""Specifications of a recurrent layer: by rows of the batch, or by hidden units with a barrier after each step."""

from collections.abc import Sequence

import numpy as np

from tilework.compiler.dataflow import Dataflow, uninitialized
from tilework.compiler.expressions import Expr
from tilework.compiler.packing import WORD, Weight
from tilework.compiler.selection.cpu.saturation import may_saturate
from tilework.compiler.selection.movement import zero_padded
from tilework.compiler.selection.operands import as_words, constant_value, laid_out
from tilework.compiler.selection.spec import Candidate, KernelSpec
from tilework.core import dtypes
from tilework.core.options import Configuration
from tilework.core.symbolic import TYPICAL_BATCH, Size, ceil_div, typical
from tilework.core.target import CpuTarget, Target
from tilework.graph import scans
from tilework.kernels.recurrent import recurrence
from tilework.kernels.recurrent_steps import StepTiling, WeightScales, recurrent_steps

_ACCUMULATORS = 8  # vectors
_ROWS = 4  # of the batch, which share each load of the weights
_BARRIER_CYCLES = 6000  # what it costs a step to be shared out, and to fetch the other cores' states
_THREADS = 2  # that the costs assume; a plan serves any number
_SLOWER_BEYOND_L2 = 3  # how many times as long a read takes from the third-level cache
_PROGRAM_BYTES = 256 << 10  # of 8-bit weights; so many repay quantizing the state again


class _RecurrentSpec(KernelSpec[scans.Recurrence, Target]):
    """What both methods share."""

    @property
    def typical_batch(self) -> int:
        batch = self.node.x.shape[1]
        return batch if isinstance(batch, int) else TYPICAL_BATCH

    def step_cycles(self, rows: int, share: float) -> float:
        """How long one core takes to multiply so many rows of the state by this share of the weights."""
        weights, target = self.operands[1], self.target
        if not isinstance(target, CpuTarget):
            return 0
        size = share * typical(weights.size) * weights.dtype.itemsize
        rate = target.l2_bytes_per_cycle / (1 if size <= target.l2_bytes else _SLOWER_BEYOND_L2)
        return max(size / rate, rows * size / target.vector_bytes / target.multipliers)

    def arguments(self, flow: Dataflow, **arrays: object) -> dict[str, object]:
        """The arguments that both kernels take, with `arrays` in their place after `x`."""
        x, _, _, active, *others = self.operands
        by_gate = flow.transpose(x, (0, 2, 1, 3))
        return {
            "x": flow.in_memory(by_gate, by_gate.shape),
            **arrays,
            "active": flow.readable(active, (*active.shape, 1)),
            "extra": flow.readable(others[0], others[0].shape) if self.node.extra else None,
            "CELL": self.node.cell,
        }


class ByRows(_RecurrentSpec):
    """Each program takes a few rows of the batch through all steps, so no thread waits for another."""

    method = "recurrence"

    def candidates(self) -> list[Candidate]:
        rounds = -(-self.typical_batch // (_ROWS * _THREADS))
        return [Candidate(self.method, {}, rounds * self.step_cycles(min(self.typical_batch, _ROWS), 1))]

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        x, weights, initial = self.operands[:3]
        (_, batch, gates, width), vector = x.shape, self.target.parallel_width

        def tile(rows: int) -> tuple[int, int]:
            return rows, min(typical(width), vector * max(1, _ACCUMULATORS * 4 // (rows * x.dtype.itemsize)))

        rows, block = tile(min(batch, _ROWS) if isinstance(batch, int) else 1)
        may_grow = not isinstance(batch, int) and isinstance(width, int) and isinstance(self.target, CpuTarget)
        panels = ceil_div(width, block)
        whole = zero_padded(flow, weights, (gates, width, panels * block)).reshape((gates, width, panels, block))
        by_panel = laid_out(flow, flow.transpose(whole, (0, 2, 1, 3)))
        arguments = self.arguments(flow, weights=by_panel, initial=flow.readable(initial, initial.shape))
        arguments |= {"TILE": (rows, block), "TALLER": tile(_ROWS) if may_grow else None}
        grid, cycles = (ceil_div(batch, rows),), x.size * width // vector
        return flow.call(recurrence, arguments, grid, self.node.dtype, self.node.shape, cycles)


class ByUnits(_RecurrentSpec):
    """Threads share each step's hidden units, so each core keeps a part of the weights in its cache.

    That takes an ordered launch. A GPU has none, so there one program takes all units and steps of its rows.
    """

    method = "recurrent_steps"

    def applies(self) -> bool:
        return not self.node.cell.resets_first  # that would need a second barrier in each step

    def candidates(self) -> list[Candidate]:
        return [Candidate(self.method, {}, self.step_cycles(self.typical_batch, 1 / _THREADS) + _BARRIER_CYCLES)]

    def call(self, flow: Dataflow, config: Configuration) -> Expr:
        node, target, (x, weights, initial) = self.node, self.target, self.operands[:3]
        (time, batch), is_cpu = x.shape[:2], isinstance(target, CpuTarget)
        is_quantized = isinstance(node, scans.QuantizedRecurrence)
        units = target.parallel_width * (2 if is_cpu and x.dtype == dtypes.float32 else 1)
        panels = _panels(flow, weights, units)
        count, depth, columns = map(typical, panels.shape)
        span = count if not is_cpu else -(-_PROGRAM_BYTES // (depth * columns * WORD)) if is_quantized else 1
        rows = min(batch, _ROWS) if isinstance(batch, int) else _ROWS
        states = uninitialized(node.dtype, (time + 1, *initial.shape))

        def steps(start: int, length: Size) -> Expr:
            return flow.slice(states, (start, 0, 0, 0), [1] * 4, (length, *initial.shape))

        flow.store(initial.reshape((1, *initial.shape)).with_origin(node.origin), steps(0, 1))
        scaling = _weight_scales(flow, self.operands[-3:]) if is_quantized else None
        splits_signs = is_quantized and may_saturate(target, target.activation_type, dtypes.int8)
        is_signed = splits_signs or (is_quantized and target.activation_type == dtypes.int8)
        tile_columns = units
        if isinstance(target, CpuTarget) and x.dtype == dtypes.float32 and not is_quantized:
            tile_columns = _tile_columns(target, rows, columns)
        tiling = StepTiling(rows, units, tile_columns, span, is_cpu, is_signed, splits_signs)
        arguments = self.arguments(flow, weights=panels, scaling=scaling) | {"old": states, "T": tiling}
        grid = ceil_div(batch, rows), -(-count // span), time if is_cpu else 1
        cycles = x.size * depth // target.parallel_width
        call = flow.call(recurrent_steps, arguments, grid, node.dtype, states.shape, cycles)
        flow.run(call, [states], out=states, is_ordered=is_cpu)
        return steps(1, time)


def _tile_columns(target: CpuTarget, rows: int, columns: int) -> int:
    """Split a panel's columns of float32 as evenly as may be among the fewest register tiles.

    Each vector across takes a register for each row and one for the weights, and one more holds the state's element.
    """
    vectors, most = columns // target.lanes, (target.registers - 1) // (rows + 1)
    tiles = -(-vectors // most)
    return -(-vectors // tiles) * target.lanes


def _weight_scales(flow: Dataflow, operands: Sequence[Expr]) -> WeightScales:
    return WeightScales(*(flow.readable(each, each.shape) for each in operands))


def _panels(flow: Dataflow, weights: Expr, units: int) -> Expr:
    """Lay [gate, width, width] out as `recurrent_steps` reads it, with the gates of each few units side by side."""
    gates, width, _ = map(typical, weights.shape)
    group = WORD if weights.dtype == dtypes.int8 else 1
    count, depth = -(-width // units), width if group == 1 else -(-width // (group * units)) * units
    if (values := constant_value(weights)) is not None:
        weights = Expr.constant(Weight(np.pad(values, [(0, 0), (0, group * depth - width), (0, -width % units)])))
    whole = zero_padded(flow, weights, (gates, group * depth, count * units))
    panels = laid_out(flow, flow.transpose(whole.reshape((gates, group, depth, count, units)), (3, 2, 0, 4, 1)))
    return (panels if group == 1 else as_words(flow, panels)).reshape((count, depth, gates * units))
