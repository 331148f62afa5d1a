"""Downloads, from a stand-in for the hub's library that copies files from a folder."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

import tilework as tw
from language_models import LLAMA, write_folder, write_gguf
from tilework.llm.files.sources import locate


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `failures` are HTTP statuses by file name. As with a mirror, a missing file is only a 404."""
    cached = tmp_path / "cache" / "models--owner--model"
    state = SimpleNamespace(
        remote=write_folder(tmp_path / "remote"), local=cached / "snapshots/abc", asked=[], failures={}
    )
    state.local.mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")

    def download(repository, file, revision):
        state.asked.append(file)
        if status := state.failures.get(file, 404 * (not (state.remote / file).exists())):
            cause = OSError(f"status {status}")
            cause.response = SimpleNamespace(status_code=status)
            raise errors.LocalEntryNotFoundError("cannot connect") from cause
        return shutil.copy(state.remote / file, state.local)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
    return state


def test_a_model_is_downloaded_once_and_without_its_other_files(hub):
    (hub.remote / "pytorch_model.bin").touch()
    assert locate("owner/model") == hub.local
    assert {each.name for each in hub.local.iterdir()} == {x.name for x in hub.remote.iterdir()} - {"pytorch_model.bin"}
    hub.asked.clear()
    assert (locate("owner/model"), hub.asked) == (hub.local, [])


@pytest.mark.parametrize("file", ["chat_template.jinja", "model.safetensors"])
def test_a_failed_download_is_not_taken_for_a_missing_file(hub, file):
    (hub.remote / "chat_template.jinja").write_text("a template")
    hub.failures[file] = 503
    with pytest.raises(tw.ModelError, match=r"owner/model .* cannot be downloaded: status 503"):
        locate("owner/model")
    hub.failures.clear()
    assert (locate("owner/model") / file).exists()


def test_an_unsupported_model_is_refused_before_its_weights_come(hub):
    (hub.remote / "config.json").write_text(json.dumps(LLAMA | {"model_type": "bert"}))
    with pytest.raises(tw.ModelError, match="'bert' is not supported"):
        locate("owner/model")
    assert hub.asked == ["config.json"]


def test_a_gguf_file_comes_with_its_other_parts(hub):
    write_gguf(hub.remote / "a.gguf", split_max_tensors=8)
    assert locate("owner/model/a-00001-of-00002.gguf") == hub.local / "a-00001-of-00002.gguf"
    assert hub.asked == ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]


def test_a_path_is_never_asked_of_the_hub(hub):
    for source in Path("owner/model"), "./owner/model", "remote/model":
        with pytest.raises(tw.ModelError, match="there is no file or folder"):
            locate(source)
    assert hub.asked == []
