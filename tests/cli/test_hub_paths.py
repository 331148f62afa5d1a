"""hf://OWNER/NAME/FILE, from a stand-in for the hub's library that copies files from a folder."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub.errors import EntryNotFoundError

import tilework as tw
import tilework.compat.onnxruntime as ort
from language_models import write_folder
from small_models import assert_matches, model_of, sample
from tilework.llm.files.sources import is_language_model, locate

NAME = "hf://owner/model/onnx/net.onnx"
X, W = sample([2, 32]), sample([32, 32], seed=1)


@pytest.fixture(autouse=True)
def hub(folder, monkeypatch):
    """The branch `main` is the commit `abc`. It keeps the cache's layout, and notes each file that is asked for."""
    state = SimpleNamespace(remote=folder / "remote", asked=[])
    cache = folder / "hub" / "models--owner--model"

    def download(repository, file, revision):
        state.asked.append((file, revision))
        if repository != "owner/model" or not (state.remote / file).exists():
            raise EntryNotFoundError("404 Not Found")
        for each in (cache / "refs", (path := cache / "snapshots" / (revision or "abc") / file).parent):
            each.mkdir(parents=True, exist_ok=True)
        (cache / "refs" / "main").write_text("abc")
        return shutil.copy(state.remote / file, path)

    (state.remote / "onnx").mkdir(parents=True)
    model = model_of("y = MatMul(x, w)", {"x": (np.float32, ["n", 32])}, w=W)
    onnx.save(model, state.remote / "onnx/net.onnx", save_as_external_data=True, location="net.data")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    return state


def test_a_model_comes_once_with_the_data_of_its_own_commit(hub):
    assert_matches(tw.compile(NAME).run({"x": X})["y"], X @ W)
    assert_matches(ort.InferenceSession(Path(NAME)).run(None, {"x": X})[0], X @ W)
    assert any(each.data_type == onnx.TensorProto.INT8 for each in tw.quantize(NAME).graph.initializer)
    assert hub.asked == [("onnx/net.onnx", None), ("onnx/net.data", "abc")]


def test_a_revision(hub):
    for _ in range(2):
        tw.compile("hf://owner/model@def/onnx/net.onnx")
    assert hub.asked == [("onnx/net.onnx", "def"), ("onnx/net.data", "def")]


def test_a_download_that_failed_halfway_is_taken_up_again(hub):
    (hub.remote / "onnx/net.data").rename("aside")
    with pytest.raises(tw.ModelError, match=f"cannot download net.data, the external data of {NAME}: 404"):
        tw.compile(NAME)
    Path("aside").rename(hub.remote / "onnx/net.data")
    assert_matches(tw.compile(NAME).run({"x": X})["y"], X @ W)


def test_data_outside_the_folder_is_never_fetched(hub):
    model = onnx.load(hub.remote / "onnx/net.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../other.data"
    (hub.remote / "onnx/net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tw.ModelError, match="outside the model's folder"):
        tw.compile(NAME)
    assert hub.asked == [("onnx/net.onnx", None)]


@pytest.mark.parametrize("name", ["hf://owner", "hf://owner/model", "hf://owner/model/", "hf://owner/model/../x.onnx"])
def test_a_name_with_no_file_is_refused(hub, name):
    with pytest.raises(tw.InputError, match="hf://OWNER/NAME/FILE"):
        tw.compile(name)
    assert hub.asked == []


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setattr("tilework.api.hub_paths.find_spec", lambda _: None)
    with pytest.raises(tw.TileworkError, match=r"pip install 'tilework\[hub\]'"):
        tw.compile(NAME)


def test_commands(succeeds, fails, monkeypatch):
    monkeypatch.setattr("tilework.cli.bench.measure.ROUNDS", 1)
    np.save("x", X)
    succeeds("run", NAME, "x.npy", "--save", "y.npy")
    assert_matches(np.load("y.npy"), X @ W)
    for command in (["verify"], ["bench"], ["profile", "--runs", "1", "--mode", ""], ["quantize"]):
        succeeds(*command, NAME)
    assert {"net-int8.onnx", "net.hatchet"} <= {each.name for each in Path().iterdir()}
    assert "cannot download hf://owner/model/absent.onnx: 404" in fails("inspect", "hf://owner/model/absent.onnx")


def test_language_models_take_the_prefix_too(hub):
    write_folder(hub.remote)
    assert (locate("hf://owner/model") / "config.json").is_file()
    assert [is_language_model(each) for each in ("hf://owner/model", "hf://owner/model/a.gguf", NAME)] == [1, 1, 0]
