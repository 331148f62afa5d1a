"""A plugin's edits take effect where it binds them and nowhere else, and one that does not fit is refused."""

import json
import os
import pickle
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import tilework as tw
from command_line import invoke
from drivers import opencl
from ejecting import STORE, W, X, edit, eject, line_of, named, observed, saved, twins
from profiles import read
from runtime_checks import python
from small_models import assert_matches, convolve, model_of, sample, softmax, trained_weights
from tilework.api.compile import compile_model
from tilework.api.plugins import read_plugins
from tilework.backends.cpu.targets import host_target
from tilework.compiler.selection import Registry, layer_key
from tilework.core.options import Tuning
from tilework.executor.model_source import ModelSource
from tilework.tuner.pin_files import PinFile
from tilework.tuner.pins import pins_for

FEEDS = {"x": X, "z": X}
IMAGE, FILTERS = sample([1, 8, 5, 5]), sample([8, 8, 3, 3], seed=1)


@pytest.fixture
def doubling():
    """A plugin whose kernel doubles the result of the first of `twins("n")`."""
    return edit(eject(twins("n"), "first"), STORE, STORE.replace("acc", "acc * 2"))


def check(model, factor, x=X):
    assert_matches(model.run({"x": x, "z": x})["y"], np.concatenate([factor * x @ W, x @ W]))


def pinned(node, method, file="pin.py", **keywords):
    options = "".join(f", {name}={value!r}" for name, value in keywords.items())
    Path(file).write_text(f"import tilework\nBINDINGS = [tilework.Binding({node!r}, {method!r}{options})]\n")
    return Path(file)


def convolution(attributes=""):
    return named(model_of(f"y = Conv{attributes}(x, w)", {"x": (np.float32, IMAGE.shape)}, w=FILTERS), "conv")


# Edits


def test_an_edit_holds_for_that_node_of_that_model(doubling):
    edited = tw.compile(twins("n"), plugins=[doubling])
    check(edited, 2)
    check(tw.compile(twins("n")), 1)
    check(edited, 2)


def test_an_edit_spares_the_nodes_that_a_rewrite_has_tied_to_the_bound_one():
    """The change to the processor's type of byte moves up through the pools, which take the later nodes' names."""
    pool = "MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"
    x, a, b = (f"{n}q = QuantizeLinear({n}, s, z)  {n}d = DequantizeLinear({n}q, s, z)" for n in "xab")
    body = f"{x}  a = {pool}(xd)  {a}  b = {pool}(ad)  {b}  v = DequantizeLinear(w, s)  y = Conv(bd, v)"
    zero = np.int8(3) if host_target().activation_type == np.uint8 else np.uint8(3)
    constants = {"s": np.float32(0.1), "z": zero, "w": sample([4, 8, 1, 1], np.int8)}
    model = model_of(body, {"x": (np.float32, IMAGE.shape)}, **constants)
    launches = [each for each in observed(model, plugins=[eject(model, "MaxPool:b")])[1].launches if each.choice]
    assert "MaxPool:b" in launches[0].choice.node.origin
    assert [each.is_replaced for each in launches] == [False, True, False]


def test_eject_says_that_an_edit_holds_for_all_nodes_of_one_name():
    result = invoke("eject", saved(named(twins(), "same", "same", "both")), "same", "--save", "mine.py")
    assert "2 nodes are named same, and the plugin binds them all" in result.stderr
    file = edit(Path("mine.py"), STORE, STORE.replace("acc", "acc * 2"))
    assert_matches(tw.compile("model.onnx", plugins=[file]).run(FEEDS)["y"], np.tile(2 * X @ W, (2, 1)))
    assert "named" not in invoke("eject", saved(twins()), "first").stderr


def test_an_edit_to_a_helper():
    file = edit(eject(convolution(), "conv"), "place * window.strides[axis] -", "0 * place -")
    corner = convolve(IMAGE, FILTERS, [1, 1], [1, 1], [0] * 4)[:, :, :1, :1]
    assert_matches(tw.compile("model.onnx", plugins=[file]).run({"x": IMAGE})["y"], np.tile(corner, (3, 3)))


def test_an_edit_to_a_copied_class():
    file = eject(convolution("<dilations = [2, 2]>"), "conv")
    edit(file, "    dilations: Sequence[int]\n", "")
    edit(file, "  # the output's size\n", "\n\n    @property\n    def dilations(self):\n        return 1, 1, 1\n")
    expected = convolve(IMAGE, FILTERS, [1, 1], [1, 1], [0] * 4)[:, :, :1, :1]
    assert_matches(tw.compile("model.onnx", plugins=[file]).run({"x": IMAGE})["y"], expected)


