import pytest

from tilework.engine import assembly


@pytest.fixture
def planned(monkeypatch, tmp_path) -> list:
    """Every step that is planned during the test."""
    found, fuse = [], assembly.fuse

    def watched(*arguments):
        steps, *rest = fuse(*arguments)
        found.extend(steps)
        return steps, *rest

    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))  # a cached plan would not be planned
    monkeypatch.setattr(assembly, "fuse", watched)
    return found
