"""Every snippet and command of the manual runs as it is written, and its links and options are real."""

import json
import re
import shlex
import shutil
from itertools import dropwhile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import typer

import tilework as tw
from command_line import invoke
from drivers import opencl
from ejecting import edit
from graph_checks import assert_outputs, operations
from language_models import write_folder
from manual import PAGES, ROOT, blocks, commands, run_command, run_python, script_of, text_of
from profiles import counts, samples
from runtime_checks import python
from serving_models import LAYER
from small_models import model_of, sample
from tilework.cli.app import app
from tilework.cli.demo import FILES
from tilework.compiler.selection import CPU_LIBRARY, GPU_LIBRARY
from tilework.core.options import PROCESS_OPERATORS
from tilework.graph import builder, nodes, rewrite
from tilework.graph.block_formats import GGML_FORMATS
from tilework.importer import import_model, registry
from tilework.llm.files.architectures import ARCHITECTURES
from tilework.llm.files.gguf_tokenizer import PRE_TOKENIZERS
from tilework.system import limits

EXPORT = "docs/export.md"  # it needs a C compiler, so tests/export/test_files.py runs it
PAGES_THAT_RUN = {EXPORT, "docs/pytorch.md"}  # that one needs torch, so tests/models/test_pytorch.py runs it
TUTORIAL = "docs/plugins.md"  # its steps build on each other, so one test runs them all in order
COMMANDS = typer.main.get_command(app)
pytestmark = pytest.mark.linux  # several pages sample


def runs(*pages):
    """Marks the test that runs these pages' Python."""
    PAGES_THAT_RUN.update(pages)
    return pytest.mark.parametrize("page", pages)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TILEWORK_DEVICE", raising=False)
    shutil.copy(FILES / "float32.onnx", "model.onnx")
    return tmp_path


@pytest.mark.parametrize("page", PAGES)
def test_no_block_goes_untested(page):
    for block in blocks(page):
        assert block.language in ("python", "sh", "dockerfile", "text") or (page, block.language) in [
            (TUTORIAL, "diff"),
            (EXPORT, "c"),
        ], f"line {block.line}: no test runs this kind"
        assert block.language != "python" or page in PAGES_THAT_RUN, f"line {block.line}: add a test with @runs"
        assert block.language != "text" or not re.search(r"^(\$ )?tilework ", block.text, re.MULTILINE), "mark it as sh"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", text_of(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/.])(?:benchmarks|examples|scripts|src|tests)/[\w/.*]*\w", text_of(page))
    assert [path for path in paths if not any(ROOT.glob(path))] == []


# Python


@runs("README.md", "docs/reference.md")
def test_running_a_model(page):
    (scores,) = run_python(page)["results"].values()
    assert scores.shape[1:] == (10,)


@pytest.fixture
def language_model():
    """A small stand-in, in a folder that has the name of the model on the hub. Many of its tokens end a text."""
    folder = write_folder(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(0, 320, 3)]}))


@pytest.mark.usefixtures("language_model")
@runs("docs/llm.md")
def test_language_models(page):
    found = run_python(page)
    np.testing.assert_array_equal(found["both"][0], found["logits"])
    assert [name for name in [*GGML_FORMATS, *ARCHITECTURES, *PRE_TOKENIZERS] if name not in text_of(page)] == []


@runs("docs/kernels.md")
def test_kernels(page):
    x, out = np.arange(3000, dtype=np.float32), np.zeros(3000, np.float32)
    run_python(page, x=x, y=x, out=out)
    np.testing.assert_array_equal(out, 2 * x)


@runs("docs/operators.md")
def test_custom_operators(page):
    x, model = sample([300]), model_of("y = com.example.Swish<beta = 2.0>(x)", {"x": (np.float32, ["n"])})
    model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
    with mock.patch.dict(PROCESS_OPERATORS):
        run_python(page)
        np.testing.assert_allclose(tw.compile(model).run({"x": x})["y"], x / (1 + np.exp(-2 * x)), 1e-5, 1e-7)


@runs(TUTORIAL)
def test_from_a_profile_to_an_edited_kernel(page, monkeypatch):
    monkeypatch.setattr("tilework.cli.bench.measure.ROUNDS", 1)
    monkeypatch.setattr("tilework.cli.profile.SECONDS", 0.1)
    for block in blocks(page, "sh", "diff"):
        if block.language == "sh":
            run_command(shlex.split(block.text))
        else:
            lines = block.text.splitlines(keepends=True)
            edit(Path("mine.py"), *("".join(x[1:] for x in lines if x[0] != other) for other in "+-"))
    expected = tw.compile("model.onnx").run({"pictures": np.ones((2, 1, 8, 8), np.float32)})
    np.testing.assert_array_equal(run_python(page)["results"]["scores"], expected["scores"])

    binding, verdict = (each.text.splitlines() for each in blocks(page, "text"))
    assert [line for line in binding if "config" not in line and line not in Path("mine.py").read_text()] == []
    edit(Path("mine.py"), "range(window.taps[2])", "range(window.taps[2] - 1)")
    assert set(verdict) <= set(invoke("verify", "model.onnx", "--plugin", "mine.py").stdout.splitlines())


def test_the_manual_has_every_method():
    """Concat has no kernel to bind, and a custom operator's are its author's."""
    kinds = [kind for library in (CPU_LIBRARY, GPU_LIBRARY) for each in library.values() for kind in each]
    assert {kind.method for kind in kinds if f"`{kind.method}`" not in text_of(TUTORIAL)} <= {"concat", "custom"}


