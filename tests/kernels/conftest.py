import pytest

from tilework.compiler import pipeline


@pytest.fixture
def planned(monkeypatch, tmp_path) -> list:
    """Every launch that is compiled during the test."""
    found, generate_code = [], pipeline.generate_code

    def watched(launches, *arguments):
        found.extend(launches)
        return generate_code(launches, *arguments)

    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))  # a cached plan would not be compiled
    monkeypatch.setattr(pipeline, "generate_code", watched)
    return found
