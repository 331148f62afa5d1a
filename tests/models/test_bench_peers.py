"""`tilework bench` beside the real OpenVINO, which only these tests have."""

import json

from typer.testing import CliRunner

from tilework.cli.app import app
from tilework.cli.demo import FILES


def test_every_engine_serves_concurrent_clients_with_the_same_result(monkeypatch):
    monkeypatch.setattr("tilework.cli.bench.ROUNDS", 1)
    arguments = ["bench", str(FILES / "float32.onnx"), "--concurrency=2", "--against=onnxruntime,openvino", "--json"]
    report = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert report["failures"] == {}
    assert max(report["engines"][peer]["distance"] for peer in ("onnxruntime", "openvino")) < 1e-5
