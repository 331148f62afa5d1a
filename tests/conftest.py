import os
from collections.abc import Iterator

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
