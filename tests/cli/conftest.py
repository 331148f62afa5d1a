from pathlib import Path

import onnx
import pytest

from command_line import invoke

MODELS = {
    "relu.onnx": "relu (float[batch, 3] x) => (float[batch, 3] y) { y = Relu(x) }",
    "pair.onnx": """pair (float[batch, 3] a, float[batch, 3] b) => (float[batch, 3] sum, float[batch, 3] difference) {
        sum = Add(a, b)
        difference = Sub(a, b)
    }""",
    "embed.onnx": """embed (int64[batch, sequence] input_ids) => (float[batch, sequence] y)
        <float[100] table = {TABLE}> { y = Gather(table, input_ids) }""".replace("TABLE", str(list(range(100)))[1:-1]),
    "kinds.onnx": """kinds (float[2, 3] x, optional(float[1]) o) => (seq(float[2, 3]) both, string[1] word, bool has) {
        both = SequenceConstruct(x, x)
        word = Constant<value = string[1] {"one"}>()
        has = OptionalHasElement(o)
    }""",
    "strange.onnx": "strange (float[3] x) => (float[3] y) { t = example.Frobnicate(x)\n y = example.Twiddle(t) }",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in its own folder, which holds the models above."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TILEWORK_DEVICE", raising=False)
    for name, text in MODELS.items():
        opsets = '"" : 17, "example" : 1' if "example." in text else '"" : 17'
        onnx.save(onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]> {text}"), Path(name))
    return tmp_path


@pytest.fixture
def succeeds():
    """Runs the command, checks that it ends well, and gives its result."""

    def run(*arguments):
        result = invoke(*arguments)
        assert result.exit_code == 0, result.output
        return result

    return run


@pytest.fixture
def fails():
    """Runs the command, checks that it ends with a message and status 2, and gives the message."""

    def run(*arguments):
        result = invoke(*arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        return result.stderr

    return run
