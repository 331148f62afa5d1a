"""A file's large initializers are read straight into arrays, and come out as protobuf and onnx would give them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilework as tw
from small_models import model_of, sample
from tilework.core.errors import ModelError
from tilework.importer import import_model
from tilework.importer.loading import ModelFile

SHAPE = [300, 512]


def adding() -> onnx.ModelProto:
    return model_of("y = Add(x, w)", {"x": (np.float32, SHAPE)}, w=sample(SHAPE))


def test_every_tensor_is_as_onnx_reads_it(tmp_path):
    model, values = adding(), (sample(SHAPE, seed=1) * 3).clip(-7, 7)
    types = np.float16, np.int8, np.int64, np.bool_, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4
    tensors = model.graph.initializer
    tensors.extend(numpy_helper.from_array(values.astype(each), np.dtype(each).name) for each in types)
    tensors.append(helper.make_tensor("listed", TensorProto.FLOAT, SHAPE, values.ravel()))
    tensors.append(numpy_helper.from_array(values[:2], "small"))
    tensors[0].doc_string = "a field after the data"
    # Protobuf merges a second graph into the first, and keeps fields that it does not know.
    more = onnx.ModelProto(graph=onnx.GraphProto(initializer=[numpy_helper.from_array(-values, "more")]))
    unknown = b"\xf8\x07\x81\x01" + b"\xfd\x07abcd" + b"\xf9\x07abcdefgh"
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString() + unknown + more.SerializeToString())

    file, whole = ModelFile(path, complete=False), onnx.load(path)
    for ours, theirs in zip(file.model.graph.initializer, whole.graph.initializer, strict=True):
        found, expected = file.array(ours), numpy_helper.to_array(theirs)
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
        assert (ours.name, ours.doc_string) == (theirs.name, theirs.doc_string)
        assert (ours == theirs) == (ours.name in ("int4", "listed", "small"))
    assert not file.external.files
    for each in file.model, whole:
        each.graph.ClearField("initializer")
    assert file.model == whole


def test_damage_is_reported_as_for_a_small_model(tmp_path):
    model, path = adding(), tmp_path / "model.onnx"
    content = model.SerializeToString()
    for length in 1, 40, len(content) // 2, len(content) - 1:
        path.write_bytes(content[:length])
        with pytest.raises(ModelError, match="is not an ONNX model"):
            import_model(path)
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-4]
    onnx.save(model, path)
    with pytest.raises(ModelError, match="cannot read the tensor 'w'"):
        import_model(path)


def test_a_mark_in_the_file_does_not_select_another_tensors_data(tmp_path):
    onnx.save(adding(), path := tmp_path / "model.onnx")
    (marked,) = ModelFile(path, complete=False).model.graph.initializer
    x, w, e = (sample(SHAPE, seed=seed) for seed in range(3))
    model = model_of("t = Add(x, w) y = Mul(t, e)", {"x": (np.float32, SHAPE)}, w=w)
    marked.name = "e"
    marked.external_data.add(key="location", value="e.bin")
    model.graph.initializer.append(marked)
    e.tofile(tmp_path / "e.bin")
    path.write_bytes(model.SerializeToString())
    np.testing.assert_array_equal(tw.compile(path).run({"x": x})["y"], (x + w) * e)


@pytest.mark.parametrize("opset", [13, 23])
def test_a_function_is_inlined_where_its_types_follow_from_a_large_tensor(tmp_path, opset):
    """To convert a function to another opset, onnx infers the types of its arguments, and here reads `sizes`."""
    x, z = sample([4]), sample([9000])
    body = "parts = SplitToSequence(z, sizes) t = SequenceAt(parts, at) y = local.Sum(x, t)"
    model = model_of(body, {"x": (np.float32, [4])}, z=z, sizes=np.int64([4, 8996] + [0] * 8200), at=np.int64(0))
    model.opset_import.add(domain="local", version=1)
    function = f'<domain: "local", opset_import: ["": {opset}]> Sum (a, b) => (c) {{ c = Add(a, b) }}'
    model.functions.append(onnx.parser.parse_function(function))
    onnx.save(model, path := tmp_path / "model.onnx")
    sizes = ModelFile(path, complete=False).model.graph.initializer[1]
    assert sizes.HasField("raw_data") == (opset != 23)
    np.testing.assert_array_equal(tw.compile(path).run({"x": x})["y"], x + z[:4])


def test_a_file_that_several_threads_read_gives_each_tensor_its_own_data(tmp_path):
    model, shapes = adding(), [[70, 256], [1500, 1024], [129, 129], [600, 1000]] * 9
    arrays = [sample(shape, seed=at) for at, shape in enumerate(shapes)]
    model.graph.initializer.extend(numpy_helper.from_array(x, f"more{at}") for at, x in enumerate(arrays))
    onnx.save(model, path := tmp_path / "model.onnx")
    file = ModelFile(path, complete=False)
    for tensor, expected in zip(file.model.graph.initializer[1:], arrays, strict=True):
        assert not tensor.raw_data
        np.testing.assert_array_equal(file.array(tensor), expected)
