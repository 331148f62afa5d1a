import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in its own folder, and on the CPU unless it names a device."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TILEWORK_DEVICE", raising=False)
    return tmp_path
