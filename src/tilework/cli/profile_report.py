"""Prints profiles on the terminal."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len

from tilework.cli.terminal import console, format_seconds, printable, say
from tilework.profiler import analysis
from tilework.profiler.analysis import PEAK_BYTE_FLOPS, PEAK_BYTES, PEAK_FLOPS, Summary
from tilework.profiler.frames import BYTE_FLOPS, BYTES, COUNT, FLOPS, LOST_SAMPLES, SAMPLES, TIME, Line, Profile
from tilework.profiler.sources import sources_for

MOST_SHOWN = 10
_NARROWEST_NAME = 24
_UNLIMITED = (1000, 1000)
_RATES = ("time", "share", "count", "GFLOP/s", "GB/s", "of limit")
_PEAKS = {PEAK_FLOPS: "GFLOP/s", PEAK_BYTE_FLOPS: "G int8 op/s", PEAK_BYTES: "GB/s"}


def print_hottest(profile: Profile) -> None:
    root = analysis.summarize(profile)
    if not (steps := analysis.steps(root)):
        say("No kernel ran.")
        return
    _print_devices(profile, root)
    say(f"\nHottest nodes, of {len(steps)} steps that took {format_seconds(root.seconds)}:")
    _print_rows([*_RATES, "nodes [kernel]"], [[*_rates(step, root), step.name] for step in steps[:MOST_SHOWN]])
    if root.totals[SAMPLES]:
        say()
        print_hottest_lines(profile, MOST_SHOWN)
    elif not any("sampler" in facts for each in profile.devices.values() for facts in each.values()):
        say("\nFor the hottest lines, add --mode pcsampling.")
    else:
        say("\nThe kernels were too brief for a sample. Run them for longer, or try --mode pcsampling:interval=50.")


def print_hottest_lines(profile: Profile, count: int) -> None:
    root = analysis.summarize(profile)
    lines, total = analysis.lines(analysis.steps(root)), root.totals[SAMPLES]
    sources = sources_for(profile, lines)
    texts = {(file, number): text for file, parts in sources.items() for part in parts for number, text in part}
    say(f"Hottest lines, of {total} samples:")
    hottest = [(_short(str(line)), line, totals) for line, totals in list(lines.items())[:count]]
    width, room = max((cell_len(name) for name, *_ in hottest), default=0), shutil.get_terminal_size(_UNLIMITED).columns
    for name, line, totals in hottest:
        row = f"{totals[SAMPLES] / total:6.1%}  {name:{width}}  {_stall(totals)}{texts.get(line[:2], '').strip()}"
        say(row.rstrip() if len(row) <= room else row[: room - 3] + "...")


def print_tree(profile: Profile, root: Summary) -> None:
    frames, known = root.walk(), {TIME, COUNT, FLOPS, BYTE_FLOPS, BYTES, SAMPLES}
    numbers = [name for frame in profile.root.walk() for name, x in frame.metrics.items() if not isinstance(x, str)]
    others = [name for name in dict.fromkeys(numbers) if name not in known and not name.startswith("stalled_")]
    rows = [
        [*_rates(frame, root), *(_number(frame.totals[name]) for name in (SAMPLES, *others)), _stall(frame.totals)]
        for _, frame in frames
    ]
    names = ["  " * depth + _short(frame.name) for depth, frame in frames]
    _print_devices(profile, root)
    _print_rows(
        [*_RATES, "samples", *others, "chief stall", "frame"], [[*a, b] for a, b in zip(rows, names, strict=True)]
    )


def print_source(profile: Profile, threshold: float) -> None:
    root = analysis.summarize(profile)
    lines = analysis.lines(analysis.steps(root))
    if not lines:
        say("No line has samples. Record with mode='pcsampling'.")
        return
    samples: Counter[tuple[str, int]] = Counter()
    for line, totals in lines.items():
        samples[line.file, line.line] += totals[SAMPLES]
    sources, total = sources_for(profile, lines), root.totals[SAMPLES]
    parts = [(sum(samples[file, n] for n, _ in part), file, part) for file in sources for part in sources[file]]
    for count, file, part in sorted(parts, key=lambda each: -each[0]):
        if count and 100 * count >= threshold * total:
            say(f"{file}  ({count / total:.1%} of {total} samples)")
            for number, text in part:
                say(f"{_percent(samples[file, number] / total):>6} {number:5}  {text.expandtabs(4)}".rstrip())
            say()
    for file in sorted({line.file for line in lines} - sources.keys()):
        say(f"The source of {file} is not here.")


def print_difference(before: Summary, after: Summary, threshold: float, depth: int | None) -> None:
    """Print how two profiles differ.

    A frame is shown if it, or one inside it, has changed by `threshold` per cent of the larger profile.
    """
    rows: list[list[str]] = []
    needed = 0  # frames above this depth hold one that is shown
    for level, name, old, new in reversed(analysis.difference(before, after)):
        metric = TIME if old[TIME] or new[TIME] else SAMPLES
        change, whole = new[metric] - old[metric], max(before.totals[metric], after.totals[metric])
        is_wanted = level < needed or not level or 100 * abs(change) >= threshold * whole
        if is_wanted and (depth is None or level <= depth):
            needed = level
            rows.append([*_changes(old, new, metric), "  " * level + _short(name)])
    _print_rows(["before", "after", "change", "", "count", "frame"], rows[::-1])


def _changes(old: Counter[str], new: Counter[str], metric: str) -> list[str]:
    """The cells that compare a frame in two profiles. Its totals are empty in a profile that lacks it."""

    def amount(value: int) -> str:
        return format_seconds(value / 1e9) if metric == TIME else f"{value} samples"

    change = new[metric] - old[metric]
    relative = f"{change / old[metric]:+.1%}" if old[metric] else ""
    if not (old and new):
        relative = "gone" if old else "new"
    counts = f"{old[COUNT]} > {new[COUNT]}" if old[COUNT] != new[COUNT] else ""
    return [amount(old[metric]), amount(new[metric]), "+-"[change < 0] + amount(abs(change)), relative, counts]


def _print_devices(profile: Profile, root: Summary) -> None:
    for kind, devices in profile.devices.items():
        for number, facts in devices.items():
            say(f"{kind.lower()}:{number}  {facts.get('name') or facts.get('arch', '')}")
            if peaks := [f"{x / 1e9:.0f} {unit}" for name, unit in _PEAKS.items() if (x := analysis.peak(facts, name))]:
                say(f"  measured limits: {', '.join(peaks)}")
            if "sampler" in facts:
                waiting = analysis.waiting_samples(analysis.steps(analysis.summarize(profile))) * (kind == "CPU")
                in_pool = f", {waiting / root.totals[SAMPLES]:.1%} waiting in the pool" if waiting else ""
                every = f"every {facts.get('interval (us)')} us"
                gaps = ", ".join([f"{facts.get(LOST_SAMPLES)} lost", *analysis.sampling_gaps(facts)])
                say(f"  sampled by {facts['sampler']} {every}: {gaps}{in_pool}")


def _rates(frame: Summary, root: Summary) -> list[str]:
    rates = [f"{rate / 1e9:.1f}" if (rate := frame.rate(metric)) else "" for metric in (FLOPS, BYTES)]
    time = format_seconds(frame.seconds) if frame.seconds else ""
    return [
        time,
        _percent(analysis.share(frame, root)),
        _number(frame.totals[COUNT]),
        *rates,
        _percent(frame.share_of_limit),
    ]


def _stall(totals: Counter[str]) -> str:
    stalls = [(count, name) for name, count in totals.items() if name.startswith("stalled_") and count]
    return f"({max(stalls)[1].removeprefix('stalled_')}) " if stalls else ""


def _percent(share: float | None) -> str:
    return f"{share:.1%}" if share else ""


def _number(value: float) -> str:
    return "" if not value else str(value) if isinstance(value, int) else f"{value:.4g}"


def _short(name: str) -> str:
    line = Line.parse(name)
    return str(line._replace(file=os.path.basename(line.file))) if line else name


def _print_rows(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print rows of figures that end with a name.

    An empty column is left out. On a terminal, a name that is too long loses its middle.
    """
    used = [at for at in range(len(headings) - 1) if any(row[at] for row in rows)]
    widths = [max(cell_len(row[at]) for row in (headings, *rows)) for at in used]
    out = console()
    room = max(out.width - sum(widths) - 2 * len(used), _NARROWEST_NAME)
    for row in (headings, *rows):
        name = printable(row[-1]).replace("\n", "\\n")
        if out.is_terminal and len(name) > room:
            name = f"{name[: room * 2 // 3 - 3]}...{name[-(room // 3) :]}"
        say("".join(f"{row[at]:>{width}}  " for at, width in zip(used, widths, strict=True)) + name)
