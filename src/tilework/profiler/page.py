"""Renders a profile as a self-contained HTML page. Names reach it only as JSON, and page.js shows them as text."""

import base64
import hashlib
import json
from importlib import resources
from typing import Any

from tilework.profiler import analysis
from tilework.profiler.analysis import PEAK_BYTE_FLOPS, PEAK_BYTES, PEAK_FLOPS, RUN_TIME, Summary
from tilework.profiler.frames import BYTE_FLOPS, BYTES, COUNT, FLOPS, LOST_SAMPLES, SAMPLES, TIME, Profile
from tilework.profiler.sources import sources_for
from tilework.profiler.step_names import LayerPath
from tilework.profiler.totals import UNNAMED_LAYER, layer_paths, with_layers


def render(title: str, profile: Profile, threshold: float = 0, depth: int | None = None) -> str:
    """Return the page's HTML. `threshold` and `depth` hide frames of the flame graph, but nothing in the totals."""
    root = analysis.summarize(profile)
    steps = analysis.steps(root)
    paths = layer_paths(steps)
    devices = [facts for each in profile.devices.values() for facts in each.values()]
    data = {
        "title": title,
        "devices": list(map(_device, devices)),
        "waiting": analysis.waiting_samples(steps),
        "times": analysis.meaning_of_times(root),
        "tree": _frame(with_layers(root, paths), paths),
        "threshold": threshold / 100,
        "depth": depth,
        "unnamedLayer": UNNAMED_LAYER,
        "sources": sources_for(profile, analysis.lines(steps)),
        "kernels": profile.listings.get("kernels", []),
    }
    page, script, style = (
        resources.files(__package__).joinpath(f"page.{x}").read_text("utf-8") for x in ("html", "js", "css")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = page.replace("$DIGEST", digest).replace("/* $STYLE */", style).replace("/* $SCRIPT */", script)
    return page.replace("$DATA", json.dumps(data).replace("<", "\\u003c"))  # last, so that no name is taken for a mark


def _device(facts: dict[str, Any]) -> dict[str, Any]:
    peaks = {"flops": PEAK_FLOPS, "byteFlops": PEAK_BYTE_FLOPS, "bytes": PEAK_BYTES}
    texts = {"name": facts.get("name") or facts.get("arch", ""), "lost": facts.get(LOST_SAMPLES, 0)}
    texts["gaps"] = "".join(f", {each}" for each in analysis.sampling_gaps(facts))
    rates = {key: analysis.peak(facts, name) for key, name in peaks.items()}
    return {key: str(x) for key, x in texts.items()} | rates | {"isSampled": "sampler" in facts}


def _frame(frame: Summary, paths: dict[LayerPath, LayerPath]) -> dict[str, Any]:
    """A frame for page.js. Its `time` is that of one run, and a step's `total` is over all of them."""
    kind = "step" if frame.is_step else "layer" if frame.is_layer else "scope" if frame.totals[TIME] else "line"
    amounts = {"time": frame.totals[RUN_TIME], "samples": frame.totals[SAMPLES]}
    children = [_frame(child, paths) for child in frame.children]
    return {"name": frame.name, "kind": kind, **amounts, "children": children} | (
        _step(frame, paths) if frame.is_step else {}
    )


def _step(step: Summary, paths: dict[LayerPath, LayerPath]) -> dict[str, Any]:
    metrics = {"total": TIME, "count": COUNT, "flops": FLOPS, "byteFlops": BYTE_FLOPS, "bytes": BYTES}
    lines = [[*line, totals[SAMPLES]] for line, totals in analysis.lines([step]).items()]
    amounts = {key: step.totals[name] for key, name in metrics.items()}
    name = step.step_name
    return name._asdict() | amounts | {"layer": paths[name.layer], "least": step.least_time, "lines": lines}
