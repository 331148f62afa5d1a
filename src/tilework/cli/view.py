"""`tilework view`: shows a saved profile, or compares two."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilework.cli import profile_report
from tilework.cli.terminal import say
from tilework.core.errors import DeviceError, InputError
from tilework.profiler import analysis, page
from tilework.profiler.analysis import PEAK_FLOPS
from tilework.profiler.frames import BYTES, FLOPS, Profile
from tilework.profiler.proton_copy import for_proton
from tilework.runtime.backend import find_backend
from tilework.system.files import check_destination, save_text


@dataclass(frozen=True)
class Filters:
    include: str | None
    exclude: str | None
    threshold: float
    depth: int | None

    def load(self, path: Path) -> Profile:
        return analysis.selected(Profile.load(path), self.include, self.exclude)


def view_profile(
    path: Path,
    filters: Filters,
    before: Path | None,
    source: bool,
    html: Path | None,
    by: str | None,
    proton: Path | None,
) -> None:
    if bool(before) + source + bool(html) + bool(by) + bool(proton) > 1:
        raise InputError("--by, --diff, --source, --html and --proton are different views; give one of them")
    if html:
        check_page(html, [path])
    if proton:
        check_destination(proton, [path])
    profile = filters.load(path)
    if before:
        sides = analysis.summarize(filters.load(before)), analysis.summarize(profile)
        profile_report.print_difference(*sides, filters.threshold, filters.depth)
    elif source:
        profile_report.print_source(profile, filters.threshold)
    elif by:
        add_limits(profile)
        profile_report.print_totals(profile, by, filters.threshold, filters.depth)
    elif proton:
        add_limits(profile)
        for_proton(profile).save(proton)
        say(f"Saved to {proton}")
    elif html:
        add_limits(profile)
        save_text(html, page.render(path.stem, profile, filters.threshold, filters.depth))
        say(f"Saved to {html}")
    else:
        add_limits(profile)
        profile_report.print_tree(
            profile, analysis.pruned(analysis.summarize(profile), filters.threshold, filters.depth)
        )


def add_limits(profile: Profile) -> bool:
    """Measure the roofline of each profiled device that lacks one and is in this machine. Returns whether any was."""

    totals, measured = analysis.summarize(profile).totals, False
    if not (totals[FLOPS] or totals[BYTES]):
        return False
    for kind, devices in profile.devices.items():
        for number, facts in devices.items():
            if PEAK_FLOPS in facts or "name" not in facts:
                continue
            with contextlib.suppress(DeviceError, MemoryError):  # the profile is of use without them
                backend = find_backend("cpu" if kind == "CPU" else f"{kind.lower()}:{number}")
                if backend.description.removesuffix(f" ({kind.lower()}:{number})") == facts["name"]:
                    from tilework.profiler.limits import measure_limits

                    facts |= measure_limits(backend)
                    measured = True
    return measured


def check_page(path: Path, inputs: Sequence[Path]) -> None:
    if path.suffix not in (".html", ".htm"):
        raise InputError(f"--html takes the name of a .html file, not {str(path)!r}")
    check_destination(path, inputs)
