"""Code generation: traces each distinct launch to tile IR, and has the back end compile it.

Fusion takes effect here, by inlining. A kernel gets arrays whose `load` computes a prologue and whose `store` computes
an epilogue, so no kernel knows a list of fused operations.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from tilework.compiler.expressions import Apply, Expr, Leaf, Number, PendingKernel, Storage
from tilework.compiler.fingerprints import Fingerprint, fingerprint
from tilework.compiler.scheduling import Launch, Output
from tilework.core import dtypes, symbolic
from tilework.core.dtypes import DType
from tilework.core.symbolic import Shape, Size, Symbolic
from tilework.core.target import GRID_AXES
from tilework.kernels.movement import unravel
from tilework.language import builtins
from tilework.language.arrays import Array, Index, Region
from tilework.language.context import builder
from tilework.language.jit import trace
from tilework.language.math import scalar_op, unfused
from tilework.language.sequences import sequence_like
from tilework.language.tiles import Operand, Tile, as_tile, emit, value_of
from tilework.language.types import bfloat16
from tilework.runtime.backend import Backend, UntracedKernel
from tilework.system.forks import cached_property
from tilework.system.progress import Progress
from tilework.tile import ir

Pointer = tuple[Storage, Size]  # with an offset in bytes
_LARGEST = 2**63 - 1


class BinaryCall(NamedTuple):
    """How one launch calls its binary."""

    binary: int
    grid: Shape  # of all three axes
    pointers: list[Pointer]  # its first parameters
    sizes: list[Size]  # the rest


@dataclass(frozen=True)
class Code:
    """The result of code generation: the binaries, and how each launch calls one."""

    binaries: list[bytes]  # all distinct
    entries: list[BinaryCall]  # for each launch


def generate_code(launches: Sequence[Launch], backend: Backend, dump: Path | None, progress: Progress) -> Code:
    """Trace and compile one kernel for each distinct `Signature` among the launches."""
    signatures = _shared_signatures(launches)
    distinct = {each.key: each for each in signatures}

    def traced(number: int, signature: Signature) -> ir.Function:
        progress("compiling kernels", number, len(distinct))
        return signature.trace()

    kernels = [UntracedKernel(partial(traced, at, x), x.name_in_cache) for at, x in enumerate(distinct.values())]
    binaries: dict[bytes, int] = {}
    numbers = [binaries.setdefault(each, len(binaries)) for each in backend.compile_all(kernels, dump)]
    progress("compiling kernels", len(distinct), len(distinct))
    number_of = dict(zip(distinct, numbers, strict=True))
    return Code(list(binaries), [BinaryCall(number_of[x.key], x.grid, x.pointers, x.sizes) for x in signatures])


def _shared_signatures(launches: Sequence[Launch]) -> list[Signature]:
    """Each launch's signature. Where launches may share code and differ only in sizes, those become parameters."""
    signatures, alike = list(map(Signature, launches)), defaultdict[Hashable, list[int]](list)
    for at, launch in enumerate(launches):
        if launch.shares_code and not launch.is_replaced and not signatures[at].splits_axes:
            # A size or stride of 0 or 1 changes how an array is read, so it stays.
            every_size = {place: (2, 2 + place) for place, size in enumerate(signatures[at].known) if size > 1}
            alike[Signature(launch, every_size).key].append(at)
    for group in alike.values():
        by_place = zip(*(signatures[at].known for at in group), strict=True)
        if varying := {place: sizes for place, sizes in enumerate(by_place) if len(set(sizes)) > 1}:
            for at in group:
                signatures[at] = Signature(launches[at], varying)
    return signatures


@dataclass(frozen=True)
class _SizeParameter:
    """Stands for a size that is not compiled in, of which a kernel knows only the range."""

    number: int
    interval: ir.Interval


_Size = int | _SizeParameter


class _Mode(NamedTuple):
    size: _Size
    stride: _Size


class _Read(NamedTuple):
    """A leaf, with a pointer's number in the place of its storage."""

    pointer: int | None  # None to count from `start`
    dtype: DType
    axes: tuple[tuple[_Mode, ...], ...]
    start: _Size = 0