def test_an_edit_to_the_configuration_repacks_the_weights(doubling):
    doubling.write_text(re.sub(r"config=\{.*\}", 'config={"ROWS": 2, "COLUMNS": 3, "GAIN": 5}', doubling.read_text()))
    edit(edit(doubling, "acc * 2", "acc * GAIN"), "    row_blocks: Index,\n", "    row_blocks: Index,\n    GAIN,\n")
    model, compilation = observed(twins("n"), plugins=[doubling])
    check(model, 5)
    assert [each.arguments["panels"].shape for each in compilation.launches] == [(1, 3, 8, 3), (1, 1, 8, 8)]


def test_a_kernel_with_its_own_parameters_and_grid():
    Path("mine.py").write_text("""
import tilework as tw
import tilework.language as tl

@tw.jit
def by_row(x, panels, out, COLUMNS: tl.constexpr, gain=3.0):
    row = tl.program_id(0)
    product = tl.dot(x.load([0, row, 0], [1, 8]), panels[0][0].load([0, 0], [8, COLUMNS]))
    out.store([0, row, 0], product * gain)

grids = {"matmul": lambda given: (given["out"].shape[1],)}
BINDINGS = [tw.Binding("first", "cpu.matmul", config={"COLUMNS": 8}, kernels={"matmul": by_row}, grids=grids)]
""")
    model, compilation = observed(twins("n"), plugins=["mine.py"])
    check(model, 3, sample([29, 8]))
    assert [str(size) for size in compilation.launches[0].grid] == ["n"]


def test_the_epilogue_follows_an_edited_store():
    model = model_of("p = MatMul(x, w)  y = Tanh(p)", {"x": (np.float32, X.shape)}, w=W)
    file = edit(eject(model, "Tanh:y"), STORE, STORE.replace("acc", "acc / 4"))
    assert_matches(tw.compile(model, plugins=[file]).run({"x": X})["y"], np.tanh(X @ W / 4))


def test_an_element_wise_kernel():
    model = model_of("e = Exp(x)  y = Neg(e)", {"x": (np.float32, ["n"])})
    file = edit(eject(model, "Exp:e"), "COLUMNS], fill=None))", "COLUMNS], fill=None) + 1)")
    assert_matches(tw.compile(model, plugins=[file]).run({"x": X[0]})["y"], 1 - np.exp(X[0]))
    with pytest.raises(tw.InputError, match="'Exp:e': another binding"):
        tw.compile(model, plugins=[file, eject(model, "Exp:e", file="other.py")])
    with pytest.raises(tw.InputError, match="'Exp:e': elementwise has no setting 'SIDE'"):
        tw.compile(model, plugins=[edit(file, "kernels=", 'config={"SIDE": 1}, kernels=')])


@pytest.mark.parametrize(
    "recode", [lambda x: x.replace(b"\n", b"\r\n"), lambda x: b"\xef\xbb\xbf" + x], ids=["crlf", "bom"]
)
def test_a_file_from_another_editor(doubling, recode):
    doubling.write_bytes(recode(doubling.read_bytes()))
    check(tw.compile(twins("n"), plugins=[doubling]), 2)


def test_a_replaced_kernel_outranks_a_tuning_and_a_later_tuning_an_earlier(doubling):
    early, late = (pinned("first", "cpu.matmul", f"{rows}.py", config={"ROWS": rows}) for rows in (31, 1))
    assert observed(twins(), plugins=[early, late])[1].launches[0].arguments["ROWS"] == 1
    check(tw.compile(twins("n"), plugins=[doubling, early]), 2)


def test_a_binding_for_another_processor_is_ignored(doubling):
    check(tw.compile(twins("n"), plugins=[edit(doubling, "kernels=", 'only_on="sm_90", kernels=')]), 1)


@pytest.mark.parametrize(
    ("name", "meant"),
    [("AVX2", "avx2"), ("avx512_vnni", "avx512-vnni"), ("sse4.2", "sse4"), ("sm90", "sm_90"), ("GFX90a", "gfx90a")],
)
def test_a_misspelt_processor_is_an_error(name, meant):
    with pytest.raises(tw.InputError, match=f"only_on names no processor: '{name}'\nhint: did you mean '{meant}'"):
        tw.Binding("first", "cpu.matmul", only_on=name)
    assert tw.Binding("first", "cpu.matmul", only_on=meant).only_on == meant


