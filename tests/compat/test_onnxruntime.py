"""`tilework.compat.onnxruntime`, side by side with the real one."""

import inspect
import json
import queue
import re
import subprocess
import sys
import threading
from pathlib import Path

import onnx
import onnxruntime as real
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
import tilework.compat.onnxruntime as ours
from fault_cases import build, f32, floats, i32, i64
from runtime_checks import python
from serving_models import ENDLESS
from tilework.runtime.backend import hook

PICK = build("(float[n,3] x, int64[1] i) => (float[1,3] y, float[n,3] z) { y = Gather(x, i) z = Neg(x) }")
PICK_BYTES, FEEDS = PICK.SerializeToString(), {"x": floats(2, 3), "i": i64([1])}
KINDS = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21], producer_name: "p", doc_string: "d", metadata_props: ["a": "b"]>
    g (float[n,?,3] x, float[3] w, seq(float[2]) q, optional(int64[1]) o, double[] u, string[1] s, bool b,
       float16[2] h, bfloat16[2] k, uint8[m] e, float8e4m3fn[2] f)
    => (float[rows,?,3] y, int64[3] z, seq(float[2]) q2, double[] u2, float[n,?,3] x2) <float[3] w = {1, 2, 3}>
    { y = Add(x, w) z = Shape(x) q2 = Identity(q) u2 = Neg(u) x2 = Neg(x) }""")
PLAIN = build("(float[n,?,3] x) => (float[rows,?,?] y, z, float[] x2) { y = Relu(x) z = Shape(x) x2 = Neg(x) }")
both = pytest.mark.parametrize("ort", [real, ours], ids=["real", "ours"])


def fields(thing):
    values = {name: getattr(thing, name) for name in dir(thing) if name[0] != "_"}
    return {name: value for name, value in values.items() if not callable(value)}


def failure(ort, name):
    return pytest.raises(getattr(ort.capi.onnxruntime_pybind11_state, name) if isinstance(name, str) else name)


def test_methods_take_the_same_arguments():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    for name, method in inspect.getmembers(ours.InferenceSession, inspect.isfunction):
        if name == "__init__" or name[0] != "_":
            assert parameters(method) == parameters(getattr(real.InferenceSession, name)), name


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_fields_and_defaults(name):
    theirs, mine = ({key: str(x) for key, x in fields(getattr(ort, name)()).items()} for ort in (real, ours))
    assert mine == theirs


@pytest.mark.parametrize("name", ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel"])
def test_enums_have_the_same_members(name):
    theirs, mine = ({key: int(x) for key, x in getattr(ort, name).__members__.items()} for ort in (real, ours))
    assert mine == theirs


def test_every_exception_class_is_there():
    def exceptions(ort):
        members = vars(ort.capi.onnxruntime_pybind11_state).items()
        return {name for name, each in members if isinstance(each, type) and issubclass(each, Exception)}

    assert exceptions(ours) >= exceptions(real)
    assert issubclass(ours.capi.onnxruntime_pybind11_state.InvalidArgument, tw.TileworkError)


@pytest.mark.parametrize("model", [KINDS, PLAIN, PICK], ids=["kinds", "plain", "pick"])
def test_a_model_is_described_alike(model):
    theirs, mine = (ort.InferenceSession(model.SerializeToString()) for ort in (real, ours))
    assert fields(mine.get_modelmeta()) == fields(theirs.get_modelmeta())
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert list(map(fields, getattr(mine, method)())) == list(map(fields, getattr(theirs, method)()))


@both
def test_outputs_come_as_a_list_in_the_order_asked_for(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(PICK_BYTES)
    session, y, z = ort.InferenceSession(path), FEEDS["x"][1:], -FEEDS["x"]
    for names, expected in [(None, [y, z]), ([], [y, z]), (["z", "y", "z"], [z, y, z]), ((x for x in "z"), [z])]:
        for found, wanted in zip(session.run(names, FEEDS), expected, strict=True):
            assert_array_equal(found, wanted, strict=True)


@both
def test_an_initializer_that_is_listed_as_an_input_can_be_overridden(ort):
    model = build("(float[3] x, float[3] w) => (float[3] y) { y = Add(x, w) }", w=f32([1, 2, 3]))
    session = ort.InferenceSession(model.SerializeToString())
    for extra, expected in [({}, [1, 2, 3]), ({"w": f32([7, 8, 9])}, [7, 8, 9]), ({}, [1, 2, 3])]:
        assert_array_equal(session.run(None, {"x": f32([0, 0, 0])} | extra), [expected])


@both
@pytest.mark.parametrize(
    ("names", "feeds", "error"),
    [
        (None, {"x": FEEDS["x"]}, ValueError),
        (None, FEEDS | {"other": f32(1)}, "InvalidArgument"),
        (None, FEEDS | {"x": floats(3)}, "InvalidArgument"),
        (None, FEEDS | {"x": i32(FEEDS["x"])}, "InvalidArgument"),
        (None, FEEDS | {"i": i64([9])}, "InvalidArgument"),
        (["other"], FEEDS, "InvalidArgument"),
        ("z", FEEDS, TypeError),
    ],
)
def test_a_bad_run_raises_the_same_class(ort, names, feeds, error):
    session = ort.InferenceSession(PICK_BYTES)
    with failure(ort, error):
        session.run(names, feeds)
    assert_array_equal(session.run(["z"], FEEDS), [-FEEDS["x"]])


@both
@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("no such model.onnx", "NoSuchFile"),
        (PICK_BYTES[:-20], "InvalidProtobuf"),
        (build("(float[1] x) => (float[1] y) { y = Add(x, z) z = Neg(y) }").SerializeToString(), "Fail"),
        (3, TypeError),
    ],
    ids=["missing", "cut", "cyclic", "number"],
)
def test_a_bad_model_raises_the_same_class(ort, source, error):
    with failure(ort, error):
        ort.InferenceSession(source)


@both
def test_options_are_accepted_and_dimensions_overridden(ort):
    options, model = ort.SessionOptions(), build("(float[n,m,?] x) => (float[n,m,?] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[2].denotation = "DATA_FEATURE"
    options.intra_op_num_threads, options.execution_mode = 1, ort.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_name("absent", 2)
    options.add_free_dimension_override_by_denotation("data_feature", 5)
    session = ort.InferenceSession(model.SerializeToString(), options, [("CPUExecutionProvider", {"use_arena": 1})])
    assert session.get_inputs()[0].shape == [2, "m", 5]
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("absent")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


@both
def test_a_provider_that_does_not_work_is_passed_over_with_a_warning(ort):
    assert "CPUExecutionProvider" in ort.get_available_providers()
    assert "TensorrtExecutionProvider" not in ort.get_available_providers()
    with pytest.warns(UserWarning, match="TensorrtExecutionProvider"):
        session = ort.InferenceSession(PICK_BYTES, providers=["TensorrtExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


@both
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("providers", "options"),
    [
        ([None], None),
        ([("CPUExecutionProvider",)], None),
        ([("ROCMExecutionProvider", 0)], None),
        ([("TensorrtExecutionProvider", None)], None),
        (["TensorrtExecutionProvider"], [None]),
        (["TensorrtExecutionProvider"], {"device_id": 0}),
        ([("CUDAExecutionProvider", {"device_id": -1})], None),
    ],
)
def test_malformed_providers_fall_back_to_the_cpu(ort, providers, options):
    assert ort.InferenceSession(PICK_BYTES, None, providers, options).get_providers() == ["CPUExecutionProvider"]


@both
def test_options_of_another_type_are_a_type_error(ort):
    with pytest.raises(TypeError):
        ort.InferenceSession(PICK_BYTES, ["CPUExecutionProvider"])
    with pytest.raises(TypeError):
        ort.InferenceSession(PICK_BYTES).run(None, FEEDS, ort.SessionOptions())


@both
def test_the_private_attributes_that_clients_read(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(PICK_BYTES)
    cpu = "CPUExecutionProvider"
    by_path, by_bytes = ort.InferenceSession(path, ort.SessionOptions()), ort.InferenceSession(PICK_BYTES)
    assert (by_path._model_path, by_path._model_bytes) == (str(path), None)
    assert isinstance(by_path._sess_options, ort.SessionOptions)
    assert (by_bytes._model_path, by_bytes._model_bytes) == (None, PICK_BYTES)
    assert (by_path._providers, by_path._provider_options) == ([cpu], {cpu: {}})


@both
def test_a_description_can_be_a_key_and_its_shape_is_the_callers(ort):
    session = ort.InferenceSession(PICK_BYTES)
    session.get_inputs()[0].shape[0] = 1
    assert {each: each.shape for each in session.get_inputs()}[session.get_inputs()[0]] == ["n", 3]


@pytest.mark.parametrize("needs", [None, pytest.param("OpenCLExecutionProvider", marks=pytest.mark.toolchain)])
def test_every_available_provider_runs_a_model(needs):
    if needs:
        pytest.importorskip("drivers.opencl").device()
        assert needs in ours.get_available_providers()
    for name in [needs] if needs else ours.get_available_providers():
        session = ours.InferenceSession(PICK_BYTES, providers=[name], provider_options=[{"device_id": 0}])
        assert session.get_providers()[0] == name
        assert_array_equal(session.run(["z"], FEEDS), [-FEEDS["x"]])


@both
def test_run_async_calls_back_with_outputs_or_a_message(ort):
    (options := ort.SessionOptions()).intra_op_num_threads = 2
    session, calls, bad = ort.InferenceSession(PICK_BYTES, options), queue.Queue(), FEEDS | {"i": i64([9])}
    assert session.run_async(["z"], FEEDS, lambda *given: calls.put(given), "first") is None
    outputs, data, error = calls.get(timeout=60)
    assert_array_equal(outputs, [-FEEDS["x"]])
    assert (data, error) == ("first", "")
    session.run_async(["y"], bad, lambda *given: calls.put(given), "second")
    outputs, data, error = calls.get(timeout=60)
    assert (outputs, data, "9" in error) == ([], "second", True)


@both
@pytest.mark.parametrize(
    ("names", "feeds"),
    [(["z"], FEEDS), (["other"], FEEDS), (["z"], FEEDS | {"x": i32(FEEDS["x"])})],
    ids=["good", "name", "type"],
)
def test_run_async_never_calls_back_on_the_callers_thread(ort, names, feeds):
    (options := ort.SessionOptions()).intra_op_num_threads = 2
    session, threads = ort.InferenceSession(PICK_BYTES, options), queue.Queue()
    for _ in range(20):
        session.run_async(names, feeds, lambda *_: threads.put(threading.current_thread()), None)
        assert threads.get(timeout=60) is not threading.current_thread()


@both
def test_terminate_stops_a_run_from_another_thread(ort):
    session, options = ort.InferenceSession(ENDLESS.SerializeToString()), ort.RunOptions()
    threading.Timer(0.2, setattr, [options, "terminate", True]).start()
    with failure(ort, "Fail"):
        session.run(None, {"iterations": i64(2**62), "x": f32([0])}, options)
    options.terminate = False
    assert_array_equal(session.run(None, {"iterations": i64(3), "x": f32([0])}, options), [[3]])


def test_a_warm_session_does_not_import_onnx(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(PICK_BYTES)
    ours.InferenceSession(path)
    script = f"""import sys, tilework.compat.onnxruntime as ort
