from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from tilework import InputError
from tilework.cli.tensors.feeds import InputRequest
from tilework.executor.signature import TensorInfo

A, B = np.array([1, 2], np.float32), np.array([3, 4], np.int64)


def info(name, dtype, *shape):
    return TensorInfo(name, np.dtype(dtype), shape)


ONE = [info("a", "float32", 2)]
TWO = [*ONE, info("b", "int64", 2)]
TEXT = [
    info(name, "int64", "batch_size", "sequence_length")
    for name in ("input_ids", "attention_mask", "token_type_ids", "position_ids")
]


@pytest.fixture(autouse=True)
def files(folder):
    np.save("a.npy", A)
    np.save("lr=0.1.npy", A)
    np.savez("anonymous.npz", A)
    np.savez("both.npz", b=B, a=A)
    np.savez("nothing.npz")
    Path("b.json").write_text("[3, 4]")
    Path("half.json").write_text("[3, 0.5]")
    Path("both.json").write_text('{"a": [1, 2], "b": [3, 4]}')
    Path("input_1.pb").write_bytes(numpy_helper.from_array(B, "b").SerializeToString())


@pytest.mark.parametrize("argument", ["a.npy", "a=a.npy", "lr=0.1.npy", "a=lr=0.1.npy", "anonymous.npz", "a=both.npz"])
def test_ways_to_give_one_input(argument):
    np.testing.assert_equal(InputRequest.parse([argument]).feeds(ONE), {"a": A})


@pytest.mark.parametrize("arguments", ["both.npz", "both.json", "b=b.json a=a.npy", "a=both.json input_1.pb"])
def test_ways_to_give_two_inputs(arguments):
    feeds = InputRequest.parse(arguments.split()).feeds(TWO)
    np.testing.assert_array_equal(feeds["a"], A, strict=True)
    np.testing.assert_array_equal(feeds["b"], B, strict=True)


def test_a_name_may_hold_an_equals_sign_and_a_path_a_tilde(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    np.testing.assert_equal(InputRequest.parse(["k=1=~/a.npy"]).feeds([info("k=1", "float32", 2)]), {"k=1": A})


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("a=absent.npy", "no input file 'absent.npy'"),
        ("a.npy", "takes 'a', 'b', and a.npy does not say which"),
        ("a=a.npy", "no file was given for 'b'"),
        ("c=a.npy", "no input 'c'.*it takes 'a', 'b'"),
        ("c=both.npz", "no tensor named 'c'; it holds 'b', 'a'"),
        ("both.npz a=a.npy", "'a' is given twice"),
        ("nothing.npz", "holds no tensors"),
        ("a=a.npy b=half.json", r"input 'b' in half.json: 0.5 at \[1\] does not fit int64"),
    ],
)
def test_a_mismatch_is_explained(arguments, reason):
    with pytest.raises(InputError, match=reason):
        InputRequest.parse(arguments.split()).feeds(TWO)


def test_made_up_text_is_a_plausible_sentence(capsys):
    feeds = InputRequest.parse([], ["batch_size=2"]).feeds(TEXT)
    assert {(array.shape, array.dtype.name) for array in feeds.values()} == {((2, 128), "int64")}
    assert 0 <= feeds["input_ids"].min() < feeds["input_ids"].max() < 100
    assert feeds["attention_mask"].all()
    assert not feeds["token_type_ids"].any()
    np.testing.assert_array_equal(feeds["position_ids"][1], np.arange(128))
    assert "made up (seed 0, batch_size=2, sequence_length=128)" in capsys.readouterr().err


def test_made_up_inputs_have_the_declared_types_and_follow_the_seed():
    inputs = [info("image", "uint8", "N", "channels", "height", "W"), info("gain", "float16"), info("on", "bool", 0)]
    first, again, other = (InputRequest.parse([], seed=seed).feeds(inputs) for seed in (1, 1, 2))
    described = [(array.dtype.name, array.shape) for array in first.values()]
    assert described == [("uint8", (1, 3, 224, 32)), ("float16", ()), ("bool", (0,))]
    np.testing.assert_equal(first, again)
    assert first["gain"] != other["gain"]


@pytest.mark.parametrize(
    ("dimensions", "reason"),
    [
        ("batch=2", "they are 'batch_size', 'sequence_length'"),
        ("batch_size", "as in batch=4"),
        ("batch_size=-1", "as in batch=4"),
        ("batch_size=99999999999", "as in batch=4"),
        ("batch_size=2000000000 sequence_length=2000000000", "too large"),
    ],
)
def test_a_bad_dimension_is_explained(dimensions, reason):
    with pytest.raises(InputError, match=reason):
        InputRequest.parse([], dimensions.split()).feeds(TEXT)


def test_dim_is_not_silently_ignored_beside_files():
    with pytest.raises(InputError, match="cannot be used with input files"):
        InputRequest.parse(["a.npy"], ["batch=2"])