@runs("docs/models.md")
def test_the_onnx_backend(page):
    found = run_python(page, model_proto=model_of("y = Relu(x)", {"x": (np.float32, [2])}), x=np.float32([-1, 2]))
    np.testing.assert_array_equal(found["y"], [0, 2])


@runs("docs/precision.md")
def test_precision(page):
    """The examples check their own results."""
    assert {"halved", "coarse", "sums"} <= run_python(page).keys()
    assert [name for name in tw.ops.__all__ if f"`{name}(" not in text_of(page)] == []


@runs("docs/profiling.md")
def test_profiling(page, capsys):
    run_python(page)
    assert set(counts("serving").values()) == {50}
    assert samples("serving", "request") > 0
    assert counts("kernels") == {("halve_1024",): 1}
    assert "request" in capsys.readouterr().out


@pytest.mark.toolchain
@runs("docs/runtime.md")
def test_the_runtime(page):
    opencl.device()
    assert run_python(page)["x"].tolist() == list(range(0, 512, 2))


@runs("docs/onnxruntime.md", "docs/serving.md")
def test_serving(page):
    """Each snippet is a program, since one changes what imports give and another starts processes."""
    onnx.save(LAYER, "model.onnx")
    for block in blocks(page, "python"):
        assert python(script_of([block])).stderr == ""


@runs("CONTRIBUTING.md")
def test_contributing(page):
    x, model = 4 * sample([9]), model_of("a = Neg(x)  b = Neg(a)  y = HardSigmoid(b)", {"x": (np.float32, [9])})
    given = {"operator": registry.operator, "Tensor": builder.Tensor, "Elementwise": nodes.Elementwise}
    given |= {"Outcome": rewrite.Outcome, "Uses": rewrite.Uses, "rule": rewrite.rule}
    with mock.patch.dict(registry.OPERATORS):
        del registry.OPERATORS["", "HardSigmoid"]
        found = run_python(page, **given)
        assert registry.OPERATORS["", "HardSigmoid"].define is found["hard_sigmoid"]
        before = import_model(model)
    after = rewrite.rewrite(before, [found["drop_double_negation"]])
    assert (operations(before).count("neg"), operations(after).count("neg")) == (2, 0)
    assert_outputs(after, {"x": x}, [(x / 5 + 0.5).clip(0, 1)])


def test_the_stated_limits_are_the_real_ones():
    stated = (
        f"{limits.MAX_NESTING} deep",
        f"{limits.MAX_NODES:,}",
        limits.MAX_RANK,
        f"{limits.MAX_TENSOR_BYTES >> 30} GiB",
    )
    assert [each for each in stated if f"| {each} |" not in text_of("docs/serving.md")] == []


# Commands


@pytest.fixture
def named_files(folder, monkeypatch, language_model):
    """Small stand-ins for what the commands name. They time for less long, and OpenVINO is one that refuses."""
    x, ids, w = sample([2, 4]), np.int64([[1, 0]]), sample([4, 4])
    model = model_of("p = MatMul(x, w)  y = Gemm(p, w)", {"x": (np.float32, ["batch", 4])}, w=w)
    model.graph.node[1].name = "/head/Gemm"
    text_inputs = dict.fromkeys(["input_ids", "attention_mask"], (np.int64, [1, 2]))
    bert = model_of("y = Mul(input_ids, attention_mask)", text_inputs)
    for name, each in {"model": model, "resnet": model, "bert": bert}.items():
        onnx.save(each, f"{name}.onnx")
    for name in ("samples", "test_data_set_0", "peers"):
        Path(name).mkdir()
    for name, array in {"photo": x, "samples/0": x, "mask": ids}.items():
        np.save(name, array)
    np.savez("sentence", input_ids=ids, attention_mask=ids)
    onnx.save_tensor(onnx.numpy_helper.from_array(x, "x"), "test_data_set_0/input_0.pb")
    Path("ids.json").write_text("[[1, 0]]")
    Path("script.py").write_text("import sys; assert sys.argv[1:] == ['--its-own-option']")
    Path("peers/openvino.py").write_text("raise RuntimeError('a stand-in')")
    monkeypatch.syspath_prepend(folder / "peers")
    monkeypatch.setattr("tilework.cli.bench.measure.ROUNDS", 1)
    monkeypatch.setattr("tilework.cli.profile.SECONDS", 0.1)


@pytest.mark.usefixtures("named_files")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page not in (TUTORIAL, EXPORT)])
def test_commands(page, monkeypatch):
    """Those of the project's own tools take too long, so only their targets are looked up."""
    if any(words[:2] == ["tilework", "cache"] for words in commands(page)):
        monkeypatch.setenv("TILEWORK_CACHE", "cache")
    for words in commands(page):
        match list(dropwhile(lambda word: re.match(r"[A-Z_]+=", word), words)):
            case ["tilework", *_]:
                run_command(words)
            case ["make", target]:
                assert f"\n{target}:" in text_of("Makefile")
            case ["cp", source, destination]:
                shutil.copy(ROOT / source, destination)
            case [program, *_]:
                assert program in ("pip", "pytest", "python", "source")


def options_of(command):
    inner = [flag for each in getattr(command, "commands", {}).values() for flag in options_of(each)]
    return {flag for each in command.params for flag in each.opts if flag.startswith("--")}.union(inner)


def test_the_manual_has_every_option_and_no_other():
    manual = "\n".join(map(text_of, PAGES))
    assert [flag for flag in options_of(COMMANDS) if not re.search(rf"{flag}\b", manual)] == []
    for name, rest in re.findall(r"`tilework (\w+)([^`]*)`", manual):
        assert set(re.findall(r"--[\w-]+", rest)) <= options_of(COMMANDS.commands[name]), name + rest