print(ort.InferenceSession({str(path)!r}).get_inputs()[0].shape, "onnx" in sys.modules)"""
    assert python("-c", script).stdout == "['n', 3] False\n"


INSTALLING = """
import importlib.util, multiprocessing, subprocess, sys

def whose():
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    from onnxruntime.capi._pybind_state import SessionOptions
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    import onnxruntime
    assert onnxruntime.InferenceSession is InferenceSession and onnxruntime.SessionOptions is SessionOptions
    assert importlib.util.find_spec("onnxruntime")
    return onnxruntime.__name__

if __name__ == "__main__":
    import tilework.compat.onnxruntime
    tilework.compat.onnxruntime.install()
    tilework.compat.onnxruntime.install()
    print(whose())
    for method in ("spawn", "forkserver", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(whose), flush=True)
    subprocess.run([sys.executable, "-c", "import onnxruntime; print(onnxruntime.__name__)"])
"""


def test_install_reaches_submodules_and_every_kind_of_child(tmp_path):
    (script := tmp_path / "main.py").write_text(INSTALLING)
    assert python("-W", "error::RuntimeWarning", script).stdout.split() == [ours.__name__] * 5


def test_install_warns_when_it_comes_too_late():
    script = "import onnxruntime, tilework.compat.onnxruntime as ours; ours.install()"
    assert "call install() earlier" in python("-c", script).stderr


def test_a_child_without_tilework_keeps_its_own_onnxruntime(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("OWN = True")
    path = f"{Path(ours.__file__).with_name('for_children')}:{tmp_path}"
    assert python("-S", "-c", "import onnxruntime; print(onnxruntime.OWN)", PYTHONPATH=path).stdout == "True\n"


PROGRAM = """
import importlib.metadata, pickle, sys
from onnxruntime.transformers.io_binding_helper import TypeHelper
from onnxruntime.capi import build_and_package_info
import onnxruntime

