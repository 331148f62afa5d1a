"""Builds the tables of `native.description` from an export's plans, one CPU level at a time."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import helper

from tilework.backends.cpu.backend import unpack
from tilework.backends.cpu.native.plan_tables import PlanTable
from tilework.backends.cpu.native.pool import PoolStep
from tilework.backends.cpu.native.types import Ptr
from tilework.backends.cpu.plan_layout import PlanLayout
from tilework.backends.cpu.pool import pool_steps, scratch_per_worker
from tilework.backends.cpu.targets import LEVELS
from tilework.compiler.pipeline import Compilation
from tilework.core import dtypes
from tilework.core.dtypes import DType
from tilework.executor.signature import TensorInfo, shape_text
from tilework.exporter.image import Image
from tilework.exporter.native.description import (
    MODEL,
    UNUSED,
    CheckRow,
    Declaration,
    Description,
    LevelRow,
    PieceRow,
    PlanRow,
    Port,
    ResultRow,
)
from tilework.exporter.plans import ExportedPlan
from tilework.exporter.weights import LevelWeights, WeightsFile
from tilework.runtime.block import CompiledBlock, PlannedLaunch
from tilework.runtime.plan import Op
from tilework.system.stored_types import dtype_named


def type_code(dtype: DType) -> int:
    """ONNX's number for an element type."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class Tables:
    """The tables of one export. `kernels` has the object file of each function that they refer to, by its name."""

    def __init__(self, plans: Sequence[ExportedPlan], file: WeightsFile) -> None:
        self._plans, self._file, self._image = plans, file, Image()
        self._names: dict[bytes, str] = {}  # of the kernels, by object file
        self._levels: list[tuple[LevelRow, LevelWeights]] = []

    @property
    def kernels(self) -> Mapping[str, bytes]:
        return {name: code for code, name in self._names.items()}

    def add_level(self, level: str, compile_block: Callable[[Compilation], CompiledBlock]) -> None:
        """Compile every plan for a level, which must be no better than those before it, and write its weights."""
        image, weights = self._image, LevelWeights(self._file)
        row = LevelRow(name=image.string(level), features=image.strings([*LEVELS[level][1], None]))
        plans = [self._plan(each, list(map(compile_block, each.blocks)), row, weights) for each in self._plans]
        row.plans, row.weight_bytes = Ptr(image.rows(PlanRow, plans)), weights.size
        self._levels.append((row, weights))

    def finish(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], triple: str) -> str:
        """Complete the weights file, and return the tables as a module of LLVM IR."""
        image, file = self._image, self._file
        for row, weights in self._levels:
            row.places = Ptr(image.words(weights.places()))
        description = Description(
            inputs=image.rows(Port, list(map(self._port, inputs))),
            input_count=len(inputs),
            outputs=image.rows(Port, list(map(self._port, outputs))),
            output_count=len(outputs),
            levels=image.rows(LevelRow, [row for row, _ in self._levels]),
            level_count=len(self._levels),
            plan_count=len(self._plans),
            pieces=image.rows(PieceRow, file.pieces),
            piece_count=len(file.pieces),
            file_bytes=file.size,
            identity=tuple(np.frombuffer(file.finish(), np.int64).tolist()),
        )
        return image.module(triple, MODEL.name, description)

    def _plan(
        self, exported: ExportedPlan, blocks: Sequence[CompiledBlock], level: LevelRow, weights: LevelWeights
    ) -> PlanRow:
        image, plan = self._image, exported.plan
        layout = PlanLayout(plan, [each.block for each in blocks], list(map(weights.place, blocks)), image)
        launches = [
            (launch, *unpack(each.binaries[launch.binary])) for each in blocks for launch in each.block.launches
        ]
        steps = pool_steps([(self._kernel(launch, code), len(launch.arguments)) for launch, code, _ in launches])
        level.scratch_bytes = max(level.scratch_bytes, scratch_per_worker(size for *_, size in launches))
        results = [(slot, dtype_named(str(dtype))) for slot, dtype in plan.results]
        return PlanRow(
            table=image.rows(PlanTable, [layout.table]),
            steps=image.rows(PoolStep, steps),
            checks=image.rows(CheckRow, [self._check(launch) for launch, *_ in launches]),
            step_count=len(steps),
            notes=image.strings([_note(exported, position) for position in range(len(plan.code))]),
            results=image.rows(ResultRow, [ResultRow(at, type_code(x), x == dtypes.bool_) for at, x in results]),
            is_one_block=layout.is_one_block and not plan.graph_breaks,
        )

    def _kernel(self, launch: PlannedLaunch, code: bytes) -> int:
        """Refer to a kernel by a name that means something in a native profiler or debugger."""
        spelled = re.sub(r"[^A-Za-z0-9]+", "_", launch.kernel)
        return self._image.function(self._names.setdefault(code, f"tw_kernel{len(self._names)}_{spelled}"))

    def _check(self, launch: PlannedLaunch) -> CheckRow:
        limit = UNUSED if launch.index_limit is None else launch.index_limit
        return CheckRow(self._image.string(launch.failure_format), limit, bool(launch.index_name))

    def _port(self, info: TensorInfo) -> Port:
        image, shape, code = self._image, info.shape or (), type_code(info.dtype)
        declared = Declaration(
            name=image.string(info.name),
            dtype=code,
            rank=-1 if info.shape is None else len(shape),
            shape=image.words([size if isinstance(size, int) else -1 for size in shape]),
            dims=image.strings([size if isinstance(size, str) else None for size in shape]),
        )
        texts = image.string(f"{info.dtype} (code {code})"), image.string(shape_text(info.shape))
        return Port(declared, dtypes.storage(info.dtype).itemsize, *texts)


def _note(exported: ExportedPlan, position: int) -> str | None:
    """What `native.messages` needs to explain a failure at an instruction."""
    plan = exported.plan
    op, a, b, c, _ = plan.code[position]
    match op:
        case Op.CALL if (loop := plan.calls[b].loop) is not None:
            return plan.nodes[loop]
        case Op.APPEND | Op.READ_SCALAR:
            return plan.nodes[c]
        case Op.HOST:
            return str(plan.host_calls[a].attributes["problem"])
        case Op.MISS:
            checks = [each for each in plan.code if each.a == position]
            if any(each.op in (Op.JUMP_IF_OUTSIDE, Op.COMPARE) for each in checks):
                return "the code that it has was compiled for other values or sizes"
            if conditions := exported.conditions(plan.calls[x.b].block for x in checks if x.op == Op.CALL):
                return f"the code that it has needs {', '.join(conditions)}"
            return "they lead to a part of the model that no sample has reached"
    return None