@pytest.mark.parametrize(
    "name", ["x86_64", "aarch64", "Mali-G78", "gfx1030:xnack-", "cpu-skylake-avx512-Intel(R) Xeon(R)"]
)
def test_any_other_processor_may_be_named(name):
    assert tw.Binding("first", "cpu.matmul", only_on=name).only_on == name


# Configurations


def _matmul():
    x, w = sample([5, 12]), sample([12, 20], seed=1)
    return "y = MatMul(x, w)", x, w, x @ w


def _conv(taps, dtype=np.float32, channels=16):
    is_float, pads = dtype == np.float32, [taps // 2] * 4
    x, shape = sample([1, channels, 3, 3], dtype), [8, channels, taps, taps]
    w = sample(shape, seed=1) / 8 if is_float else trained_weights(shape, 40)
    body = f"s = Tanh(x)  y = Conv<pads = {pads}>(s, w)" if is_float else f"y = ConvInteger<pads = {pads}>(x, w)"
    return body, x, w, convolve(np.tanh(x) if is_float else x, w, [1, 1], [1, 1], pads)


def _attention():
    x = sample([1, 1, 5, 4])
    return "y = Attention(x, x, x)", x, 0, softmax(x @ x.swapaxes(2, 3) / 2) @ x


METHODS = {
    "cpu.matmul": _matmul,
    "cpu.pointwise_conv": lambda: _conv(1, np.uint8),
    "cpu.direct_conv": lambda: _conv(3),
    "cpu.winograd": lambda: _conv(3),
    "cpu.attention": _attention,
}
GPU_METHODS = {"gpu.matmul": _matmul, "gpu.direct_conv": lambda: _conv(3), "gpu.attention": _attention}


@pytest.mark.parametrize("method", [*METHODS, *(pytest.param(x, marks=pytest.mark.toolchain) for x in GPU_METHODS)])
def test_the_extremes_of_each_setting_give_right_results(method, monkeypatch):
    """Each setting is at its highest once, with the others at their lowest. All at their highest compile slowly."""
    body, x, w, expected = (METHODS | GPU_METHODS)[method]()
    device = "cpu" if method in METHODS else opencl.device() and "opencl"
    model, allowed, choose = model_of(body, {"x": (x.dtype, x.shape)}, w=w), {}, Registry.choose

    def watched(*arguments):
        spec, choice = choose(*arguments)
        allowed.update(spec.allowed())
        return spec, choice

    def check_config(config):
        node = f"{model.graph.node[-1].op_type}:y"
        compiled, compilation = observed(model, device=device, plugins=[pinned(node, method, config=config)])
        (choice,) = {each.choice for each in compilation.launches if each.choice}
        assert (choice.method, {**choice.config, **config}) == (method, choice.config)
        assert_matches(compiled.run({"x": x})["y"], expected, np.float32 if x.dtype == np.float32 else np.int32)

    monkeypatch.setattr(Registry, "choose", watched)
    check_config({})
    lowest = {name: min(values) for name, values in allowed.items()}
    assert lowest
    for name, values in allowed.items():
        check_config(lowest | {name: max(values)})


# The rest of `compile`


def test_other_sizes_and_options(doubling):
    model = tw.compile(twins("n"), plugins=[doubling])
    for rows in (0, 40):
        check(model, 2, sample([rows, 8]))
    check(pickle.loads(pickle.dumps(model)), 2)
    check(tw.compile(twins("n"), plugins=[doubling], shapes={"n": 3}), 2)
    check(tw.compile(twins("n"), plugins=[doubling], shapes={"n": 0}), 2, X[:0])
    assert_matches(tw.compile(twins("n"), plugins=[doubling], outputs=["a"]).run(FEEDS)["a"], 2 * X @ W)
    assert_matches(tw.compile(twins("n"), plugins=[doubling], outputs=["b"]).run(FEEDS)["b"], X @ W)


def _first_five_rows():
    """Its general plan guesses that there are at least five."""
    constants = {"start": np.int64([0]), "end": np.int64([5]), "w": W}
    return model_of("s = Slice(x, start, end)  y = MatMul(s, w)", {"x": (np.float32, ["n", 8])}, **constants)


def test_an_ejected_kernel_serves_the_sizes_that_fail_a_shape_guard():
    file = edit(eject(_first_five_rows(), "MatMul:y"), STORE, STORE.replace("acc", "acc * 2"))
    model = tw.compile("model.onnx", plugins=[file])
    for x in (sample([9, 8]), X):
        assert_matches(model.run({"x": x})["y"], 2 * x[:5] @ W)


def test_a_saved_tuning_serves_the_sizes_that_fail_a_shape_guard():
    _, general = observed(source := _first_five_rows())
    (choice,) = {each.choice for each in general.launches if each.choice}
    records = {layer_key(choice.node): Tuning(choice.method, {"ROWS": 2, "COLUMNS": 3})}
    Path("pins.py").write_text(PinFile([], pins_for(ModelSource.of(source), [general], True, records, {}).found).text())
    model, compilation = observed(source, plugins=["pins.py"], shapes={"n": 3})
    assert compilation.launches[-1].choice.config == {"ROWS": 2, "COLUMNS": 3}
    assert_matches(model.run({"x": X})["y"], X @ W)


def test_a_model_keeps_the_plugin_as_it_was_for_later_plans_and_for_its_copies(doubling):
    model = tw.compile(twins("n"), plugins=[doubling])
    doubling.unlink()
    for each in (model, pickle.loads(pickle.dumps(model))):  # axes of one name that differ need another plan
        assert_matches(each.run({"x": X, "z": X[:1]})["y"], np.concatenate([2 * X @ W, X[:1] @ W]))


def test_a_kernel_that_an_operator_defines_is_as_the_plugin_was():
    (file := Path("mine.py")).write_text("""
import tilework as tw

@tw.operator("", "Softsign")
def twice(x):
    @tw.jit
    def kernel(x, out):
        out.store([0], x.load([0], [8]) * 2)

    kernel[(1,)](x, out := x.new_empty(x.shape))
    return out
""")
    source = model_of("a = Softsign(x)  y = Concat<axis = 0>(a, z)", dict.fromkeys("xz", (np.float32, ["n"])))
    feeds, expected = {"x": X[0], "z": X[1, :1]}, np.append(2 * X[0], X[1, 0])  # which need a later plan
    model = tw.compile(source, plugins=[file])
    edit(file, "* 2", "* 7")
    assert_matches(model.run(feeds)["y"], expected)
    assert_matches(tw.compile(source, plugins=[edit(file, "* 7", "* 2")]).run(feeds)["y"], expected)


# The cache


def test_a_second_start_imports_no_compiler(doubling):
    assert invoke("cache", "warm", "model.onnx", "--plugin", doubling).exit_code == 0
    script = f"""
import sys, numpy, tilework
x = numpy.float32({X.tolist()})
print(tilework.compile("model.onnx", plugins=["mine.py"]).run({{"x": x, "z": x}})["y"].tolist())
print([name for name in ("onnx", "tilework.compiler", "tilework.language") if name in sys.modules])
"""
    values, imported = python("-c", script).stdout.splitlines()
    assert_matches(np.float32(json.loads(values)), np.concatenate([2 * X @ W, X @ W]))
    assert imported == "[]"


def test_an_edit_of_the_same_size_and_time_is_seen(doubling):
    assert [compile_model("model.onnx", plugins=[doubling]).from_cache for _ in range(2)] == [False, True]
    before = doubling.stat()
    os.utime(edit(doubling, "acc * 2", "acc * 3"), ns=(before.st_atime_ns, before.st_mtime_ns))
    check(tw.compile("model.onnx", plugins=[doubling]), 3)


def test_a_plugin_that_reads_a_file_is_never_stale(doubling):
    edit(
        edit(doubling, "acc * 2", "acc * GAIN"),
        "BINDINGS",
        "with open('gain') as f:\n    GAIN = int(f.read())\nBINDINGS",
    )
    for gain in (2, 3):
        Path("gain").write_text(str(gain))
        check(tw.compile("model.onnx", plugins=[doubling]), gain)
    assert "may read other files" in invoke("cache", "warm", "model.onnx", "--plugin", doubling).stderr


def test_a_plugin_that_imports_a_module_is_never_stale(doubling, monkeypatch):
    edit(edit(doubling, "acc * 2", "acc * gains.GAIN"), "BINDINGS", "import gains\nBINDINGS")
    for gain in (2, 3):
        monkeypatch.setitem(sys.modules, "gains", module := types.ModuleType("gains"))
        module.GAIN = gain
        check(tw.compile("model.onnx", plugins=[doubling]), gain)


@pytest.mark.parametrize(
    "text",
    [
        "from mine import GAIN",
        "import pathlib",
        "import numpy as np\nnp.load('x.npy')",
        "import numpy.linalg\nnumpy.load('x.npy')",
        "import numpy as np\nnp.rec.fromfile('x', 'f4')",
        "import numpy as np\ngetattr(np, 'load')('x.npy')",
        "import tilework as tw\ntw.compile('teacher.onnx')",
        "from numpy import *",
        "from numpy.random import rand",
        "def f():\n    import os",
        "__import__('os')",
    ],
)
def test_what_keeps_a_plugin_out_of_the_cache(text):
    Path("impure.py").write_text(text)
    Path("pure.py").write_text("import math, numpy as np\nfrom tilework import jit\nnp.sqrt(math.pi)")
    assert [each.is_self_contained for each in read_plugins(["impure.py", "pure.py"])] == [False, True]


# Plugins that do not fit


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"first",', '"frist",', "no node named 'frist'\nhint: did you mean 'first'.\nhint: a plugin"),
        ('"first",', '"both",', "'both': it is fused into the kernel of 'first'"),
        ('"cpu.matmul"', '"cpu.winograd"', "'first': it runs by cpu.matmul, and not by cpu.winograd"),
        ('{"ROWS": ', '{"ROWS": 100 + ', r"'first': ROWS cannot be \d+; it takes an integer from 1 to 32"),
        ('{"ROWS": ', '{"ROWS": 1.0 * ', "'first': ROWS cannot be"),
        ('{"ROWS": ', '{"ROW": ', "'first': cpu.matmul has no setting 'ROW'; it has ROWS, COLUMNS"),
        ('{"ROWS": ', '{"UNROLL": 2, "ROWS": ', "'first': config cannot set UNROLL"),
        ('{"ROWS": ', '{"x": [], "ROWS": ', "'first', config must be a dict of constants"),
        ('{"matmul": ', '{"gemm": ', "'first': it runs no kernel 'gemm' with this configuration, but matmul"),
        ('"matmul": matmul', '"matmul": len', "'first', kernels must be"),
        ("    row_blocks: Index,", "    blocks: Index,", "'first': its kernel takes 'blocks', but matmul gets only"),
        ("    out: Array,\n", "", "'first': its kernel must take 'out'"),
        ("    PACKED: constexpr,", "    PACKED: constexpr, extra=[],", "'first': .*must be immutable"),
        ("kernels=", 'grids={"matmul": lambda given: given["y"]}, kernels=', r"'first': .*KeyError.*mine.py, line"),
        ("kernels=", 'grids={"matmul": lambda given: (1, 1, 1, 1)}, kernels=', "'first': .*a grid has 1 to 3 sizes"),
        ("BINDINGS = [", "BINDINGS = 2 * [", "'first': another binding replaces its kernel too"),
    ],
)
def test_a_wrong_binding_is_an_error_that_names_the_node(doubling, old, new, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile("model.onnx", plugins=[edit(doubling, old, new)])


def test_two_plugins_for_one_node(doubling):
    with pytest.raises(tw.InputError, match="'first': another binding replaces its kernel too"):
        tw.compile("model.onnx", plugins=[doubling, eject(twins("n"), "first", file="other.py")])


def test_another_model_with_the_same_node_name(doubling):
    with pytest.raises(tw.InputError, match=r"'first': its operands are .*float32\[8, 4\], and not .*float32\[8, 8\]"):
        tw.compile(twins("n", W[:, :4]), plugins=[doubling])
    with pytest.raises(tw.InputError, match=r"'first': it runs by elementwise, and not by cpu.matmul"):
        tw.compile(named(model_of("y = Exp(x)", {"x": (np.float32, [2])}), "first"), plugins=[doubling])


def test_another_precision(doubling):
    with pytest.raises(tw.InputError, match="'first': its operands are"):
        tw.compile("model.onnx", plugins=[doubling], precision="f16")


@pytest.mark.toolchain
def test_another_device(doubling):
    opencl.device()
    with pytest.raises(tw.InputError, match=r"'first': it runs by gpu.matmul, and not by cpu.matmul"):
        tw.compile("model.onnx", plugins=[doubling], device="opencl")


def test_a_tuning_that_does_not_fit_is_not_excused_by_another_of_its_node():
    plugins = [pinned("first", "cpu.matmul", f"{rows}.py", config={"ROWS": rows}) for rows in (2, 0)]
    with pytest.raises(tw.InputError, match="'first': ROWS cannot be 0"):
        tw.compile(twins(), plugins=plugins)


def test_a_mistake_in_the_kernel_has_the_users_line(doubling):
    line = line_of(edit(doubling, "acc * 2", "acc * missing"), "acc * missing")
    with pytest.raises(tw.CompileError, match=rf'(?s)mine.py", line {line}, in matmul.*acc \* missing'):
        tw.compile("model.onnx", plugins=[doubling])


# The tools


@pytest.mark.linux
def test_the_profiler_shows_the_users_lines():
    file = eject(twins(256, sample([256, 256])), "first")
    result = invoke("profile", "model.onnx", "--plugin", file, "--runs", 200, "--threads", 1, "--mode", "pcsampling")
    assert result.exit_code == 0, result.output
    sampled = [path for path, metrics in read("model")[0].items() if metrics.get("num_samples")]
    line = f"{file.absolute()}:{line_of(file, 'acc = tl.dot(a, b, acc')}@register_tile"
    assert {"first" in "/".join(path[:-1]) for path in sampled if path[-1] == line} == {True}


def test_verify_blames_a_wrong_edit(doubling):
    result = invoke("verify", "model.onnx", "--dim", "n=3", "--plugin", doubling)
    assert result.exit_code == 1
    assert "The results part at first, in the compiled kernels." in result.stdout
    assert f"the plugin's kernel is wrong.\nSee matmul in {doubling.absolute()}, line " in result.stdout
    edit(doubling, "acc * 2", "acc")
    assert invoke("verify", "model.onnx", "--dim", "n=3", "--plugin", doubling).exit_code == 0


def test_verify_blames_a_kernel_that_only_the_whole_graph_uses():
    """Alone, the Tanh is a `copy`. Before the convolution it is a `transpose`."""
    w = sample([16, 16, 1, 1], seed=1)
    file = eject(model_of("t = Tanh(x)  y = Conv(t, w)", {"x": (np.float32, [1, 16, 4, 4])}, w=w), "Tanh:t")
    file.write_text(re.sub(r"(out\.store\(.*)\)\n", r"\1 * 2)\n", file.read_text()))
    result = invoke("verify", "model.onnx", "--plugin", file)
    assert result.exit_code == 1
    assert f"the plugin's kernel is wrong.\nSee transpose in {file.absolute()}, line " in result.stdout


@pytest.mark.parametrize("node", ["conv", "softmax"])
def test_verify_blames_a_kernel_that_several_nodes_became(node):
    if node == "conv":
        body = "d = DequantizeLinear(x, s)  v = DequantizeLinear(w, s)  c = Conv(d, v)  y = QuantizeLinear(c, t)"
        constants = {"s": np.float32(0.1), "t": np.float32(1), "w": trained_weights([8, 8, 1, 1], 20)}
        model = named(model_of(body, {"x": (np.uint8, [1, 8, 2, 2])}, **constants), "d", "v", "conv", "q")
    else:
        body = "k = Transpose<perm = [0, 2, 1]>(x)  p = MatMul(x, k)  s = Softmax(p)  y = MatMul(s, x)"
        model = named(model_of(body, {"x": (np.float32, [1, 4, 4])}), "keys", "scores", "softmax", "values")
    file = eject(model, node)
    file.write_text(re.sub(r"(out\.store\(.*)\)\n", r"\1 * 2)\n", file.read_text()))
    result = invoke("verify", "model.onnx", "--plugin", file)
    assert result.exit_code == 1
    assert "the plugin's kernel is wrong" in result.stdout


@pytest.mark.parametrize(("listed", "computed"), [("3", 3), ("1", 1), ("?", 1)])
def test_a_node_of_which_one_row_is_read_has_the_rows_that_its_binding_lists(listed, computed):
    body = "a = MatMul(x, w)  y = Gather(a, at)"
    model = named(model_of(body, {"x": (np.float32, [3, 8])}, w=W, at=np.array(2)), "product", "pick")
    file = edit(eject(model, "product"), STORE, STORE.replace("acc", "acc * 2"))
    edit(file, '"float32[1, 8]"', f'"float32[{listed}, 8]"')
    compiled, compilation = observed(model, plugins=[file])
    np.testing.assert_allclose(compiled.run({"x": X})["y"], 2 * X[2] @ W, atol=1e-5)
    assert [each.choice.node.shape[0] for each in compilation.launches if each.is_replaced] == [computed]
