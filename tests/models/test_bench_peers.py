"""`tilework bench` beside the real OpenVINO, which only these tests have."""

import json

from command_line import invoke
from tilework.cli.demo import FILES


def test_every_engine_serves_concurrent_clients_with_the_same_result(monkeypatch):
    monkeypatch.setattr("tilework.cli.bench.measure.ROUNDS", 1)
    arguments = ["bench", str(FILES / "float32.onnx"), "--concurrency=2", "--against=onnxruntime,openvino", "--json"]
    report = json.loads(invoke(*arguments).stdout)
    assert report["failures"] == {}
    assert max(report["engines"][peer]["distance"] for peer in ("onnxruntime", "openvino")) < 1e-5
