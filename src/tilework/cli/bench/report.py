"""The results of `tilework bench`, as a table or as JSON."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilework.cli.bench.measure import Measurement, Report
from tilework.cli.terminal import format_bytes, format_seconds, say, show_table
from tilework.executor.signature import shape_text

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99}


def print_table(report: Report) -> None:
    facts, ours = report.facts, report.measurements[0]

    def row(label: str, cell: Callable[[Measurement], str]) -> list[str]:
        return [label, *map(cell, report.measurements)]

    def latency_row(name: str) -> list[str]:
        return row(f"latency {name}", lambda m: format_seconds(_latency(m, name)))

    def memory(count: int | None) -> str:
        return "-" if count is None else format_bytes(count)

    rows = [
        *map(latency_row, PERCENTILES),
        row("runs per second", lambda m: f"{_throughput(m, report):,.1f}"),
        row("runs timed", lambda m: f"{len(m.call_seconds):,}"),
        row("compile", lambda m: format_seconds(m.compile_seconds) + " (cached)" * (m is ours and facts.from_cache)),
        row("memory", lambda m: memory(m.memory.resident)),
        row("peak memory", lambda m: memory(m.memory.peak)),
    ]
    if len(report.measurements) > 1:
        rows.append(row("p50 / tilework's", lambda m: f"{_latency(m, 'p50') / _latency(ours, 'p50'):.2f}"))
        rows.append(row("output distance", lambda m: "-" if m.distance is None else f"{m.distance:.1e}"))

    say(f"{report.model} on {facts.device_name}, {facts.threads} thread{'s' * (facts.threads != 1)}")
    if report.concurrency > 1:
        say(f"{report.concurrency} requests at a time")
    for name, shape in report.shapes.items():
        say(f"input {name}: {shape_text(shape)}")
    say()
    show_table(row("", lambda m: m.engine), rows)
    say()
    say(f"Tilework holds {format_bytes(facts.weight_bytes)} of weights and a {format_bytes(facts.arena_bytes)} arena.")
    if len(report.measurements) > 1:
        say("The output distance is relative L2, from Tilework's result.")
    for name, reason in report.failures.items():
        say(f"{name} could not run this model: {reason}")


def print_json(report: Report) -> None:
    facts = report.facts
    engines = {measurement.engine: _figures(measurement, report) for measurement in report.measurements}
    engines["tilework"].update(
        from_cache=facts.from_cache, weight_bytes=facts.weight_bytes, arena_bytes=facts.arena_bytes
    )
    document = {
        "model": str(report.model),
        "device": facts.device_name,
        "threads": facts.threads,
        "concurrency": report.concurrency,
        "inputs": report.shapes,
        "engines": engines,
        "failures": report.failures,
    }
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


def _figures(measurement: Measurement, report: Report) -> dict[str, Any]:
    figures = {
        "version": measurement.version,
        "latency_ms": {name: 1e3 * _latency(measurement, name) for name in PERCENTILES},
        "runs_per_second": _throughput(measurement, report),
        "runs": len(measurement.call_seconds),
        "compile_seconds": measurement.compile_seconds,
        "memory_bytes": measurement.memory.resident,
        "peak_memory_bytes": measurement.memory.peak,
    }
    if measurement.distance is None:
        return figures
    return {**figures, "distance": measurement.distance if math.isfinite(measurement.distance) else None}


def _latency(measurement: Measurement, name: str) -> float:
    return float(np.percentile(measurement.call_seconds, PERCENTILES[name]))


def _throughput(measurement: Measurement, report: Report) -> float:
    """Runs per second, given that each client sends its next request as soon as it has an answer."""
    return report.concurrency * len(measurement.call_seconds) / sum(measurement.call_seconds)
