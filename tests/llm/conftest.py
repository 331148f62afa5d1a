import pytest

from language_models import write_gguf


@pytest.fixture(scope="session")
def small_gguf(tmp_path_factory):
    """One file for every test that runs a model, so that it is compiled once."""
    return write_gguf(tmp_path_factory.mktemp("llm") / "small.gguf", matrix_type="Q8_0")
