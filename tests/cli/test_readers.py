import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import TensorProto, numpy_helper

from tilework import InputError
from tilework.cli.tensors.json_tensors import JsonTensor, parse_json, to_json
from tilework.cli.tensors.readers import UNNAMED, read_tensors
from tilework.cli.tensors.writers import save_outputs
from tilework.core import dtypes

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f4")], ids=["plain", "fortran", "big-endian"])
def test_npy_gives_native_values(stored):
    np.save("x.npy", stored)
    np.testing.assert_array_equal(read_tensors(Path("x.npy").rename("X.NPY"))[UNNAMED], X, strict=True)


def test_pb_keeps_its_name():
    Path("x.pb").write_bytes(numpy_helper.from_array(X, "pixels").SerializeToString())
    np.testing.assert_array_equal(read_tensors(Path("x.pb"))["pixels"], X, strict=True)


def test_pb_cannot_point_to_another_file():
    tensor = TensorProto(data_type=TensorProto.UINT8, dims=[4], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="relu.onnx")
    Path("x.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(InputError, match="in another file"):
        read_tensors(Path("x.pb"))


@pytest.mark.parametrize(("save", "file"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_pickles_are_never_loaded(save, file):
    class LeavesATrace:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    save(file, np.array([LeavesATrace()]))
    with pytest.raises(InputError, match="pickled"):
        read_tensors(Path(file))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("file", ["x.npy", "x.npz", "x.json", "x.pb"])
def test_a_file_cut_short_anywhere_is_refused_by_name(file):
    path = Path(file)
    if path.suffix == ".pb":
        path.write_bytes(numpy_helper.from_array(X).SerializeToString())
    else:
        save_outputs(path, {"x": X})
    whole = path.read_bytes().rstrip(b"\n")
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"cannot read {file}: ."):
            read_tensors(path)


@pytest.mark.parametrize(
    ("file", "data", "reason"),
    [
        ("x.csv", b"1,2,3", r"\.npy, \.npz, \.json, \.pb"),
        ("x.npy", b"1,2,3", "not in NumPy's format"),
        ("x.pb", b"1,2,3", "not an ONNX TensorProto"),
        ("x.json", b"[1,\n2 3]", "line 2, column 3"),
        ("x.json", b'{"x": 1, "x": 2}', "'x' more than once"),
        ("x.json", b"[1e999]", "1e999 does not fit"),
        ("x.json", b'{"\xe9": 1}', "not UTF-8"),
        ("x.json", b"", "empty"),
    ],
)
def test_a_bad_file_gives_its_reason(file, data, reason):
    Path(file).write_bytes(data)
    with pytest.raises(InputError, match=reason):
        read_tensors(Path(file))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_json_as_windows_saves_it(encoding, newline):
    text = json.dumps({"größe": X.tolist()}, indent=1, ensure_ascii=False)
    Path("x.json").write_text(text, encoding, newline=newline)
    np.testing.assert_array_equal(read_tensors(Path("x.json"))["größe"].to_array(X.dtype), X, strict=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[1.0, 2e2, true]", np.array([1, 200, 1], np.uint8)),
        ("[9223372036854775807, 1.0]", np.array([2**63 - 1, 1], np.int64)),
        ("[true, 0]", np.array([True, False])),
        ('[NaN, "-Infinity", 3.4028235e38]', np.array([np.nan, -np.inf, np.finfo(np.float32).max], np.float32)),
        ("7", np.array(7, np.float16)),
        ("[[], []]", np.zeros((2, 0), np.int32)),
        ('["-Infinity", 0.1]', np.array([-np.inf, 0.1], ml_dtypes.float8_e5m2)),
        ("[-8, 7]", np.array([-8, 7], ml_dtypes.int4)),
    ],
)
def test_json_numbers_take_the_type_of_the_input(text, expected):
    array = JsonTensor(parse_json(text.encode())).to_array(expected.dtype)
    np.testing.assert_array_equal(array, expected, strict=True)


@pytest.mark.parametrize(
    ("text", "dtype", "reason"),
    [
        ("[[1, 2], [3, 1.5]]", "int64", r"1\.5 at \[1, 1\] does not fit int64"),
        ("[256]", "uint8", "256 at"),
        ("[-1]", "uint64", "-1 at"),
        ("[9223372036854775808]", "int64", "does not fit"),
        ("[9007199254740993.0]", "int64", "does not fit"),
        ("[NaN]", "int32", "does not fit"),
        ("[2]", "bool", "does not fit"),
        ("[1e39]", "float32", "does not fit"),
        ("[65520]", "float16", "does not fit"),
        ("[1, 500]", "float8_e4m3fn", r"500.0 at \[1\] does not fit"),
        ('["Infinity"]', "float8_e4m3fn", "inf at .* does not fit"),
        ('"NaN"', "float4_e2m1fn", "nan does not fit"),
        ("[8]", "int4", "8 at"),
        ("[null]", "float32", "null at"),
        ('["1"]', "float32", '"1" at .* is not a number'),
        ("[1, [2]]", "float32", r"\[2\] at \[1\]"),
        ("[[1, 2], [3]]", "float32", r"first row has 2 items, but the one at \[1\] has 1"),
    ],
)
def test_json_that_does_not_fit_is_refused(text, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        JsonTensor(parse_json(text.encode())).to_array(np.dtype(dtype))


@given(arrays.arrays(st.sampled_from(dtypes.SUPPORTED), arrays.array_shapes(min_dims=0, max_side=3)))
def test_strict_json_carries_any_array_exactly(array):
    text = json.dumps(to_json(array), allow_nan=False)
    np.testing.assert_array_equal(JsonTensor(parse_json(text.encode())).to_array(array.dtype), array, strict=True)


def test_npz_takes_any_output_name():
    outputs = {"file": X, "allow_pickle": X + 1, "/encoder/Add:0": X + 2}
    save_outputs(Path("y.npz"), outputs)
    with np.load("y.npz") as saved:
        np.testing.assert_equal(dict(saved), outputs)
    np.testing.assert_equal(read_tensors(Path("y.npz")), outputs)
