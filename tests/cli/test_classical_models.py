"""The commands on a model that takes a map, walks a tree, and gives strings and a list of dicts."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilework as tw
from ml_models import Branch, listed, model_of, node
from tilework.cli.tensors.feeds import InputRequest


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


@pytest.mark.parametrize(("given", "row"), [({"age": 3, "height": 1.5}, [[1.5, 3]]), ({}, [[0, 0]])])
def test_a_map_may_be_a_json_object(given, row, succeeds):
    Path("x.json").write_text(json.dumps({"x": given}))
    succeeds("run", "tree.onnx", "x.json", "--save", "y.npz")
    assert np.load("y.npz")["row"].tolist() == row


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


def save_vectorizer(key_type, **vocabulary):
    kind = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    onnx.save(model_of(node("DictVectorizer", **vocabulary), x=kind), "keys.onnx")


@pytest.mark.parametrize(
    ("key_type", "vocabulary", "row"),
    [
        (TensorProto.STRING, {"string_vocabulary": ["7", "007", "-2"]}, [0, 1, 2]),
        (TensorProto.INT64, {"int64_vocabulary": [7, 0, -2]}, [1, 0, 2]),
    ],
)
def test_keys_of_digits_have_the_type_that_the_model_declares(key_type, vocabulary, row, succeeds):
    save_vectorizer(key_type, **vocabulary)
    Path("x.json").write_text('{"x.007": 1, "x.-2": 2}')
    succeeds("run", "keys.onnx", "x.json", "--save", "y.npy")
    assert np.load("y.npy").tolist() == [row]
    (declared,) = json.loads(succeeds("inspect", "keys.onnx", "x.json", "--json").stdout)["inputs"]
    assert declared["key_dtype"] == TensorProto.DataType.Name(key_type).lower()


@pytest.mark.parametrize(("other", "message"), [("07", "the key 7 of input 'x' more than once"), ("a", "the key 'a'")])
def test_integer_keys_must_be_distinct_integers(other, message):
    save_vectorizer(TensorProto.INT64, int64_vocabulary=[7])
    Path("x.json").write_text(json.dumps({"x.7": 1, f"x.{other}": 2}))
    with pytest.raises(tw.InputError, match=message):
        InputRequest.parse(["x.json"]).feeds(tw.compile("keys.onnx").inputs)
