"""The commands on a model that takes a map, walks a tree, and gives strings and a list of dicts."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilework as tw
from ml_models import Branch, listed, model_of, node


@pytest.fixture(autouse=True)
def classifier(folder):
    labels = {"classlabels_strings": ["no", "yes"]}
    tree = listed([Branch(1, "LEQ", 2.0, False, {0: 0.25}, {0: 0.75})], "class")
    nodes = [
        node("DictVectorizer", "x", "row", string_vocabulary=["height", "age"]),
        node("TreeEnsembleClassifier", "row", "label scores", **labels, **tree),
        node("ZipMap", "scores", "p", **labels),
    ]
    kind = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model = model_of(nodes, x=kind)
    model.graph.output[-1].type.CopyFrom(helper.make_sequence_type_proto(kind))
    onnx.save(model, "tree.onnx")
    Path("x.json").write_text('{"x.age": 3, "x.height": 1.5}')


def test_run_reads_a_map_and_saves_one_array_for_each_key(succeeds):
    succeeds("run", "tree.onnx", "x.json", "--save", "y.json")
    found = json.loads(Path("y.json").read_text())
    assert (found["row"], found["label"], found["p.no"], found["p.yes"]) == ([[1.5, 3]], ["yes"], [0.25], [0.75])


def test_inspect_and_verify(succeeds):
    report = succeeds("inspect", "tree.onnx", "x.json").stdout
    assert "x: map of float32" in report
    assert "p: sequence of maps of float32" in report
    assert "cpu.trees" in report
    succeeds("verify", "tree.onnx", "x.json")


@pytest.mark.parametrize(("given", "row"), [({"age": 7.0}, [[0, 7]]), ({}, [[0, 0]])])
def test_a_recorded_map_can_be_run_again(given, row, succeeds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TILEWORK_RECORD", "recorded")
        tw.compile("tree.onnx").run({"x": given})
    (request,) = Path("recorded").glob("*/requests/0.npz")
    succeeds("run", "tree.onnx", request, "--save", "y.npz")
    assert np.load("y.npz")["row"].tolist() == row
