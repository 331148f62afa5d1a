"""A session goes on to its next provider when one cannot load the model."""

from types import SimpleNamespace

import pytest
from numpy.testing import assert_array_equal

import tilework as tw
import tilework.compat.onnxruntime as ort
from fault_cases import build, floats
from tilework import runtime
from tilework.compat.onnxruntime import session
from tilework.runtime import discovery, survey

MODEL, X = build("(float[n,3] x) => (float[n,3] y) { y = Neg(x) }").SerializeToString(), floats(2, 3)
CUDA, OPENCL, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "OpenCL", "CPU"))


@pytest.fixture
def failures(monkeypatch):
    """A machine with two GPUs. A compile raises what this dict has for its device, or else is one for the CPU."""
    found, errors = dict.fromkeys(discovery.GPU_KINDS, "absent"), {}
    for kind in ("cuda", "opencl"):
        found[kind] = [runtime.Device(SimpleNamespace(kind=kind, index=0, is_gpu=True, missing_compiler=None))]

    def compile(source, device, **options):
        if device in errors:
            raise errors[device]
        return tw.compile(source, "cpu", **options)

    monkeypatch.setattr(discovery, "_found", found)
    monkeypatch.setattr(session, "compile", compile)
    return errors


@pytest.mark.parametrize(("failing", "chosen"), [(["cuda:0"], [OPENCL, CPU]), (["cuda:0", "opencl:0"], [CPU])])
@pytest.mark.parametrize("kind", [tw.DeviceError, tw.CompileError])
def test_the_next_provider_is_tried(failures, failing, chosen, kind):
    failures.update(dict.fromkeys(failing, kind("it does not fit")))
    with pytest.warns(UserWarning, match="cannot load the model, so it is passed over: it does not fit") as caught:
        made = ort.InferenceSession(MODEL, providers=[CUDA, OPENCL])
    assert [each.filename for each in caught] == [__file__] * len(failing)
    assert made.get_providers() == chosen
    assert_array_equal(made.run(None, {"x": X}), [-X])


def test_fallback_can_be_turned_off(failures):
    failures["cuda:0"] = tw.DeviceError("it does not fit")
    with pytest.raises(ort.EPFail, match="does not fit"):
        ort.InferenceSession(MODEL, providers=[CUDA, CPU], enable_fallback=0)
    made = ort.InferenceSession(MODEL, providers=[OPENCL])
    made.disable_fallback()
    with pytest.raises(ort.EPFail, match="does not fit"):
        made.set_providers([CUDA, CPU])
    assert made.get_providers() == [OPENCL, CPU]


def test_a_faulty_model_or_a_device_from_the_environment_is_not_tried_again(failures, monkeypatch):
    failures.update({"cuda:0": tw.ModelError("no such operator"), "opencl:0": tw.DeviceError("it does not fit")})
    with pytest.raises(ort.Fail, match="no such operator"):
        ort.InferenceSession(MODEL, providers=[CUDA, CPU])
    monkeypatch.setenv("TILEWORK_DEVICE", "opencl")
    with pytest.raises(ort.EPFail, match="does not fit"):
        ort.InferenceSession(MODEL)


def test_a_machine_with_no_driver_starts_no_process(monkeypatch):
    def absent():
        raise tw.DeviceError("absent")

    monkeypatch.setattr(discovery, "_found", {})
    for kind in discovery.GPU_KINDS:
        monkeypatch.setattr(discovery.adapter_module(kind), "find_driver", absent)
    monkeypatch.delattr(survey, "_ask_child")
    assert (ort.get_available_providers(), discovery._found) == ([CPU], {})