class _Stored(NamedTuple):
    """The term of an epilogue that stands for the tile that the kernel stores."""

    dtype: DType


@dataclass(frozen=True)
class _Operand:
    """An array argument: an expression to load, or with a `destination` an epilogue to store through."""

    shape: tuple[_Size, ...]
    terms: tuple[_Read | _Stored | Number | Apply, ...]
    destination: _Read | None = None
    piece: int | None = None


def _map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to an argument, or to each item of its nested tuples, keeping their types."""
    if not isinstance(value, tuple) or isinstance(value, Output):
        return change(value)
    return sequence_like(value, [_map_nested(change, item) for item in value])


def _is_size(name: str, value: Any) -> bool:
    """Whether an argument of a library kernel is a size. Its constants have names in capitals."""
    return isinstance(value, int) and not name.isupper()


class Signature:
    """A launch with its memory and its symbolic sizes taken out, so that all launches with an equal `key` share code.

    Tracing reads only what the key spells. `known` lists the other sizes and strides. Some of those may be taken out
    too: `varying` gives, by place in that list, the values that each has among the launches that are to share code.
    """

    def __init__(self, launch: Launch, varying: Mapping[int, tuple[int, ...]] | None = None) -> None:
        self._pointers: dict[tuple[Pointer, DType], int] = {}
        self._parameters: dict[Symbolic | tuple[int, ...], _SizeParameter] = {}
        self._varying, self.known, self.sizes = varying or {}, list[int](), list[Size]()
        self.splits_axes = False  # whether an axis has several modes, so that each access divides by their sizes
        self.kernel, self.grid = launch.kernel, (*launch.grid, *[1] * (GRID_AXES - len(launch.grid)))
        self._arguments = tuple(
            (name, self._size(x) if launch.shares_code and _is_size(name, x) else _map_nested(self._abstract, x))
            for name, x in launch.arguments.items()
        )
        self._fixed_grid = tuple(None if self._identity(size) is not None else cast(int, size) for size in self.grid)
        self.pointers = [pointer for pointer, _ in self._pointers]

    @cached_property
    def key(self) -> Fingerprint:
        return fingerprint((self.kernel, self._arguments, self._fixed_grid))

    @property
    def name_in_cache(self) -> str | None:
        """What finds the code in the cache without tracing, unless a user's code or values take part."""
        # The code's line table names the files, so each installed copy of the package has code of its own.
        return None if self.key.foreign else f"{self.key.text} in {__file__}"

    def trace(self) -> ir.Function:
        """Build the launch's tile IR, whose parameters are its pointers and then its sizes."""

        def declare() -> dict[str, Any]:
            parameters = _Parameters(len(self.pointers), [each.interval for each in self._parameters.values()])
            return {name: _map_nested(parameters.argument, value) for name, value in self._arguments}

        return trace(self.kernel, declare, self._fixed_grid)

    def _abstract(self, value: Any) -> Any:
        """Convert an array argument to an `_Operand`, and number the pointers and symbolic sizes."""
        if isinstance(value, Expr):
            return _Operand(tuple(map(self._size, value.shape)), self._terms(value))
        if isinstance(value, Output):
            (destination,), shape = value.destination.leaves, value.destination.shape
            terms = self._terms(value.epilogue) if value.epilogue else (_Stored(destination.dtype),)
            return _Operand(tuple(map(self._size, shape)), terms, self._read(destination, shape), value.piece)
        return self._size(value) if isinstance(value, Symbolic) else value

    def _size(self, size: Size) -> _Size:
        if (identity := self._identity(size)) is None:
            return cast(int, size)
        if identity not in self._parameters:
            low, high = symbolic.bounds(identity) if isinstance(identity, Symbolic) else (min(identity), max(identity))
            self._parameters[identity] = _SizeParameter(len(self.sizes), (max(low, -_LARGEST), min(high, _LARGEST)))
            self.sizes.append(size)
        return self._parameters[identity]

    def _identity(self, size: Size) -> Symbolic | tuple[int, ...] | None:
        """What tells this size's parameter from others, or None if it is compiled in. It adds a number to `known`."""
        if isinstance(size, Symbolic):
            return size
        self.known.append(size)
        return self._varying.get(len(self.known) - 1)

    def _terms(self, expression: Expr) -> tuple[_Read | _Stored | Number | Apply, ...]:
        def abstract(leaf: Leaf) -> _Read | _Stored:
            return _Stored(leaf.dtype) if isinstance(leaf.source, PendingKernel) else self._read(leaf, expression.shape)

        return tuple(abstract(term) if isinstance(term, Leaf) else term for term in expression.terms)

    def _read(self, leaf: Leaf, shape: Shape) -> _Read:
        split = leaf.layout.split(shape)
        assert split is not None, "selection gives a kernel only expressions that fit its axes"
        axes = tuple(tuple(_Mode(self._size(mode.size), self._size(mode.stride)) for mode in axis) for axis in split)
        self.splits_axes |= any(len(axis) > 1 for axis in axes)
        if not isinstance(leaf.source, Storage):
            return _Read(None, leaf.dtype, axes, self._size(leaf.layout.offset))
        # Each type gets a pointer of its own. LLVM would otherwise cut narrow loads out of wide ones, at a loss.
        pointer = (leaf.source, leaf.layout.offset * leaf.dtype.itemsize), leaf.dtype
        return _Read(self._pointers.setdefault(pointer, len(self._pointers)), leaf.dtype, axes)


