"""Device arrays pass in and out of a model without a copy."""

import gc
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tilework as tw
from drivers import emulator
from foreign_arrays import Foreign
from small_models import assert_matches, compiled, sample
from tilework.backends.gpu import dlpack
from tilework.backends.streams.adapter import StreamAdapter

pytestmark = pytest.mark.toolchain
ON_THE_HOST = 1


def consume(array):
    """What NumPy makes of the capsule. Its address is the device's, so the elements must be read by `contents`."""
    tensor = dlpack._tensor_in(capsule := array.__dlpack__(stream=1))
    assert (tensor.device_type, tensor.device_id) == array.__dlpack_device__()
    tensor.device_type, tensor.device_id = ON_THE_HOST, 0
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))


def contents(device, consumed):
    host = np.empty(consumed.shape, consumed.dtype)
    device.queue().read(device.wrap(consumed.ctypes.data, host.nbytes), host).wait()
    return host


@pytest.fixture
def add(gpu):
    return compiled("y = Add(a, b)", {"a": (np.float32, ["n", 6]), "b": (np.float32, ["n", 6])})


def test_nothing_is_copied(gpu, add, monkeypatch):
    a, b = sample([5, 6]), sample([5, 6], seed=1)
    feeds = {"a": Foreign(gpu, a), "b": Foreign(gpu, b)}
    with monkeypatch.context() as patch:
        for transfer in ("read", "write", "enqueue"):
            patch.setattr(StreamAdapter, transfer, None)
        y = add.run(feeds)["y"]
        consumed = consume(y)
    assert_matches(contents(gpu, consumed), a + b)
    assert_matches(np.asarray(y), a + b)
    assert y.__dlpack_device__() == feeds["a"].__dlpack_device__()
    assert len(feeds["a"].streams) == 1
    assert feeds["a"].streams[0] > 2  # the numbers below stand for default streams


def test_a_result_feeds_the_next_run_beside_a_host_array(gpu, add):
    a = sample([5, 6])
    y = Foreign(gpu, a)
    for _ in range(4):
        y = add.run({"a": y, "b": a})["y"]
    assert_matches(np.asarray(y), 5 * a)


def test_a_consumer_keeps_its_result_from_being_used_again(gpu, add):
    a = sample([5, 6])
    y = add.run({"a": Foreign(gpu, a), "b": a})["y"]
    consumed, alive = consume(y), weakref.ref(y)
    del y
    gc.collect()
    add.run({"a": Foreign(gpu, -a), "b": a})
    assert_matches(contents(gpu, consumed), 2 * a)
    del consumed
    assert alive() is None


def test_a_result_is_not_used_again_while_a_consumers_work_on_it_is_queued(gpu, add):
    a, theirs, copy = sample([5, 6]), gpu.queue(), np.empty((5, 6), np.float32)
    consumed = consume(add.run({"a": Foreign(gpu, a), "b": a})["y"])
    event = theirs.read(gpu.wrap(address := consumed.ctypes.data, copy.nbytes), copy)
    del consumed
    assert consume(add.run({"a": Foreign(gpu, -a), "b": a})["y"]).ctypes.data == address
    event.wait()
    assert_matches(copy, 2 * a)


@pytest.mark.parametrize("rows", [0, 1, 4])
def test_a_slice_of_rows(gpu, add, rows):
    a = sample([5, 6])
    y = add.run({"a": Foreign(gpu, a, lambda x: x[1 : 1 + rows]), "b": a[:rows]})["y"]
    assert_matches(np.asarray(y), a[1 : 1 + rows] + a[:rows])
    assert consume(y).shape == (rows, 6)


def test_bytes_that_start_between_words(gpu):
    x, w = sample([25], np.int8), sample([8, 5], np.int8, 1)
    model = compiled("y = MatMulInteger(x, w)", {"x": (np.int8, [3, 8])}, w=w)
    y = model.run({"x": Foreign(gpu, x, lambda whole: whole[1:].reshape(3, 8))})["y"]
    assert_matches(np.asarray(y), x[1:].reshape(3, 8).astype(np.int64) @ w, np.int32)


def test_host_inputs_that_overlap_by_an_odd_number_of_bytes(open_gpu):
    open_gpu("cuda:0")
    x, w = sample([25], np.int8), sample([8, 5], np.int8, 1)
    a, b = x[:-1].reshape(3, 8), x[1:].reshape(3, 8)
    body = "p = MatMulInteger(a, w) q = MatMulInteger(b, w) y = Sub(p, q)"
    model = compiled(body, dict.fromkeys("ab", (np.int8, [3, 8])), w=w)
    assert_matches(model.run({"a": a, "b": b})["y"], (a.astype(np.int64) - b) @ w, np.int32)


@pytest.mark.parametrize(
    "body",
    ["y = Neg(x)", "y = If(c) <then_branch = a () => (t) { t = Neg(x) }, else_branch = b () => (e) { e = Abs(x) }>"],
)
def test_bfloat16_keeps_its_type_both_ways(gpu, body):
    x = sample([7], ml_dtypes.bfloat16)
    model = compiled(body, {"x": (x.dtype, [7]), "c": (bool, [])})
    on_device = dlpack.joined(gpu, [x], x.shape)
    y = model.run({"x": on_device, "c": True})["y"]
    assert_matches(np.asarray(y), -x, x.dtype)
    tensor = dlpack._tensor_in(capsule := y.__dlpack__())
    assert (tensor.code, tensor.bits, bool(capsule)) == (4, 16, True)  # DLPack's kDLBfloat
    assert_matches(np.asarray(model.run({"x": y, "c": True})["y"]), x, x.dtype)


@pytest.mark.parametrize(
    ("whole", "view", "words"),
    [
        (sample([6, 6]), np.transpose, "must be contiguous"),
        (sample([6, 6], np.float64), np.asarray, "is float64, but the model takes float32"),
        (sample([6, 6], np.complex64), np.asarray, "complex64 is not supported"),
        (sample([6, 7]), np.asarray, r"has shape \(6, 7\)"),
    ],
)
def test_a_wrong_array_is_refused(gpu, add, whole, view, words):
    with pytest.raises(tw.InputError, match=words):
        add.run({"a": Foreign(gpu, whole, view), "b": sample([6, 6])})


def test_an_array_that_its_library_will_not_share_is_refused(gpu, add):
    def refuse(**options):
        raise BufferError("it requires a gradient")

    a = SimpleNamespace(__dlpack_device__=Foreign(gpu, sample([1])).__dlpack_device__, __dlpack__=refuse)
    with pytest.raises(tw.InputError, match="requires a gradient"):
        add.run({"a": a, "b": sample([6, 6])})


def test_an_array_on_another_gpu_is_refused(open_gpu):
    other = open_gpu("cuda:1")
    open_gpu("cuda:0")
    model = compiled("y = Add(a, b)", {"a": (np.float32, ["n", 6]), "b": (np.float32, ["n", 6])})
    with pytest.raises(tw.InputError, match=r"another GPU.*cuda:0"):
        model.run({"a": Foreign(other, sample([6, 6])), "b": sample([6, 6])})


def test_torch_on_a_real_gpu(open_gpu):
    if not emulator.real_devices("cuda"):
        pytest.skip("PyTorch does not run on the test driver")
    torch = pytest.importorskip("torch")
    open_gpu("cuda:0")
    model = compiled("y = Relu(x)", {"x": (np.float32, ["n", "n"])})
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(4096, 4096, device="cuda")
        x = x @ x  # still under way as the model starts
        y = torch.from_dlpack(model.run({"x": x})["y"])
        assert y.is_cuda
        assert torch.equal(y, x.relu())
