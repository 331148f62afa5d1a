import os
import signal
from collections.abc import Iterator
from unittest import mock

import pytest
from hypothesis import settings

import toolchains

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
toolchains.configure()

# The same examples on every run. There is no deadline because an example may have to compile a kernel.
settings.register_profile("tilework", derandomize=True, deadline=None, database=None)
settings.load_profile("tilework")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWORK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def takes_ctrl_c() -> None:
    """A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would then never get it."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def operators_of_its_own():
    """What a test defines with `tilework.operator` ends with it."""
    with mock.patch.dict("tilework.core.options.PROCESS_OPERATORS"):
        yield
