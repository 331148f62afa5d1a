"""`tilework inspect`: shows a model's inputs, outputs, steps and memory."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilework.api.compile import compile_model
from tilework.cli.tensors.feeds import InputRequest
from tilework.cli.terminal import format_bytes, note, progress_bar, say
from tilework.compiler.selection.custom import is_autotuned_method
from tilework.core.errors import InputError
from tilework.core.options import configuration_text
from tilework.executor.signature import TensorInfo, shape_text
from tilework.inspection.description import describe
from tilework.inspection.observed import Observer

_NAMES_SHOWN = 3  # of the nodes that share a reason
_UNITS = ("G", 10**9), ("M", 10**6), ("k", 10**3)


def inspect_model(
    path: Path, request: InputRequest, device: str, as_json: bool, precision: str | None, plugins: Sequence[Path]
) -> None:
    with progress_bar() as progress:
        model = compile_model(
            path, device=device, precision=precision, plugins=plugins, progress=progress, observer=(seen := Observer())
        )
    compiled, failure = seen.plans[:], None
    try:
        with request.explaining_failure():
            model.run(request.feeds(model.inputs))
    except InputError as error:
        if request.files or request.dimensions:
            raise
        failure = str(error)
    # A failing run may compile variants of a plan, which are not further blocks.
    plans = [plan for plan in seen.plans if plan.runs] or compiled or seen.plans[:1]
    plans = [plan for plan in plans if plan.compilation.launches] or plans[:1]
    sizes = {visit.plan: visit.dimensions for visit in reversed(seen.visits)}
    report = {
        "device": model.device_name,
        "inputs": list(map(_declared, model.inputs)),
        "outputs": list(map(_declared, model.outputs)),
        "plans": [
            asdict(describe(plan.compilation, sizes.get(plan)))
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
    types = {"dtype": info.dtype, "key_dtype": info.key_dtype}
    return asdict(info) | {field: x and ("string" if x.kind == "O" else x.name) for field, x in types.items()}


def _print_report(report: dict[str, Any]) -> None:
    say(f"Compiled for {report['device']}")
    for side in ("inputs", "outputs"):
        say(f"\n{side.capitalize()}")
        for x in report[side]:
            kind = "optional " * x["optional"] + f"{x['kind']} of " * (x["kind"] != "tensor")
            say(f"  {x['name']}: {kind}{x['dtype'] or 'any type'} {shape_text(x['shape'])}")
    for number, plan in enumerate(report["plans"], 1):
        memory = f"{format_bytes(plan['weight_bytes'])} of weights, {format_bytes(plan['arena_bytes'])} of arena"
        say(f"\n{f'Block {number}' if len(report['plans']) > 1 else 'Plan'}: {len(plan['steps'])} steps, {memory}")
        _print_steps(plan["steps"])
        headings = {"not_fused": "Not fused", "not_int8": "Not in int8", "not_winograd": "Not by Winograd's method"}
        for key, heading in (headings | {"precision": "Precision"}).items():
            if plan[key]:
                say(f"\n{heading}")
                _print_refusals(plan[key])
    if report["host_nodes"]:
        say("\nOn the host\n  " + "\n  ".join(report["host_nodes"]))
    if report["failure"]:
        say("\nThe model did not run on the made-up inputs, so its arena and any later blocks are unknown.")


def _print_steps(steps: Sequence[dict[str, Any]]) -> None:
    total, has_plugin = sum(step["cost"] for step in steps), any(step["from_plugin"] for step in steps)
    rows = [["step", "kernel", "method", *["plugin"] * has_plugin, "cost", "share", "type", "layout", "nodes"]]
    for at, step in enumerate(steps):
        supplied = "kernel" if step["kernel_from_plugin"] else "config" if step["from_plugin"] else "-"
        cost = _rounded(step["cost"]), f"{step['cost'] / (total or 1):.1%}"
        types = " -> ".join(dict.fromkeys([step["computes_in"], step["stores"]]))
        config = f" {configuration_text(step['config'])}".rstrip() * is_autotuned_method(step["method"])
        how = step["kernel"], step["method"] + config, *[supplied] * has_plugin
        rows.append([str(at), *how, *cost, types, step["layout"], ", ".join(step["nodes"])])
    _print_columns(rows)


def _rounded(count: int) -> str:
    """A count in three digits or so, as in 12.3M."""
    suffix, unit = next((each for each in _UNITS if count >= each[1]), ("", 1))
    return f"{count / unit:.1f}{suffix}" if suffix else str(count)


def _print_refusals(refusals: Sequence[dict[str, Any]]) -> None:
    """Print one line for each reason, with how many nodes it holds for and the first of their names."""
    groups: dict[tuple[str, str], dict[str, None]] = {}
    for each in refusals:
        groups.setdefault((each["reason"], each["rule"]), {})[each["origin"][-1]] = None
    for (reason, rule), names in groups.items():
        shown = ", ".join([*list(names)[:_NAMES_SHOWN], *["..."] * (len(names) > _NAMES_SHOWN)])
        say(f"  {shown if len(names) == 1 else f'{len(names)} nodes ({shown})'}: {reason} ({rule})")


def _print_columns(rows: Sequence[Sequence[str]]) -> None:
    """Print a table with each row on one line, so that it can be searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
