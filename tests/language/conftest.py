"""These tests only launch kernels, so they run on whichever device TILEWORK_DEVICE names."""

import pytest


@pytest.fixture(params=["compiled", "interpreted"])
def both_ways(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TILEWORK_INTERPRET", str(int(request.param == "interpreted")))
