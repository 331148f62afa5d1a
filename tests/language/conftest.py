"""These tests only launch kernels, so they run on whichever device TILEWORK_DEVICE names."""

import os

import pytest

# The interpreter is the same on every device, so a run on a GPU does not repeat it.
WAYS = ["compiled", "interpreted"] if os.environ.get("TILEWORK_DEVICE", "cpu") == "cpu" else ["compiled"]


@pytest.fixture(params=WAYS)
def both_ways(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TILEWORK_INTERPRET", str(int(request.param == "interpreted")))
