"""The files of an export: how they are named and replaced, the Python loader, the command and the manual's page."""

import runpy
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilework as tw
from command_line import invoke
from export_runner import WARNINGS
from exported import BAD_INPUT, LEVEL, assert_same_bits, compiled_at, export
from fault_cases import build, f32, floats
from manual import blocks, commands, run_command, run_python
from tilework.cli.demo import FILES
from tilework.exporter import sources

pytestmark = pytest.mark.toolchain
FEEDS = {"ids": np.int64([3, 4]), "bias": floats(2, 64)}


def times(factor: float) -> onnx.ModelProto:
    return build("(float[n] x) => (y) { y = Mul(x, w) }", w=f32(factor))


def contents(folder: Path) -> dict[str, bytes]:
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.fixture
def loader(folder):
    return runpy.run_path(str(folder / "model.py"))


def test_the_loader_needs_only_numpy(source, folder):
    script = """import sys, numpy, model
y = model.load().run({"ids": [3, 4], "bias": numpy.ones((2, 64), "f")})["y"]
assert not {"tilework", "llvmlite", "onnx", "ml_dtypes"} & set(sys.modules)
sys.stdout.buffer.write(y.tobytes())"""
    found = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=folder)
    assert found == compiled_at(LEVEL, source).run(FEEDS | {"bias": np.ones((2, 64), "f")})["y"].tobytes()


def test_the_loaders_model(source, loader):
    expected = compiled_at(LEVEL, source).run(FEEDS)
    with loader["load"](threads=2) as model:
        assert model.cpu == LEVEL
        assert model.inputs == (("ids", np.int64, ("n",)), ("bias", np.float32, ("n", 64)))
        other, first = model.share(), model.run(FEEDS | {"bias": np.asfortranarray(FEEDS["bias"])})
        with ThreadPoolExecutor(4) as threads:
            for results in threads.map(lambda each: each.run(FEEDS), [model, other] * 8):
                assert_same_bits(results, expected)
        model.run(FEEDS | {"ids": [0, 0]})
        assert_same_bits(first, expected)
    assert_same_bits(other.run(FEEDS), expected)
    with pytest.raises(loader["Error"], match="closed"):
        model.run(FEEDS)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ([1], "a dict of the inputs"),
        ({"ids": [1, 2]}, r"\['ids', 'bias'\], not \['ids'\]"),
        (FEEDS | {"ids": [0.5, 1]}, "'ids' is float64, but the model takes int64"),
        (FEEDS | {"bias": np.zeros((2, 64))}, "'bias' is float64"),
        (FEEDS | {"bias": FEEDS["bias"].astype(">f4")}, "'bias' is >f4"),
        (FEEDS | {"ids": [10, 1]}, "index 10 is out of range"),
    ],
)
def test_the_loader_refuses_wrong_feeds(loader, feeds, message):
    with pytest.raises(loader["Error"], match=message) as raised:
        loader["load"](1).run(feeds)
    assert raised.value.code == BAD_INPUT


@pytest.mark.parametrize("threads", [-1, 2**32, None, 1.5, "model.weights"])
def test_the_loader_refuses_a_wrong_number_of_threads(loader, threads):
    for make in (loader["load"], loader["load"](1).share):
        with pytest.raises(loader["Error"], match="threads must be"):
            make(threads)


@pytest.mark.parametrize("variable", ["CC", "AR"])
def test_a_malformed_command_in_the_environment_is_named(tmp_path, monkeypatch, variable):
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setenv(variable, 'tool "unclosed')
    with pytest.raises(tw.CompileError, match=rf"\${variable} is not a command.*no closing quotation"):
        export(times(2), tmp_path)


