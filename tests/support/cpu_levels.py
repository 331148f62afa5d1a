"""Runs the code for any level of CPU on this one, by defining each of its intrinsics in portable LLVM IR."""

import re

from tilework.backends.cpu import backend, compile_pool, llvm
from tilework.backends.cpu.targets import host_target, level_target
from tilework.core.target import CpuTarget

_DECLARATION = re.compile(r"^declare <(\d+) x i(\d+)> @(llvm\.(?:x86|aarch64)\.[\w.]+)\(.*$", re.MULTILINE)
# By a part of its name: how each operand is widened, how many products make a lane, and whether it adds to a third.
_INTRINSICS = {
    "vpdpbusd": ("zext", "sext", 4, True),
    "sdot": ("sext", "sext", 4, True),
    "udot": ("zext", "zext", 4, True),
    "pmadd.ub.sw": ("zext", "sext", 2, False),
    "pmaddubs.w": ("zext", "sext", 2, False),
    "pmadd.wd": ("sext", "sext", 2, False),
    "pmaddw.d": ("sext", "sext", 2, False),
}


def _rounding_definition(lanes: int, name: str) -> str:
    """x86's conversion of floats to the nearest int32, which gives the least one where there is none."""
    floats, integers, flags = (f"<{lanes} x {kind}>" for kind in ("float", "i32", "i1"))
    return f"""define internal {integers} @{name}({floats} %x) {{
        %whole = call {floats} @llvm.roundeven.v{lanes}f32({floats} %x)
        %size = call {floats} @llvm.fabs.v{lanes}f32({floats} %x)
        %fits = fcmp olt {floats} %size, splat (float 2147483648.0)
        %converted = fptosi {floats} %whole to {integers}
        %result = select {flags} %fits, {integers} %converted, {integers} splat (i32 -2147483648)
        ret {integers} %result
    }}"""


def _shuffle_definition(name: str) -> str:
    """x86's shuffle of bytes within each half of a vector, which gives 0 for an index whose top bit is set."""
    lines = [f"define internal <32 x i8> @{name}(<32 x i8> %table, <32 x i8> %picks) {{"]
    lines += ["%low = and <32 x i8> %picks, splat (i8 15)", "%found0 = and <32 x i8> %picks, zeroinitializer"]
    for at in range(32):
        lines += [
            f"%pick{at} = extractelement <32 x i8> %low, i32 {at}",
            f"%place{at} = or i8 %pick{at}, {at & 16}",
            f"%entry{at} = extractelement <32 x i8> %table, i8 %place{at}",
            f"%found{at + 1} = insertelement <32 x i8> %found{at}, i8 %entry{at}, i32 {at}",
        ]
    lines.append("%clears = icmp slt <32 x i8> %picks, zeroinitializer")
    lines.append("%result = select <32 x i1> %clears, <32 x i8> zeroinitializer, <32 x i8> %found32")
    return "\n".join([*lines, "ret <32 x i8> %result", "}"])


def _definition(match: re.Match) -> str:
    lanes, bits, name = int(match[1]), int(match[2]), match[3]
    if name.replace(".", "").endswith(("cvtps2dq", "cvtps2dq256")):
        return _rounding_definition(lanes, name)
    if name.endswith("pshuf.b"):
        return _shuffle_definition(name)
    ((a_widen, b_widen, group, accumulates),) = [rule for part, rule in _INTRINSICS.items() if part in name]
    result, narrow, wide = f"<{lanes} x i{bits}>", *(f"<{lanes * group} x i{size}>" for size in (bits // group, bits))
    lines = [
        f"define internal {result} @{name}({f'{result} %sum0, ' * accumulates}{narrow} %a, {narrow} %b) {{",
        *([] if accumulates else [f"%sum0 = add {result} zeroinitializer, zeroinitializer"]),
        f"%x = {a_widen} {narrow} %a to {wide}",
        f"%y = {b_widen} {narrow} %b to {wide}",
        f"%products = mul {wide} %x, %y",
    ]
    for at in range(group):
        picks = ", ".join(f"i32 {lane * group + at}" for lane in range(lanes))
        lines.append(f"%part{at} = shufflevector {wide} %products, {wide} poison, <{lanes} x i32> <{picks}>")
        saturating = f"call {result} @llvm.sadd.sat.v{lanes}i16({result} %sum{at}, {result} %part{at})"
        lines.append(f"%sum{at + 1} = " + (saturating if bits == 16 else f"add {result} %sum{at}, %part{at}"))
    return "\n".join([*lines, f"ret {result} %sum{group}", "}"])


def use_level(level: str, monkeypatch) -> CpuTarget:
    """Make `level` the CPU that models are compiled for. If this one cannot run its instructions, they are emulated."""
    target, host, object_code = level_target(level, "linux"), host_target(), llvm.object_code
    if target.architecture == host.architecture:
        target = level_target(level)

    def portable(text: str, _: CpuTarget) -> bytes:
        text = _DECLARATION.sub(_definition, text.replace(target.triple, host.triple))
        text = re.sub(r"@llvm\.(x86|aarch64)\.(?!sse2\.pause|isb)", "@emulated.", text)
        return object_code(text, host)

    chosen = backend.CpuBackend(target)
    monkeypatch.setattr(backend, "open_backend", lambda: chosen)
    if target.triple != host.triple or not all(host.has(each[1:]) for each in target.features.split(",")):
        monkeypatch.setattr(llvm, "object_code", portable)
        monkeypatch.setattr(compile_pool, "_MOST_PROCESSES", 0)
    return target
