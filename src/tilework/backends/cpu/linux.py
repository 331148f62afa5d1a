"""The calls and files that only Linux has. A port replaces this module, and `linux_sampling` for the profiler."""

import contextlib
import ctypes
import math
import mmap
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

HUGE_PAGE = 2 << 20
_FUTEX_CALL = {"x86_64": 202, "aarch64": 98}
_THREAD_ID_CALL = {"x86_64": 186, "aarch64": 178}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.machine()


def arm_features() -> list[str]:
    """The kernel's names for the instructions that it lets a program use."""
    found = re.search(r"^Features\s*: (.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1].split() if found else []


def resident_bytes() -> tuple[int, int] | None:
    """This process's memory, now and at its peak. The peak that getrusage tells includes the parent process's."""
    kilobytes = dict(re.findall(r"^(VmRSS|VmHWM):\s*(\d+)", _read(Path("/proc/self/status")), re.MULTILINE))
    return (1024 * int(kilobytes["VmRSS"]), 1024 * int(kilobytes["VmHWM"])) if len(kilobytes) == 2 else None


def cache_sizes() -> dict[int, int]:
    """The bytes of data cache at each level."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"([1-9]\d*)([KM])", _read(folder / "size"))
        if size and _read(folder / "type") != "Instruction":
            sizes[int(_read(folder / "level") or 0)] = int(size[1]) << (10 if size[2] == "K" else 20)
    return sizes


def usable_cores() -> int:
    """The physical cores in this process's affinity mask, within its control group's quota.

    Two threads on one core share its vector units, so the second adds nothing but waiting.
    """
    cpus = Path("/sys/devices/system/cpu")
    cores = {_read(cpus / f"cpu{n}/topology/thread_siblings_list") or str(n) for n in os.sched_getaffinity(0)}
    quota = cpu_quota(_read(Path("/proc/self/cgroup")), _read(Path("/proc/self/mountinfo")))
    return max(1, math.ceil(min(len(cores), quota)))


def cpu_quota(memberships: str, mounts: str) -> float:
    """The least quota, in processors, on this process's control groups and their ancestors.

    The arguments are the text of /proc/self/cgroup and /proc/self/mountinfo.
    """
    quota = math.inf
    for folder in _cpu_groups(memberships, mounts):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        if limit := re.fullmatch(r"(\d+) ([1-9]\d*)", _read(folder / "cpu.max") or version_1):
            quota = min(quota, int(limit[1]) / int(limit[2]))
    return quota


def _cpu_groups(memberships: str, mounts: str) -> Iterator[Path]:
    for controllers, group in re.findall(r"^\d+:([^:\n]*):(.*)$", memberships, re.MULTILINE):
        if controllers and "cpu" not in controllers.split(","):  # version 2 names none
            continue
        for root, place in _group_mounts(mounts, version=1 if controllers else 2):
            # A container may see only its own part of the tree, and not be told where in that part it is.
            own = Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
            yield from (place / each for each in (own, *own.parents) if ".." not in each.parts)


def _group_mounts(mounts: str, version: int) -> Iterator[tuple[Path, Path]]:
    """For each mount of the tree that has the quotas: the group at its top, and where it is mounted."""
    kind = r"cgroup2 .*" if version == 2 else r"cgroup \S* (?:\S*,)?cpu(?:,.*)?"
    for root, place in re.findall(rf"^\S+ \S+ \S+ (\S+) (\S+) .* - {kind}$", mounts, re.MULTILINE):
        yield _unescaped(root), _unescaped(place)


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))


def allocate(size: int) -> np.ndarray:
    """Zeroed, page-aligned bytes, which a forked child copies on write. A large block gets huge pages."""
    huge = size >= HUGE_PAGE // 4
    length = -(-size // HUGE_PAGE) * HUGE_PAGE + HUGE_PAGE if huge else max(size, 1)
    try:
        mapping = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size} bytes") from None
    if huge:
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, np.uint8)
    start = -data.ctypes.data % HUGE_PAGE if huge else 0
    return data[start : start + size]


def start_thread(entry: int, argument: int) -> bool:
    """Start a native thread that Python does not know of. False if the system allows no more."""
    library, handle = ctypes.CDLL(None), ctypes.c_ulong()
    return not library.pthread_create(ctypes.byref(handle), None, ctypes.c_void_p(entry), ctypes.c_void_p(argument))


def thread_primitives(architecture: str) -> str:
    """LLVM IR for what the pool needs: a clock, and a way to sleep while a word is 1 and to wake who does."""
    futex = f"call i64 (i64, ...) @syscall(i64 {_FUTEX_CALL[architecture]}, ptr %word"
    return f"""
declare i64 @syscall(i64, ...)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()

define internal void @sleep_on(ptr %word) {{
  {futex}, i64 128, i64 1, ptr null)  ; FUTEX_WAIT_PRIVATE
  ret void
}}

define internal void @wake(ptr %word) {{
  {futex}, i64 129, i64 1)  ; FUTEX_WAKE_PRIVATE
  ret void
}}

define internal i64 @thread_id() {{
  %id = call i64 (i64, ...) @syscall(i64 {_THREAD_ID_CALL[architecture]})
  ret i64 %id
}}

define internal void @yield() {{
  call i32 @sched_yield()
  ret void
}}

define internal i64 @nanoseconds() {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %seconds = load i64, ptr %time
  %second.part = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %second.part
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}}
"""
