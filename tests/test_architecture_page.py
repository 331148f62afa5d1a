"""docs/architecture.md quotes what the compiler really dumps, and names files that exist."""

import re
from dataclasses import replace

import compiler_stages
from manual import ROOT, text_of
from tilework.backends.cpu import backend
from tilework.backends.cpu.targets import level_target

PAGE = text_of("docs/architecture.md")


def _plain(line: str, is_code: bool) -> str:
    """A line without its spacing. In generated code, also without registers' numbers and places in the source."""
    if is_code:
        line = re.sub(r"  # .*|, !dbg .*|-?\d*\(%r.*?\)", "", re.sub(r"(%[a-z]*)\d+", r"\1", line))
    return " ".join(line.split())


def test_the_quoted_stages_are_the_real_ones(tmp_path, monkeypatch):
    """Nothing is run, so any processor can compile for AVX2."""
    chosen = backend.CpuBackend(replace(level_target("avx2"), l1_bytes=32 << 10, l2_bytes=1 << 20))
    monkeypatch.setattr(backend, "open_backend", lambda: chosen)
    monkeypatch.setattr("tilework.api.blocks.BlockProvider._loaded", lambda *_: None)
    monkeypatch.setattr("tilework.api.plans.BlockExecutable", lambda *_: _Unloaded())
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu")
    monkeypatch.setenv("TILEWORK_DUMP", "")
    compiler_stages.main(tmp_path)
    quotes = re.findall(r"<!-- (\S+) -->\n```text\n(.*?)```", PAGE, re.DOTALL)
    assert len(quotes) == PAGE.count("```text") - 1  # all but the diagram
    for name, quote in quotes:
        (path,) = tmp_path.glob(name)
        is_code = path.suffix != ".txt"
        dumped = iter([_plain(line, is_code) for line in path.read_text().splitlines()])
        for line in quote.splitlines():
            assert line.strip() == "..." or _plain(line, is_code) in dumped, f"{name} lacks {line!r}, in this order"


class _Unloaded:
    inputs = outputs = ()


def test_the_files_that_it_names_exist():
    named = set(re.findall(r"`([\w/]+\.(?:py|ll)|[\w/]+/)`", PAGE))
    assert len(named) > 40
    assert [name for name in named if not (ROOT / "src/tilework" / name).exists() and not (ROOT / name).exists()] == []
