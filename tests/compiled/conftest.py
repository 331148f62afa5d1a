import pytest

from tilework.runtime.backend import find_backend


@pytest.fixture
def forbid_compiling(monkeypatch):
    """Once this has been called, making a plan fails the test."""

    def forbid():
        monkeypatch.setattr(type(find_backend(None)), "compile_all", lambda *_: pytest.fail("something was compiled"))

    return forbid
