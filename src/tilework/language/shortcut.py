"""A repeated launch on the CPU, in a few microseconds.

Most of a launch's cost is in looking at its arguments. So for each way that a kernel is called, a Python function is
generated that only confirms that the call is like the last, fills in the words and runs. For anything else it gives
None, and the launch goes the long way.
"""

from __future__ import annotations

import ctypes
import inspect
import os
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilework.core import dtypes
from tilework.core.errors import InputError
from tilework.language.arguments import ArrayKind, ConstantKind, ScalarKind, host_view
from tilework.language.types import bfloat16
from tilework.runtime.backend import FailedCheck, hook
from tilework.tile import ir

if TYPE_CHECKING:
    from tilework.language.launch import Launch

Shortcut = Callable[..., Any]
# What a launch in Triton takes beside the kernel's own parameters. Here the compiler decides all of these.
OPTIONS = (
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl", "launch_cooperative_grid"),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack", "debug", "sanitize_overflow"),
)
_SETTINGS = (b"TILEWORK_DEVICE", b"TILEWORK_CPU", b"TILEWORK_INTERPRET")
# The dict of bytes behind os.environ, whose own `get` takes most of a microsecond.
_ENVIRONMENT = getattr(os.environ, "_data", None) if os.supports_bytes_environ else None
# An array's address is the first field of its C structure, which NumPy's ABI fixes. `x.ctypes.data` is 8 times slower.
_ADDRESS = f"$word($id({{}}) + {object.__basicsize__}).value"
_PROBE = np.zeros(1)
_FINDS_ADDRESSES = ctypes.c_int64.from_address(id(_PROBE) + object.__basicsize__).value == _PROBE.ctypes.data
_CONTIGUOUS, _ALIGNED, _WRITABLE = 0x1, 0x100, 0x400  # NumPy's flags
_SCALARS = {  # a word's struct format, and the test that a number is still of this kind
    (int, dtypes.int32): ("q", "-2147483648 <= {0} <= 2147483647 and {0} != 1"),
    (int, dtypes.int64): ("q", "2147483647 < {0} <= 9223372036854775807"),
    (float, dtypes.float32): ("f4x", "not 3e38 < $abs({0}) < $inf"),
    (bool, dtypes.bool_): ("?7x", "True"),
}
# What the generated code calls by its own name.
_CALLED = (abs, callable, id, int, len, max, min, repr, tuple, type, np.ndarray, FailedCheck, IndexError, InputError)
_TEMPLATE = """
def shortcut($grid, /, {parameters}):
    {views}
    if not ({guards}):
        return None
    {addresses}
    if {overlaps}:
        return None
    if $type($grid) is not $tuple:
        $grid = $tuple($grid({{{given}}}) if $callable($grid) else $grid)
    if not 0 < $len($grid) <= 3:
        return None
    $x, $y, $z = $grid + $ones[$len($grid)]
    if not ($type($x) is $type($y) is $type($z) is $int and $x > 0 < $y and 0 < ($count := $x * $y * $z) <= $most):
        return None
    try:
        $words, $run = $context = $idle.pop()
    except $IndexError:
        $words, $run = $context = $new_context()
    $pack($words, 0, $x, $y, $z, $count * $cost, {words})
    try:
        $run()
    except $FailedCheck as $failure:
        raise $InputError($explain($compiled.name, $failure.detail, ($x, $y, $z))) from None
    $idle.append($context)
    return $compiled
"""


def settings() -> list[bytes | str | None]:
    """What in the environment decides where a launch runs."""
    if _ENVIRONMENT is None:
        return [os.environ.get(name.decode()) for name in _SETTINGS]
    return list(map(_ENVIRONMENT.get, _SETTINGS))


def _view(x: Any) -> np.ndarray | None:
    try:
        return host_view(x) if x.__dlpack_device__()[0] == 1 else None
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return None


