"""PyTorch's modules and programs through `tilework.compile`, and `torch.compile` with Tilework as its back end."""

import copy
import gc
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn import functional
from transformers import AutoModel

import tilework as tw
import zoo
from manual import run_python
from tilework.compat.pytorch.checksums import Checksums


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer, self.norm = nn.Embedding(10, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.register_buffer("scale", torch.rand(8))

    def forward(self, ids):
        heads = self.norm(self.layer(self.words(ids))).unflatten(2, (2, 4)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return attended.transpose(1, 2).flatten(2) * self.scale + torch.tensor([0.5, 1.5]).repeat(4)


IDS = torch.tensor([[1, 2, 3], [4, 5, 0]])


@pytest.fixture(autouse=True)
def inference(caplog):
    torch.manual_seed(0)
    torch.compiler.reset()
    caplog.set_level(logging.DEBUG, "tilework")
    with torch.no_grad():
        yield


@pytest.fixture
def built(caplog):
    """Counts the models that have been compiled or loaded so far."""
    return lambda: sum(x.startswith(("compiled torch.compile", "loaded torch.compile")) for x in caplog.messages)


def compiled(function, **options):
    return torch.compile(function, backend="tilework", **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def only_result(model, **feeds):
    (result,) = model.run(feeds).values()
    return torch.from_numpy(result)


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = run_python("docs/pytorch.md")
    assert_close(found["y"], found["module"](found["x"]))
    assert_close(only_result(found["flexible"], input=found["x"][:3]), found["y"][:3])


# tilework.compile


def test_a_module_is_compiled_with_the_weights_that_it_has_then():
    module = Network().eval()
    first, before = tw.compile(module, example=(IDS,)), module(IDS)
    module.layer.weight.data.mul_(3)
    assert_close(only_result(tw.compile(module, example={"ids": IDS}), ids=IDS), module(IDS))
    assert_close(only_result(pickle.loads(pickle.dumps(first)), ids=IDS), before)


def test_programs_keep_their_dynamic_shapes():
    module, sizes = Network().eval(), {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(module, (IDS,), dynamic_shapes=[sizes])
    for model in map(tw.compile, (program, torch.onnx.export(program, verbose=False))):
        for ids in (IDS, torch.randint(10, (1, 7))):
            assert_close(only_result(model, ids=ids), module(ids))


def test_weights_too_large_for_a_message_go_through_a_folder_that_is_removed(monkeypatch, tmp_path):
    monkeypatch.setattr("tilework.api.torch_export._MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    module, x = nn.Linear(64, 64).eval(), torch.randn(2, 64)
    model = tw.compile(module, example=x)
    assert_close(only_result(model, input=x), module(x))
    assert list(tmp_path.glob("tilework-*/weights"))
    del model
    gc.collect()
    assert not list(tmp_path.glob("tilework-*"))


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_what_cannot_be_compiled_is_explained():
    x = torch.randn(4, 3)
    with pytest.raises(tw.InputError, match=r"example=\(x,\)"):
        tw.compile(nn.ReLU())
    with pytest.raises(tw.InputError, match="not Tensor"):
        tw.compile(x)
    with pytest.raises(tw.InputError, match="has its shapes already"):
        tw.compile(torch.export.export(nn.ReLU(), (x,)), example=(x,))
    with pytest.raises(tw.ModelError, match="cannot export the module Linear to ONNX: RuntimeError"):
        tw.compile(nn.Linear(5, 5).eval(), example=(x,))
    with pytest.raises(tw.ModelError, match=r"changes its own 'running_mean'.*\n.*eval"):
        tw.compile(nn.BatchNorm1d(3), example=(x,))


# torch.compile


def test_one_compile_serves_every_shape(built):
    module = Network().eval()
    fast = compiled(module, dynamic=True)
    for shape in [(2, 3), (5, 9), (3, 40), (4, 4)]:
        ids = torch.randint(10, shape)
        assert_close(fast(ids), module(ids))
    assert built() == 1


def test_minilm_as_transformers_has_it(built):
    module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=1).eval()
    fast = compiled(module, dynamic=True)
    for shape in [(3, 20), (5, 77), (2, 2)]:
        tokens = {name: torch.from_numpy(x) for name, x in zoo.tokens(*shape).items()}
        tokens["attention_mask"][0, -1] = 0
        assert_close(dict(fast(**tokens)), dict(module(**tokens)))
    assert built() == 1


def test_a_branch_on_a_size_and_integer_arguments_are_followed():
    def function(x, start):
        y = x[start:] * start if len(x) > 5 else x - len(x)
        return y, len(y) * 2, None, x

    fast = compiled(function, dynamic=True)
    for length, start in [(3, 2), (8, 2), (9, 4), (5, 3)]:
        x = torch.randn(length, 2)
        assert_close(fast(x, start), function(x, start))


def test_dynamic_integers_are_divided_as_in_python(built):
    def function(x, n):
        padded = functional.pad(x, (0, -(-len(x) // 4) * 4 - len(x)))
        return padded, x[: len(x) // 2], x * (n // 2), x * (100 // n), (3 - len(x)) // 2

    fast = compiled(function, dynamic=True)
    for length, n in [(5, 7), (6, -3), (9, -7), (23, 4)]:
        x = torch.randn(length)
        assert_close(fast(x, n), function(x, n))
    assert built() <= 2  # the sign of a size may take a variant, but its remainder does not


def test_a_float_argument_may_change():
    fast, x = compiled(lambda x, factor: x * factor), torch.randn(3)
    for factor in (0.5, 1.5, 2.5):
        assert_close(fast(x, factor), x * factor)


def test_no_change_to_a_weight_is_missed(monkeypatch, built):
    monkeypatch.setattr("tilework.compat.pytorch.compiled_graph.CHANGES_BEFORE_FEEDING", 100)
    module = Network().eval()
    weight, fast = module.layer.weight, compiled(module)
    early_view = weight.detach().numpy()
    changes = [
        lambda: weight.mul_(2),
        lambda: weight.data[3, 5].add_(1),
        lambda: np.negative(early_view, out=early_view),
        lambda: weight.data.copy_(weight.flip(0)),  # the same values in another order
        lambda: module.load_state_dict(Network().state_dict()),
        lambda: setattr(weight, "data", torch.randn(8, 8)),
        lambda: module.scale.data.add_(1),
        lambda: torch.utils.swap_tensors(module.norm.bias, nn.Parameter(torch.randn(8))),
        lambda: module.load_state_dict(Network().state_dict(), assign=True),
        lambda: setattr(module.layer, "bias", nn.Parameter(torch.randn(8))),
    ]
    fast(IDS)
    for done, change in enumerate(changes):
        change()
        for _ in range(2):
            assert_close(fast(IDS), module(IDS))
        assert built() == done + 2
    module.words.weight.data.neg_()  # a table is read in place
    module.layer.weight.data = module.layer.weight.data.clone()  # it only moves
    assert_close(fast(IDS), module(IDS))
    assert built() == len(changes) + 1


def test_a_weight_that_keeps_changing_becomes_an_input(built):
    module, x = nn.Linear(8, 8), torch.randn(2, 8)
    fast = compiled(module)
    for _ in range(6):
        assert_close(fast(x), module(x))
        module.weight.data.add_(1)
    assert built() == 3
    module.bias.data.add_(1)
    assert_close(fast(x), module(x))


def test_modules_that_share_a_graph_keep_their_own_weights(monkeypatch, built):
    monkeypatch.setattr("tilework.compat.pytorch.compiled_graph.MOST_WEIGHT_SETS", 2)
    modules, x = [nn.Linear(8, 8) for _ in range(4)], torch.randn(2, 8)
    fast = compiled(lambda module, x: module(x))
    for module in modules * 2:
        assert_close(fast(module, x), module(x))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(torch.no_grad()(lambda module: fast(module, x)), modules * 20))
    assert_close(results, [module(x) for module in modules * 20])
    assert built() == 3


def test_a_call_that_needs_gradients_is_refused_and_others_still_run():
    module, x = nn.Linear(8, 8), torch.randn(2, 8)
    fast = compiled(module)
    with torch.enable_grad():
        with pytest.raises(tw.InputError, match=r"needs gradients.*\n.*no_grad"):
            fast(x)
        with pytest.raises(tw.InputError, match="needs gradients"):
            compiled(lambda x, out: (out.add_(module(x)), None)[1])(x, torch.zeros(2, 8))
        with torch.inference_mode():
            assert_close(fast(x), module(x))
        module.requires_grad_(False)
        assert_close(fast(x), module(x))
        with pytest.raises(tw.InputError, match="needs gradients"):
            fast(x.clone().requires_grad_())


def test_changes_to_inputs_and_buffers_are_written_back(built):
    module, fast_module = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    fast = compiled(lambda x: fast_module(x.mul_(2)))
    for _ in range(3):
        x, same = (x := torch.randn(4, 3)), x.clone()
        assert_close((fast(x), x), (module(same.mul_(2)), same))
        assert_close(fast_module.state_dict(), module.state_dict())
    assert built() == 1


def test_layouts_and_aliases_are_as_in_eager_mode():
    def function(x):
        y = x + 1
        return y, y[:, 1:], y.permute(0, 2, 3, 1).view(-1), x[0], *(2 * x).split(2, dim=2), y

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    torch._dynamo.mark_dynamic(x, 3)
    results, expected = compiled(function)(x), function(x)
    torch.testing.assert_close(results, expected, check_stride=True)
    results[0].zero_()
    assert not any(results[at].any() for at in (1, 2, -1))
    assert results[3].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("written", [lambda x: x, lambda x: x.T.mul_(2).T, lambda x: x[1:].add_(1)])
def test_views_of_an_input_at_dynamic_places_are_right(written):
    def function(x):
        return written(x), x.narrow(1, -2, 2), x[len(x) // 2 :].T, x[:, x.shape[1] - 3], *x.chunk(2)

    fast = compiled(function, dynamic=True)
    for shape, start in [((6, 5), 0), ((9, 7), 2)]:
        whole = torch.randn(shape)
        x, same = whole[start:, start:], whole.clone()[start:, start:]
        results = fast(x)
        assert_close((results, x), (function(same), same))
        x.zero_()
        assert not any(each.any() for each in results)


def test_a_graph_may_only_take_views():
    x = torch.randn(3, 4)
    torch.testing.assert_close(compiled(lambda x: x.T[1:])(x), x.T[1:], check_stride=True)


def test_graph_breaks_and_sizes_from_data():
    def function(x):
        y = x.sin()
        return y[y > 0].cos() if y.sum() > 0 else y.exp()

    fast = compiled(function)
    for x in (torch.tensor([1.0, -0.5, 2.0]), torch.tensor([-1.0, -2.0, 0.5])):
        assert_close(fast(x), function(x))


def test_attention_with_shared_heads_and_a_query_that_sees_no_key():
    def function(x, mask):
        attend = functional.scaled_dot_product_attention
        shared = attend(x, x[:, :2], x[:, :2], is_causal=True, enable_gqa=True)
        return attend(x, x, x, attn_mask=mask), attend(x, x, x, attn_mask=mask.float().log()), shared

    x, mask = torch.randn(2, 4, 5, 8), torch.ones(5, 5).tril(-1).bool()
    assert_close(compiled(function)(x, mask), function(x, mask))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def through_tilework_compile(function):
    return lambda x: [*map(torch.from_numpy, tw.compile(Function(function).eval(), example=x).run({"x": x}).values())]


both_ways = pytest.mark.parametrize("fast", [compiled, through_tilework_compile])


@both_ways
def test_constants_near_zero_and_one_are_kept(fast):
    def function(x):
        return [x / (x.abs() + 1e-8), (x + 1e-12).log(), x - 1e-9, x * 1.000005, x / 0.999995]

    x = torch.tensor([0.0, 1e-9, 2.0])
    torch.testing.assert_close(fast(function)(x), function(x), rtol=1e-6, atol=0)


@both_ways
def test_arithmetic_is_pytorchs_at_the_edges(fast):
    def function(x):
        y, products = x[:, None], torch.ones(1, len(x), 2)
        return [
            *(each(x) for each in (torch.log1p, torch.expm1, torch.sign, torch.signbit, functional.logsigmoid)),
            *(each(x, y) for each in (torch.atan2, torch.logaddexp, torch.logaddexp2, torch.xlogy, torch.copysign)),
            *(x % y, x % 0.1, 7 % x, x // y, x // 0.1, torch.div(x, 0.1, rounding_mode="floor")),
            torch.logcumsumexp(x[3:], 0),
            torch.addmm(x, products[0], products[0].T, beta=0, alpha=2),
            torch.baddbmm(x, products, products.mT, beta=0),
        ]

    x = torch.tensor([torch.nan, torch.inf, -torch.inf, -200, -3, -0.0, 0, 1e-9, -1e-5, 0.5, 1, 200])
    torch.testing.assert_close(fast(function)(x), function(x), rtol=1e-5, atol=1e-30, equal_nan=True)


@both_ways
def test_integers_are_divided_exactly(fast):
    def function(x):
        pairs = [(x, x[:, None]), (x, 2)]
        return [x % 3, x // -3, *(torch.div(*pair, rounding_mode=way) for pair in pairs for way in ("floor", "trunc"))]

    x = torch.tensor([2**24 + 3, -(2**40) - 1, 2**62 + 1, -7, 2])
    torch.testing.assert_close(fast(function)(x), function(x), rtol=0, atol=0)


@both_ways
def test_a_scatter_takes_means(fast):
    def function(x):
        index = torch.tensor([[0, 1, 1], [0, 1, 2]])
        ways = [(x, "mean"), (x.long(), "mean"), (x, "amax")]
        return [y.scatter_reduce(0, index, -y, way, include_self=own) for y, way in ways for own in (True, False)]

    x = torch.randn(3, 4) * 10
    assert_close(fast(function)(x), function(x))


def test_draws_follow_their_weights_and_repeat_only_with_replacement():
    weights = torch.tensor([0.1, 0.6, 0.0, 0.3]).repeat(4000, 1)
    distinct, repeated, one = compiled(lambda x: (x.multinomial(3), x.multinomial(3, True), x[0].multinomial(1)))(
        weights
    )
    assert (distinct.sort().values == torch.tensor([0, 1, 3])).all()
    assert one.shape == (1,)
    for drawn in (distinct[:, 0], repeated[:, 2]):
        torch.testing.assert_close(drawn.bincount() / len(drawn), weights[0], rtol=0, atol=0.05)


def test_arguments_that_the_exporter_ignores_are_refused():
    x = torch.randn(1, 1, 7, 7)
    with pytest.raises(tw.ModelError, match="label_smoothing"):
        through_tilework_compile(lambda x: functional.cross_entropy(x, x.argmax(1), label_smoothing=0.1))(x[0, 0])
    with pytest.raises(tw.ModelError, match="attention's scale"):
        through_tilework_compile(lambda x: functional.scaled_dot_product_attention(x, x, x, scale=-1.0))(x)
    with pytest.raises(tw.ModelError, match="divisor_override"):
        tw.compile(nn.AvgPool2d(2, divisor_override=3).eval(), example=x)
    with pytest.raises(BackendCompilerFailed, match=r"scale_factor=0\.5"):
        compiled(lambda x: functional.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True))(x)


def test_a_graph_is_recorded_with_the_names_of_its_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWORK_RECORD", str(tmp_path))
    expected = compiled(module := Network().eval())(IDS)
    (record,) = tmp_path.iterdir()
    feeds = dict(np.load(record / "requests/0.npz"))
    np.testing.assert_equal(feeds, {"ids": IDS.numpy(), "words_weight": module.words.weight.numpy()})
    assert_close(only_result(tw.compile(record / "model.onnx"), **feeds), expected)


def test_bfloat16_and_options():
    module, x = nn.Linear(16, 8).bfloat16(), torch.randn(2, 16).bfloat16()
    torch.testing.assert_close(compiled(module, options={"threads": 1})(x), module(x))
    with pytest.raises(BackendCompilerFailed, match="no option 'thread'"):
        compiled(copy.deepcopy(module).float(), options={"thread": 1})(x.float())


def test_an_operator_that_onnx_lacks_is_an_error_and_never_runs_in_torch():
    with pytest.raises(BackendCompilerFailed, match=r"ModelError: PyTorch cannot export.*linalg_eigh"):
        compiled(lambda x: torch.linalg.eigh(x)[0])(torch.eye(3))


def test_checksums_see_every_byte_of_their_ranges_and_no_other_word():
    memory = np.random.default_rng(0).integers(256, size=40_000, dtype=np.uint8)
    spans = [(0, 0), (5, 2), (16, 131), (400, 2 * 16384 + 260)]
    checksums = Checksums([(memory.ctypes.data + start, length) for start, length in spans], None)
    before = checksums.by_range(checksums.read())
    for at in [*range(420), *range(16700, 16900), *range(33100, 33500)]:
        memory[at] ^= 0x80
        seen = [now != then for now, then in zip(checksums.by_range(checksums.read()), before, strict=True)]
        memory[at] ^= 0x80
        assert seen == [length > 0 and start // 4 <= at // 4 <= (start + length - 1) // 4 for start, length in spans]
