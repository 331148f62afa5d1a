"""`tilework inspect`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilework.cli.feeds import InputRequest
from tilework.cli.terminal import format_bytes, note, progress_bar, say
from tilework.core.errors import InputError
from tilework.engine.compiler import compile_model
from tilework.engine.inspection.description import describe
from tilework.engine.inspection.observed import Observer
from tilework.engine.signature import TensorInfo, shape_text
from tilework.engine.tuning.choices import load_winners


def inspect_model(path: Path, request: InputRequest, device: str, as_json: bool, precision: str | None) -> None:
    with progress_bar() as progress:
        model = compile_model(
            path, device=device, precision=precision, progress=progress, plan_maker=(seen := Observer(progress))
        )
    compiled, failure = seen.plans[:], None
    try:
        with request.explaining_failure():
            model.run(request.feeds(model.inputs))
    except InputError as error:
        if request.files or request.dimensions:
            raise
        failure = str(error)
    # A failing run may compile variants of a plan, which are not segments.
    plans = [plan for plan in seen.plans if plan.runs] or compiled or seen.plans[:1]
    report = {
        "device": model.device_name,
        "inputs": list(map(_declared, model.inputs)),
        "outputs": list(map(_declared, model.outputs)),
        "plans": [
            asdict(describe(plan.optimized, plan.backend.target, load_winners(model.tuning_key)))
            | {"weight_bytes": plan.weight_bytes, "arena_bytes": plan.largest_arena}
            for plan in plans
        ],
        "host_nodes": model.host_nodes,
        "failure": failure,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    if failure:
        note(f"The run failed: {failure}")
        request.note_made_up()


def _declared(info: TensorInfo) -> dict[str, Any]:
    return asdict(info) | {"dtype": info.dtype and ("string" if info.dtype.kind == "O" else info.dtype.name)}


def _print_report(report: dict[str, Any]) -> None:
    say(f"Compiled for {report['device']}")
    for side in ("inputs", "outputs"):
        say(f"\n{side.capitalize()}")
        for x in report[side]:
            kind = "optional " * x["optional"] + "sequence of " * (x["kind"] == "sequence")
            say(f"  {x['name']}: {kind}{x['dtype'] or 'any type'} {shape_text(x['shape'])}")
    for number, plan in enumerate(report["plans"], 1):
        memory = f"{format_bytes(plan['weight_bytes'])} of weights, {format_bytes(plan['arena_bytes'])} of arena"
        say(f"\n{f'Segment {number}' if len(report['plans']) > 1 else 'Plan'}: {len(plan['steps'])} steps, {memory}")
        rows = [
            (
                str(at),
                step["kernel"],
                " -> ".join(dict.fromkeys([step["computes_in"], step["stores"]])),
                step["layout"],
                ", ".join(step["nodes"]),
            )
            for at, step in enumerate(plan["steps"])
        ]
        _print_columns([("step", "kernel", "type", "layout", "nodes"), *rows])
        headings = {"not_fused": "Not fused", "not_int8": "Not in int8", "not_winograd": "Not by Winograd's method"}
        for key, heading in (headings | {"precision": "Precision"}).items():
            if plan[key]:
                say(f"\n{heading}")
            for each in plan[key]:
                say(f"  {each['origin'][-1]}: {each['reason']} ({each['rule']})")
    if report["host_nodes"]:
        say("\nOn the host\n  " + "\n  ".join(report["host_nodes"]))
    if report["failure"]:
        say("\nThe model did not run on the made-up inputs, so its arena and any later segments are unknown.")


def _print_columns(rows: Sequence[Sequence[str]]) -> None:
    """One line for each row, however long, so that it can be searched. A few long cells do not widen a column."""
    widths = [sorted(map(len, column))[len(rows) * 9 // 10] for column in zip(*rows, strict=True)]
    for row in rows:
        say("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