class _Writer:
    """Collects the parts of `_TEMPLATE`. `$` starts a name of the generated code's own, which no parameter can hide."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.names: dict[str, Any] = {}
        self.guards: list[str] = []
        self.views: list[str] = []
        self.addresses: list[str] = []
        self.extents: dict[str, tuple[str, str]] = {}  # where each array's bytes start and end
        self.words: list[tuple[str, str]] = []  # a struct format and an expression

    def refer(self, value: Any) -> str:
        self.names[name := f"value{len(self.names)}"] = value
        return f"${name}"

    def argument(self, name: str, given: Any) -> bool:
        """Whether a shortcut can pass an argument of this kind."""
        match kind := self.launch.arguments.kinds[name]:
            case ArrayKind() if kind.dtype is not bfloat16:
                self._array(name, kind, given)
            case ScalarKind() if (type(given), kind.dtype) in _SCALARS:
                self._scalar(name, kind, given)
            case ConstantKind():
                self._constant(name, kind, given)
            case _:
                return False
        return True

    def _array(self, name: str, kind: ArrayKind, given: Any) -> None:
        x, array = f"$array_{name}", self.launch.arguments.arrays[name]
        self.views.append(f"{x} = {name}" if isinstance(given, np.ndarray) else f"{x} = $view({name})")
        is_written = name in self.launch.specialisation.written
        flags = _ALIGNED | _CONTIGUOUS * array.flags.c_contiguous | _WRITABLE * is_written
        self.guards += [f"$type({x}) is $ndarray", f"{x}.dtype == {self.refer(kind.dtype)}", f"{x}.ndim == {kind.rank}"]
        self.guards.append(f"{x}.flags.num & {flags} == {flags}")
        at, size, axes = f"$at_{name}", kind.dtype.itemsize, range(kind.rank)
        sizes, steps = ([f"${what}_{name}_{axis}" for axis in axes] for what in ("size", "step"))
        self.addresses += [f"{at} = {_ADDRESS.format(x)}", f"[{', '.join(sizes)}] = {x}.shape"]
        if array.flags.c_contiguous:
            strides = [" * ".join(sizes[axis + 1 :]) or "1" for axis in axes]
            self.extents[name] = at, f"{at} + {x}.nbytes"
        else:
            self.guards.append(f"{x}.strides[-1] {'==' if kind.unit_stride else '!='} {size}")
            self.addresses.append(f"[{', '.join(steps)}] = {x}.strides")
            strides = [f"{step} // {size}" for step in steps]
            reaches = [f"{step} * ({length} - 1)" for step, length in zip(steps, sizes, strict=True)]
            low, high = ("".join(f" + ${pick}({reach}, 0)" for reach in reaches) for pick in ("min", "max"))
            self.extents[name] = at + low, f"{at}{high} + {size}"
        self.words += [("q", word) for word in (at, "0", *sizes, *strides)]

    def _scalar(self, name: str, kind: ScalarKind, given: Any) -> None:
        code, condition = _SCALARS[type(given), kind.dtype]
        self.guards.append(f"$type({name}) is {self.refer(type(given))}")
        self.guards.append(f"{name} == 1" if kind.is_one else condition.format(name))
        self.words.append((code, name))

    def _constant(self, name: str, kind: ConstantKind, given: Any) -> None:
        alike = f"$type({name}) is {self.refer(type(given))} and {name} == {self.refer(given)}"
        if type(given) in (bool, int, str):
            self.guards.append(alike)
        else:  # the spelling tells apart what compares equal, and shows whether a list has been changed
            same = f"{name} is {self.refer(given)} or " * (kind.value is given)
            self.guards.append(f"({same}{alike} and $repr({name}) == {self.refer(kind.spelling)})")

    def overlaps(self) -> str:
        """Whether an array that is written now shares memory with one that the code takes to be apart."""
        kinds = {name: kind for name, kind in self.launch.arguments.kinds.items() if isinstance(kind, ArrayKind)}
        written = self.launch.specialisation.written
        pairs = [
            (a, b) for a in kinds for b in kinds if a < b and kinds[a].group != kinds[b].group and {a, b} & written
        ]
        ends = [(*self.extents[a], *self.extents[b]) for a, b in pairs]
        return " or ".join("{0} < {3} and {2} < {1}".format(*each) for each in ends) or "False"


def make_shortcut(signature: inspect.Signature, given: dict[str, Any], launch: Launch) -> Shortcut | None:
    writer, found, compiled = _Writer(launch), launch.specialisation, launch.compiled
    parameters = signature.parameters.values()
    if not (_FINDS_ADDRESSES and isinstance(_ENVIRONMENT, dict) and found.reads.all_fixed) or found.messages.log:
        return None
    for each in parameters:
        if each.kind != each.POSITIONAL_OR_KEYWORD or not writer.argument(each.name, given[each.name]):
            return None
    writer.guards += [f"$setting({name!r}) == {value!r}" for name, value in zip(_SETTINGS, settings(), strict=True)]
    if launch.metadata:  # a profiler may want it, and only the long way has it
        writer.guards.append(f"{writer.refer(hook)}.listener is None")
    for (_, name), (getter, value) in found.reads.names.items():
        writer.guards.append(f"{writer.refer(getter)}({name!r}) is {writer.refer(value)}")
    declared = [
        each.name if each.default is each.empty else f"{each.name}={writer.refer(each.default)}" for each in parameters
    ]
    text = _TEMPLATE.format(
        parameters=", ".join([*declared, "*", *(f"{name}=None" for name in OPTIONS if name not in given)]),
        views="; ".join(writer.views),
        guards=" and ".join(writer.guards),
        addresses="; ".join(writer.addresses),
        overlaps=writer.overlaps(),
        given=", ".join(f"{name!r}: {name}" for name in given),
        words=", ".join(word for _, word in writer.words),
    )
    names = {each.__name__: each for each in _CALLED} | writer.names
    names |= {
        "compiled": compiled,
        "cost": compiled._cost,
        "explain": found.messages.failure,
        "idle": [],
        "inf": np.inf,
        "most": ir.MAX_PROGRAMS,
        "new_context": lambda: compiled._table.context().direct(),
        "ones": [(), (1, 1), (1,), ()],
        "pack": struct.Struct("=4q" + "".join(code for code, _ in writer.words)).pack_into,
        "setting": _ENVIRONMENT.get,
        "view": _view,
        "word": ctypes.c_int64.from_address,
    }
    scope = {f"_tw_{name}": value for name, value in names.items()}
    exec(text.replace("$", "_tw_"), scope)
    shortcut: Shortcut = scope["shortcut"]
    return shortcut
