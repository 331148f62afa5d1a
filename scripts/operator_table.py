#!/usr/bin/env python3
"""Rewrites the table of operators in docs/operator-list.md from the importer's own tables."""

from pathlib import Path

import onnx

import tilework.importer.scopes  # noqa: F401 (fills the tables)
from tilework.importer.function_bodies import has_function_body
from tilework.importer.registry import HOST_OPERATORS, MICROSOFT, ML, OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "operator-list.md"
START, END = "<!-- scripts/operator_table.py writes from here -->\n", "<!-- to here -->\n"
CONTROL = {"If", "Loop", "Scan", "SequenceMap"}


def how(domain: str, name: str, schema: onnx.defs.OpSchema | None) -> str:
    compiled, hosted = (domain, name) in OPERATORS, (domain, name) in HOST_OPERATORS
    if not domain and name in CONTROL:
        return "compiled as branches and loops of the plan"
    if hosted and compiled:
        cases = "strings" if domain == ML else "strings, or for sequences and optionals that only a run knows"
        return f"compiled; on the host for {cases}"
    if hosted:
        return "on the host"
    if compiled:
        return "compiled"
    return "compiled from its ONNX function body" if has_function_body(schema) else "not supported"


def table() -> str:
    schemas = {(each.domain, each.name): each for each in onnx.defs.get_all_schemas()}
    rows: dict[tuple[str, str], list[str]] = {}
    for key in sorted({*schemas, *OPERATORS, *HOST_OPERATORS}):
        if key[0] in ("", MICROSOFT, ML) or has_function_body(schemas[key]):
            rows.setdefault((key[0] or "ai.onnx", how(*key, schemas.get(key))), []).append(key[1])
    lines = [f"| {domain} | {way} | {', '.join(names)} |\n" for (domain, way), names in sorted(rows.items())]
    return "".join(["| Domain | How it runs | Operators |\n", "|---|---|---|\n", *lines])


def updated_page() -> str:
    text = PAGE.read_text(encoding="utf-8")
    return text[: text.index(START)] + START + table() + text[text.index(END) :]


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
