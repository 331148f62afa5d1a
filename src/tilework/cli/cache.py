"""`tilework cache`: shows, clears and warms the disk cache."""

import platform
import stat
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tilework.cli.terminal import format_bytes, progress_bar, say, show_table
from tilework.core.errors import InputError, TileworkError
from tilework.runtime import cache

if TYPE_CHECKING:
    from tilework.cli.feeds import InputRequest

_KINDS = {".plan": "plans", ".kernel": "kernels", ".tuning": "tuning results", ".partial": "unfinished"}
_CLOCK_SLACK = 2  # seconds; some file systems keep coarse times


def show_cache() -> None:
    sizes: dict[str, list[int]] = {}
    for path, status in sorted(cache.entries().items(), key=lambda item: item[0].suffix):
        sizes.setdefault(_KINDS.get(path.suffix, "other"), []).append(status.st_size)
    total = sum(map(sum, sizes.values()))
    say(f"{cache.folder()} holds {format_bytes(total)}, of at most {format_bytes(cache.SIZE_LIMIT)}.")
    if sizes:
        rows = [[kind, f"{len(each):,}", format_bytes(sum(each))] for kind, each in sizes.items()]
        show_table(["", "entries", "size"], rows)


def clear_cache() -> None:
    found = cache.entries()
    for path in found:
        path.unlink(missing_ok=True)
    size = format_bytes(sum(status.st_size for status in found.values()))
    say(f"Removed {len(found):,} entries, {size}, from {cache.folder()}.")


def warm_cache(path: Path, request: "InputRequest", cpus: Sequence[str], precision: str | None, shared: bool) -> None:
    from tilework.engine.compiler import compile_model
    from tilework.engine.declarations import declarations_of
    from tilework.engine.identity import Source

    levels, source, started = _levels(cpus), Source.of(path), time.time() - _CLOCK_SLACK
    cache.folder().mkdir(0o700, parents=True, exist_ok=True)
    with progress_bar() as progress:
        model = compile_model(source, device="cpu", precision=precision, progress=progress, warm=levels)
    declarations_of(source)
    if request.files or request.dimensions or not model.is_one_plan:  # the plans that only a run asks for
        with request.explaining_failure():
            model.run(request.feeds(model.inputs))
    found = cache.entries()
    # The cache itself says nothing of a failed write, but here that would ship a cold image.
    if sum(each.suffix == ".plan" and status.st_mtime >= started for each, status in found.items()) <= len(levels):
        raise TileworkError(f"not every plan was kept: {cache.folder()} is read-only, or it or its disk is full")
    if shared:
        for each in found:
            each.chmod(0o644)
        cache.folder().chmod(stat.S_IMODE(cache.folder().stat().st_mode) | 0o055)
    say(f"{path} is compiled for {', '.join([*levels, 'this processor'])}, in {cache.folder()}.")


def _levels(cpus: Sequence[str]) -> list[str]:
    from tilework.backends.cpu.targets import LEVELS

    levels = []
    for name in " ".join(cpus).lower().replace(",", " ").split():
        if name == "all":
            levels += [level for level, (family, _) in LEVELS.items() if family == platform.machine()]
        elif name in LEVELS:
            levels.append(name)
        else:
            raise InputError(f"--cpu takes all, or any of {', '.join(LEVELS)}, not {name!r}")
    return list(dict.fromkeys(levels))
