"""Sources, options, and what a user is told about a model that cannot be imported."""

import onnx
import onnx.parser
import pytest

from fault_cases import build, floats, i64
from graph_checks import assert_outputs, operations, optimized
from tilework import InputError, ModelError
from tilework.importer import import_model

X, W = floats(2, 3), floats(3, 4, seed=1)


@pytest.fixture
def model() -> onnx.ModelProto:
    return build("(float[n,3] x, float[3,4] w, int64[?] idle) => (float[n,4] y) { p = MatMul(x, w) y = Relu(p) }", w=W)


def test_every_kind_of_source_gives_the_same_graph(model, tmp_path):
    content = model.SerializeToString()
    (path := tmp_path / "model.onnx").write_bytes(content)
    for source in (model, content, path, str(path)):
        assert_outputs(import_model(source), {"x": X, "idle": i64([])}, [(X @ W).clip(0)])
    assert model.SerializeToString() == content


def test_inputs_keep_the_unused_and_drop_the_initialized(model):
    assert [(x.name, str(x.shape)) for x in import_model(model).inputs] == [("x", "(n, 3)"), ("idle", "(idle.0,)")]


@pytest.mark.parametrize("name", ["?", "*", "-1", "None"])
def test_a_placeholder_is_no_name_for_a_dimension(name):
    model = build("(float[a,b] x) => (y) { y = Neg(x) }")
    for size in model.graph.input[0].type.tensor_type.shape.dim:
        size.dim_param = name
    assert_outputs(import_model(model), {"x": X}, [-X])


def test_shapes_and_outputs(model):
    graph = import_model(model, shapes={"n": 2, "idle.0": 0}, outputs=["p", "w"])
    assert graph.outputs["p"].shape == (2, 4)
    assert_outputs(graph, {"x": X, "idle": i64([])}, [X @ W, W])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"m": 1}}, "no dimension named 'm'; it has n, idle.0"),
        ({"shapes": {"n": -1}}, "'n' cannot be -1"),
        ({"outputs": ["q"]}, "no tensor named 'q'"),
    ],
)
def test_wrong_options(model, options, message):
    with pytest.raises(InputError, match=message):
        import_model(model, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"", "empty"), (b"\xff" * 9, "damaged"), (b"version https://git-lfs.x", "LFS pointer")],
)
def test_unreadable_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        import_model(tmp_path / "model.onnx")


def test_external_data(model, tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    graph = import_model(path)
    assert graph.files == (data,)
    assert_outputs(graph, {"x": X, "idle": i64([])}, [(X @ W).clip(0)])
    with pytest.raises(ModelError, match="must be given by its path"):
        import_model(path.read_bytes())
    data.write_bytes(b"short")
    with pytest.raises(ModelError, match="too little data"):
        import_model(path)


def test_external_data_stays_in_the_models_folder(model, tmp_path):
    (tmp_path / "weights").write_bytes(W.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../weights")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        import_model(tmp_path / "inner/model.onnx")


def test_one_error_lists_every_unsupported_node():
    model = build("""(float[4] x, int64[2] shape) => (float[] a, float[] b, float[] c, float[] d) {
        odd = acme.Frobnicate(x)
        fine = Relu(odd)
        a = Relu<slope = 2>(fine)
        b = Reshape(x, shape, shape)
        c = Cast<to = 14>(x)
        d = Gelu<approximate = "fast">(x)
    }""")
    with pytest.raises(ModelError) as error:
        import_model(model)
    assert str(error.value).splitlines() == [
        "cannot import 5 nodes of the model:",
        "  Frobnicate (acme) 'Frobnicate:odd': the operator is not supported",
        "  Relu (ai.onnx) 'Relu:a': the attribute 'slope' is not supported",
        "  Reshape (ai.onnx) 'Reshape:b': its inputs and attributes do not fit the operator: "
        "too many positional arguments",
        "  Cast (ai.onnx) 'Cast:c': the element type complex64 is not supported",
        "  Gelu (ai.onnx) 'Gelu:d': approximate='fast' is not supported",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", "nothing in the model defines the tensor 'ghost'"),
        ("y = Add(x, z) z = Relu(y)", "cycle"),
        ("y = Relu(x) y = Neg(x)", "two nodes write"),
        ("y = Add(x)", "do not fit the operator"),
        ("y = Concat<axis = 3>(x, x)", "no axis 3"),
        ("y = Transpose<perm = 1>(x)", "invalid"),
        ("n = Size(x) y = HannWindow<period = 0>(n)", "the attribute 'period' is not supported"),
    ],
)
def test_invalid_graphs(body, message):
    with pytest.raises(ModelError, match=message):
        import_model(build(f"(float[4] x) => (float[4] y) {{ {body} }}"))


def test_nodes_may_be_unsorted_or_unneeded():
    model = build("(float[2,3] x) => (float[2,3] y) { y = Neg(z) z = Abs(x) idle = acme.Frobnicate(x) }")
    assert_outputs(import_model(model), {"x": X}, [-abs(X)])


@pytest.mark.parametrize(
    ("call", "slope"),
    [("Leak", 0.5), ("Leak<slope = 0.25>", 0.25), ("Pass", 0.5), ("Pass<s = 2.0>", 2), ("Own", 3), ("Bare", 0.01)],
)
def test_an_attribute_that_a_call_leaves_out_has_its_default(call, slope):
    header = '<domain: "local", opset_import: ["" : 19, "local" : 1]>'
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 19, "local" : 1]>
        main (float[2,3] x) => (y, z) {{ y = local.{call}(x) z = local.Leak<slope = 4.0>(x) }}
        {header} Leak <slope: float = 0.5> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}
        {header} Pass <s> (a) => (b) {{ b = local.Leak<slope: float = @s>(a) }}
        {header} Own <s: float = 3.0> (a) => (b) {{ b = local.Pass<s: float = @s>(a) }}
        {header} Bare <s> (a) => (b) {{ b = LeakyRelu<alpha: float = @s>(a) }}""")
    content = model.SerializeToString()
    assert_outputs(import_model(model), {"x": X}, [X.clip(0) + each * X.clip(max=0) for each in (slope, 4)])
    assert model.SerializeToString() == content


def test_a_function_may_use_a_domain_that_its_model_does_not():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["local" : 1]>
        main (float[2,3] x) => (float[2,3] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["" : 19]> Twice (a) => (b) { b = Add(a, a) }""")
    assert_outputs(import_model(model), {"x": X}, [2 * X])


def test_a_model_may_be_deeper_than_the_python_stack():
    body = " ".join(f"t{index + 1} = Sin(t{index})" for index in range(2000))
    assert operations(optimized(build(f"(float[1] t0) => (float[1] t2000) {{ {body} }}"))) == ["sin"] * 2000


def test_custom_operators_belong_to_one_import():
    model = build("(float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }")
    assert_outputs(import_model(model, operators={("", "Relu"): lambda x: -x}), {"x": X}, [-X])
    assert_outputs(import_model(model), {"x": X}, [X.clip(0)])
