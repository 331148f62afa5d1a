"""Writes a GPU thread's loads and stores. Its adjacent elements move as one wide access wherever that is possible.

The test for that is written into the code. Where addresses are affine, the device's compiler folds most of it away.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilework.backends.gpu.layouts import WIDE
from tilework.backends.gpu.scalars import ctype, from_bits, stored_ctype, to_bits
from tilework.backends.gpu.writer import Writer
from tilework.core import dtypes
from tilework.core.dtypes import DType

_WIDE_TYPES = {1: ("u32", [""]), 2: ("u32x2", [".x", ".y"]), 4: ("u32x4", [".x", ".y", ".z", ".w"])}


@dataclass(frozen=True)
class Element:
    """The address of one element of an `ir.Access`, as C expressions.

    `space` is the pointer's qualifier. `inside` is the bounds test, or None if the element is always in bounds.
    """

    space: str
    memory: str
    dtype: DType
    offset: str
    inside: str | None

    @property
    def lvalue(self) -> str:
        return f"(({self.space} {stored_ctype(self.dtype)} *){self.memory})[{self.offset}]"


def loaded(element: Element, fill: str) -> str:
    """Return the expression that reads one element, or gives `fill` if it is out of bounds."""
    value = f"({element.lvalue} != 0)" if element.dtype == dtypes.bool_ else element.lvalue
    return f"{element.inside} ? {value} : {fill}" if element.inside else value


def load(writer: Writer, elements: Sequence[Element], fill: str) -> list[str]:
    """Write the load of a group of elements, and return the variable that holds each."""
    first = elements[0]
    if not _can_be_wide(elements):
        return [writer.variable(f"const {ctype(first.dtype)}", loaded(element, fill)) for element in elements]
    names, (kind, members) = [writer.fresh("v") for _ in elements], _WIDE_TYPES[first.dtype.itemsize]
    writer.line(f"{ctype(first.dtype)} {', '.join(names)};")
    with writer.block(f"if ({_is_wide(elements)})"):
        words = writer.variable(f"const {kind}", f"*({first.space} {kind} *)&{first.lvalue}")
        for position, name in enumerate(names):
            word, byte = divmod(position * first.dtype.itemsize, 4)
            writer.line(f"{name} = {from_bits(f'{words}{members[word]} >> {8 * byte}', first.dtype)};")
    with writer.block("else"):
        for name, element in zip(names, elements, strict=True):
            writer.line(f"{name} = {loaded(element, fill)};")
    return names


def store(writer: Writer, elements: Sequence[Element], values: Sequence[str]) -> None:
    first, wide = elements[0], _can_be_wide(elements)
    if wide:
        (kind, members), size = _WIDE_TYPES[first.dtype.itemsize], first.dtype.itemsize
        with writer.block(f"if ({_is_wide(elements)})"):
            writer.line(f"{kind} words;")
            for word, member in enumerate(members):
                parts = enumerate(values[word * 4 // size : (word + 1) * 4 // size])
                bits = " | ".join(f"(u32){to_bits(value, first.dtype)} << {8 * size * at}" for at, value in parts)
                writer.line(f"words{member} = {bits};")
            writer.line(f"*({first.space} {kind} *)&{first.lvalue} = words;")
    with writer.block("else" * wide):
        for element, value in zip(elements, values, strict=True):
            writer.line(f"if ({element.inside}) " * bool(element.inside) + f"{element.lvalue} = {value};")


def _can_be_wide(elements: Sequence[Element]) -> bool:
    """Whether a group has the number and type of elements that one wide access takes."""
    return len({element.offset for element in elements}) == WIDE and elements[0].dtype.itemsize in _WIDE_TYPES


def _is_wide(elements: Sequence[Element]) -> str:
    """Return the run-time test that a group is in bounds, contiguous and aligned."""
    first, size = elements[0], elements[0].dtype.itemsize
    conditions = [element.inside for element in elements if element.inside]
    conditions += [
        f"{element.offset} - {first.offset} == {position}" for position, element in enumerate(elements) if position
    ]
    conditions.append(f"((u32)(u64){first.memory} + (u32){first.offset} * {size}) % {WIDE * size} == 0")
    return " && ".join(dict.fromkeys(conditions))