def test_an_export_is_replaced_only_by_a_complete_one(tmp_path, monkeypatch):
    old = export(times(2), tmp_path)["load"]()
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("CC", "cc -Wl,--no-such-option")
        with pytest.raises(tw.CompileError, match="no-such-option"):
            export(times(3), tmp_path)
        with pytest.raises(tw.CompileError):
            export(times(3), tmp_path / "a" / "b")
    with monkeypatch.context() as patch:
        patch.setattr(sources, "loader", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            export(times(3), tmp_path)
    assert contents(tmp_path) == before
    (tmp_path / "model.weights").write_bytes(b"damaged")
    export(times(2), tmp_path)
    assert contents(tmp_path) == before  # an export is reproducible, too
    new = export(times(3), tmp_path)["load"]()
    assert [each.run({"x": [1.0]})["y"].item() for each in (old, new)] == [2, 3]


@pytest.mark.parametrize("file", ["model.py", "model.h", "example.c", "libmodel.so", "model.weights"])
def test_a_file_of_the_users_is_never_replaced(file, tmp_path):
    (tmp_path / file).write_text("mine")
    with pytest.raises(tw.InputError, match=f"{file} exists, and no export has written it"):
        export(times(2), tmp_path)
    assert contents(tmp_path) == {file: b"mine"}
    with pytest.raises(tw.InputError, match="is not a folder"):
        export(times(2), tmp_path / file / "inner")


def test_an_edited_example_is_never_replaced(folder, tmp_path):
    example = shutil.copytree(folder, tmp_path / "copy") / "example.c"
    written = example.read_bytes()
    for edited in (written.replace(b"calloc", b"malloc"), written + b"int mine;"):
        example.write_bytes(edited)
        with pytest.raises(tw.InputError, match=r"example\.c has been edited"):
            export(times(2), example.parent)
        assert example.read_bytes() == edited
    example.write_bytes(written.replace(b"\n", b"\r\n"))
    assert export(times(2), example.parent)["load"]().run({"x": [1.0]})["y"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "a name must be") for name in ("", "1st", "a-b", "../x", "é", "a\n", 5)),
        *(({"cpu": cpu}, "CPU levels must be some of") for cpu in ("avx3", [], 2)),
        ({"cpu": ["avx2", "neon"]}, "both aarch64 and x86_64"),
        ({"samples": {"x": [1.0]}}, "samples must be a list"),
        ({"samples": [{"z": [1.0]}]}, "sample 0: the model has no input 'z'"),
    ],
)
def test_wrong_arguments(options, message, tmp_path):
    with pytest.raises(tw.InputError, match=message):
        export(times(2), tmp_path / "new", **options)
    assert contents(tmp_path) == {}


def test_the_command_takes_samples_and_names_the_library_after_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build("(float[n] x, float[k] e) => (y) { y = Add(x, e) }"), "2 sums-v1.onnx")
    Path("samples").mkdir()
    np.savez("samples/0", x=floats(1), e=floats(3))
    result = invoke(
        "export", "2 sums-v1.onnx", "out", "--cpu", LEVEL, "--samples", "samples", "--dim", "n=3", "--dim", "k=1"
    )
    assert result.exit_code == 0, result.output
    assert "meet these conditions, and for some others" in result.output
    name = "model_2_sums_v1"
    files = {f"{name}.h", f"lib{name}.so", f"lib{name}.a", f"{name}.weights", f"{name}.py", "example.c"}
    assert set(contents(Path("out"))) == files
    model = runpy.run_path(f"out/{name}.py")["load"]()
    for x, e in [(floats(1), floats(5)), (floats(5), floats(1))]:
        assert_same_bits(model.run({"x": x, "e": e}), [x + e])


def test_the_manuals_page(tmp_path, monkeypatch):
    page = "docs/export.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "out")
    monkeypatch.setattr("tilework.exporter.library._DEFAULT_LEVELS", dict.fromkeys(["x86_64", "aarch64"], (LEVEL,)))
    shutil.copy(FILES / "int8.onnx", "model.onnx")
    ((_, _, text),) = blocks(page, "c")
    Path("main.c").write_text(text)
    for words in commands(page):
        if words[0] == "tilework":
            run_command(words)
        elif words[0] in ("cc", "./main"):
            printed = subprocess.check_output(shlex.join(words + WARNINGS * (words[0] == "cc")), shell=True, text=True)
    found = run_python(page)
    sys.modules.pop("digits")
    expected = compiled_at(LEVEL, "model.onnx").run({"pictures": np.zeros((1, 1, 8, 8), np.float32)})
    assert_same_bits(found["results"], expected)
    assert float(printed) == pytest.approx(next(iter(expected.values())).flat[0], rel=1e-5)