class Own: ...

found = importlib.metadata.distribution("onnxruntime")
assert found.version == onnxruntime.__version__ == build_and_package_info.__version__
assert type(pickle.loads(pickle.dumps(Own()))) is Own
print(__name__, sys.argv[1:], sys.flags.optimize, TypeHelper.__module__.split(".")[0], found.metadata["Summary"][:8])
sys.exit(int(sys.argv[1]))
"""


def test_a_program_runs_unchanged_and_finds_the_package_installed(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    found = python("-m", ours.__name__, script, "0", "--help").stdout
    assert found == "__main__ ['0', '--help'] 0 tilework Tilework\n"
    command = [sys.executable, "-Om", ours.__name__, "-m", "program", "7"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (7, "__main__ ['7'] 1 tilework Tilework\n")


@pytest.mark.parametrize(("arguments", "message"), [([], "usage:"), (["-I", "-c", "print(1)"], "-I hide Tilework")])
def test_a_program_that_cannot_get_tilework_is_not_run(arguments, message):
    result = subprocess.run([sys.executable, "-m", ours.__name__, *arguments], capture_output=True, text=True)
    assert (result.returncode > 0, result.stdout, message in result.stderr) == (True, "", True)


def test_the_manual_lists_exactly_the_names_that_are_absent():
    def names(ort):
        classes = "InferenceSession", "SessionOptions", "RunOptions", "OrtValue", "IOBinding", "OrtDevice"
        found = {name for name in dir(ort) if not inspect.ismodule(getattr(ort, name))} - {"import_capi_exception"}
        return {name for name in found.union(*(dir(getattr(ort, each)) for each in classes)) if name[0] != "_"}

    page = (Path(__file__).parents[2] / "docs" / "onnxruntime.md").read_text()
    rows = [line for line in page.partition("## Absent names")[2].partition("\n## ")[0].splitlines() if line[:1] == "|"]
    listed = {name for row in rows if "Modules" not in row for name in re.findall(r"`(\w+)`", row.split("|")[2])}
    assert listed >= names(real) - names(ours)
    assert not listed & names(ours)


@both
def test_a_seed_makes_later_sessions_repeat_their_random_numbers(ort, monkeypatch):
    monkeypatch.setattr(ours.process.settings, "seed", None)
    model = build("() => (float[4] y) { y = RandomUniform<shape = [4]>() }").SerializeToString()

    def series(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(model)
        return [session.run(None, {})[0].tolist() for _ in range(2)]

    first = series(3)
    assert series(3) == first != series(4)
    assert first[0] != first[1]


@both
def test_profiling_writes_a_trace_of_the_sessions_own_runs(ort, tmp_path):
    options, done = ort.SessionOptions(), threading.Event()
    options.enable_profiling, options.profile_file_prefix, options.intra_op_num_threads = True, str(tmp_path / "p"), 2
    model = build("(float[n,3] x) => (float[n,3] z) { z = Neg(x) }")
    model.graph.node[0].name = "negate"
    session, other = ort.InferenceSession(model.SerializeToString(), options), ort.InferenceSession(PICK_BYTES)
    session.run(None, {"x": FEEDS["x"]})
    other.run(None, FEEDS)
    session.run_async(["z"], {"x": FEEDS["x"]}, lambda *_: done.set(), None)
    assert done.wait(60)
    path = Path(session.end_profiling())
    assert (list(tmp_path.iterdir()), session.end_profiling(), other.end_profiling()) == ([path], "", "")
    events = json.loads(path.read_text())
    runs, nodes = ([x for x in events if x["name"].endswith(name)] for name in ("model_run", "_kernel_time"))
    assert len(runs) == len(nodes) == 2
    for run, node in zip(runs, nodes, strict=True):
        assert run["ts"] <= node["ts"] <= node["ts"] + node["dur"] <= run["ts"] + run["dur"] + 1
        assert (node["cat"], node["ph"], node["args"]["provider"]) == ("Node", "X", "CPUExecutionProvider")
        assert node["name"].startswith("negate")
    assert hook.listener is None


def test_a_profile_that_is_never_ended_is_written_with_the_end_of_its_session(tmp_path):
    options = ours.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    ours.InferenceSession(PICK_BYTES, options).run(None, FEEDS)
    (path,) = tmp_path.iterdir()
    assert "model_run" in [each["name"] for each in json.loads(path.read_text())]
    options.profile_file_prefix = str(tmp_path / "no such folder" / "p")
    with pytest.raises(tw.TileworkError, match="no such folder"):
        ours.InferenceSession(PICK_BYTES, options)
