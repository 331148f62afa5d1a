"""Renders a profile as a self-contained HTML page. Names reach it only as JSON, and page.js shows them as text."""

import base64
import hashlib
import json
from importlib import resources
from typing import Any

from tilework.profiler import analysis
from tilework.profiler.analysis import PEAK_BYTE_FLOPS, PEAK_BYTES, PEAK_FLOPS, Summary
from tilework.profiler.frames import BYTE_FLOPS, BYTES, COUNT, FLOPS, LOST_SAMPLES, SAMPLES, TIME, Profile
from tilework.profiler.sources import sources_for


def render(title: str, profile: Profile, shown: Summary) -> str:
    """Return the page's HTML. The flame graph shows `shown`, and everything else covers the whole of `profile`."""
    root = analysis.summarize(profile)
    steps = analysis.steps(root)
    devices = [facts for each in profile.devices.values() for facts in each.values()]
    data = {
        "title": title,
        "devices": list(map(_device, devices)),
        "waiting": analysis.waiting_samples(steps),
        "tree": _frame(shown),
        "steps": list(map(_step, steps)),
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
    return {key: str(x) for key, x in texts.items()} | {key: analysis.peak(facts, name) for key, name in peaks.items()}


def _frame(frame: Summary) -> dict[str, Any]:
    amounts = {"time": frame.totals[TIME], "samples": frame.totals[SAMPLES]}
    return {"name": frame.name, "isStep": frame.is_step, **amounts, "children": list(map(_frame, frame.children))}


def _step(step: Summary) -> dict[str, Any]:
    names = {"time": TIME, "count": COUNT, "flops": FLOPS, "byteFlops": BYTE_FLOPS, "bytes": BYTES, "samples": SAMPLES}
    lines = [[*line, totals[SAMPLES]] for line, totals in analysis.lines([step]).items()]
    amounts = {key: step.totals[name] for key, name in names.items()}
    return {"name": step.name, **amounts, "limit": step.share_of_limit, "lines": lines}