class _Parameters:
    """Declares the parameters of the kernel that is being traced, and makes its arguments of them."""

    def __init__(self, pointers: int, sizes: Sequence[ir.Interval]) -> None:
        # The memory plan never lets a launch write over what it reads, so each pointer is a group of its own.
        self.memories = [builder().memory_parameter(f"memory{at}", at) for at in range(pointers)]
        self._sizes = [Tile(builder().scalar_parameter(ir.INDEX, interval)) for interval in sizes]

    def size(self, size: _Size) -> Index:
        return self._sizes[size.number] if isinstance(size, _SizeParameter) else size

    def argument(self, value: Any) -> Any:
        if isinstance(value, _Operand):
            return _FusedArray(value, self)
        return self.size(value) if isinstance(value, _SizeParameter) else value


def _in_kernel(dtype: DType) -> DType:
    """The language's own form of a type. Only for bfloat16 is that not NumPy's."""
    return bfloat16 if dtype.itemsize == 2 and dtype.name == bfloat16.name else dtype


class _FusedArray(Array):
    """The array that a kernel sees. Each load or store inlines the operand's terms."""

    def __init__(self, operand: _Operand, parameters: _Parameters) -> None:
        stored = [term for term in operand.terms if isinstance(term, _Stored)]
        super().__init__(_in_kernel((stored or operand.terms)[-1].dtype), list(map(parameters.size, operand.shape)))
        self._operand, self._parameters = operand, parameters

    def store(self, at: Sequence[Index], value: Operand, *, inside: bool = False) -> None:
        tile, piece = as_tile(value, self.dtype), self._operand.piece
        if not (piece and tile.shape and not as_tile(at[-1]).shape):
            return super().store(at, tile, inside=inside)
        for start in range(0, tile.shape[-1], piece):
            part = tile[(*[slice(None)] * (len(tile.shape) - 1), slice(start, start + piece))]
            super().store([*at[:-1], at[-1] + start], part, inside=inside)

    def _read(self, region: Region, fill: Tile | None) -> Tile:
        match self._operand:
            case _Operand(destination=_Read()):
                return super()._read(region, fill)
            case _Operand(terms=(_Read(int()) as read,)) if fill is not None:
                return emit(ir.Load(self._access(read, region), value_of(fill)))
            case _Operand(terms=(_Read(int()) as read, Apply("bitcast"))) if fill is not None:
                bits = emit(ir.Load(self._access(read, region), value_of(fill.to(read.dtype, bitcast=True))))
                return bits.to(self.dtype, bitcast=True)
        value, inside = self._evaluate(region, None), region.contains()
        return value if fill is None or inside is None else builtins.where(inside, value, fill)

    def _write(self, region: Region, value: Tile) -> None:
        if self._operand.destination is None:
            return super()._write(region, value)
        result = self._evaluate(region, value)
        return builder().append(ir.Store(self._access(self._operand.destination, region), value_of(result)))

    def _prefetch(self, indices: tuple[Tile, ...]) -> None:
        for read in (*self._operand.terms, self._operand.destination):
            if not isinstance(read, _Read) or read.pointer is None:
                continue
            # What is broadcast, such as a bias, stays in cache.
            if any(read.axes) and all(mode.stride != 0 for axis in read.axes for mode in axis):
                offset = _total(self._offsets(read, indices)) * read.dtype.itemsize
                builder().append(ir.Prefetch(self._parameters.memories[read.pointer], value_of(offset)))

    def _evaluate(self, region: Region, stored: Tile | None) -> Tile:
        """Compute the operand's terms over a region.

        Each term is rounded as if it were stored, so that it has one value wherever it is computed.
        Otherwise a softmax would subtract the highest rounded product from unrounded ones, and overflow.
        """
        values: list[Any] = []
        for term in self._operand.terms:
            match term:
                case _Stored():
                    assert stored is not None
                    values.append(unfused(stored) if len(self._operand.terms) > 1 else stored)
                case _Read(None):
                    values.append(sum(self._offsets(term, region.indices), as_tile(self._parameters.size(term.start))))
                case _Read():
                    values.append(self._load(term, region))
                case Number():
                    values.append(as_tile(term.value))
                case Apply("cast" | "bitcast" as op, dtype, (operand,)):
                    values.append(values[operand].to(_in_kernel(dtype), bitcast=op == "bitcast"))
                case Apply("lookup", _, (table, index)):
                    values.append(self._entries(self._operand.terms[table], values[index]))
                case Apply(op, _, operands):
                    values.append(unfused(scalar_op(op, *(values[each] for each in operands))))
        return as_tile(values[-1])

    def _entries(self, table: object, index: Tile) -> Tile:
        """Gather the entries of a lookup table at these bytes."""
        assert isinstance(table, _Read)
        assert table.pointer is not None
        place = index.to(dtypes.uint8, bitcast=True).to(ir.INDEX)
        access = Region((), ()).access(self._parameters.memories[table.pointer], table.dtype, 0, place)
        return emit(ir.Load(replace(access, reads_table=True), value_of(0, table.dtype)))

    def _load(self, read: _Read, region: Region) -> Tile:
        """Load a leaf. It has no edge along an axis that it is broadcast over, so a bias loads as one row."""
        pairs = zip(region.indices, read.axes, strict=True)
        varying = {value_of(index) for index, axis in pairs if any(mode.stride != 0 for mode in axis)}
        bounds = [bound for bound in region.bounds if bound.index in varying or not bound.index.shape]
        return emit(ir.Load(self._access(read, Region(region.indices, tuple(bounds))), value_of(0, read.dtype)))

    def _access(self, read: _Read, region: Region) -> ir.Access:
        assert read.pointer is not None
        *leading, last = self._offsets(read, region.indices) or [as_tile(0)]
        return region.access(self._parameters.memories[read.pointer], read.dtype, _total(leading), last)

    def _offsets(self, read: _Read, indices: Sequence[Tile]) -> list[Tile]:
        """Map the index along each axis to an offset in elements, through that axis's modes."""
        size, offsets = self._parameters.size, []
        for index, axis in zip(indices, read.axes, strict=True):
            sizes = [size(mode.size) for mode in axis]
            digits = zip(unravel(index, sizes) if len(axis) > 1 else [index] * len(axis), axis, strict=True)
            offsets.append(_total([x if m.stride == 1 else x * size(m.stride) for x, m in digits if m.stride != 0]))
        return offsets


def _total(offsets: Sequence[Tile]) -> Tile:
    return sum(offsets[1:], offsets[0]) if offsets else as_tile(0)
