import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from fault_cases import build, floats
from tilework import InputError
from tilework.compat import onnx_backend

A, B = floats(2, 3), floats(2, 3, seed=1)
MODEL = build("(float[n,3] a, float[n,3] b) => (float[n,3] sum, float[n,3] gap) { sum = Add(a, b) gap = Sub(a, b) }")


def test_inputs_go_by_position_or_name_and_so_do_outputs():
    prepared = onnx_backend.prepare(MODEL)
    assert_array_equal(prepared.run([A, B]), [A + B, A - B])
    assert_array_equal(prepared.run({"b": B, "a": A})["gap"], A - B)
    assert_array_equal(onnx_backend.run_model(MODEL, (A, B))[0], A + B)


@pytest.mark.parametrize(
    ("inputs", "message"), [([A], "no value was given for 'b'"), ([A, B, B], "3 inputs were given")]
)
def test_a_wrong_number_of_inputs(inputs, message):
    with pytest.raises(InputError, match=message):
        onnx_backend.prepare(MODEL).run(inputs)


def test_run_node():
    assert_array_equal(onnx_backend.run_node(onnx.helper.make_node("Mul", ["a", "b"], ["y"]), [A, B])[0], A * B)
    join = onnx.helper.make_node("ConcatFromSequence", ["parts"], ["y"], axis=0)
    assert_array_equal(onnx_backend.run_node(join, [[A, B]])[0], np.concatenate([A, B]))


def test_devices():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("ABACUS")
