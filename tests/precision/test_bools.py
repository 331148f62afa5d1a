"""Cast to bool is `x != 0` before any narrowing, and a stored bool is the byte 0 or 1."""

import numpy as np
import pytest
from onnx import helper

import tilework as tw
from small_models import model_of

PRECISIONS = [None, "f32", "f16", "bf16"]
FLOATS = [0.0, -0.0, 0.01, -1, 256, 1e-30, 2**32, -(2**63), np.inf, -np.inf, np.nan]
VALUES = {
    "f16": np.float16([0.0, -0.0, 0.01, -1, 256, 6e-8, np.inf, np.nan]),
    "f32": np.float32(FLOATS),
    "f64": np.float64([*FLOATS, 1e-300, 5e-324, 1e300]),
    "i32": np.int32([0, -1, 256, 65536, -(2**31)]),
    "i64": np.int64([0, -1, 256, 2**32, -(2**63)]),
}


def with_outputs(model, names):
    del model.graph.output[:]
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    return model


@pytest.mark.parametrize("precision", PRECISIONS)
def test_cast_to_bool(every_device, precision):
    """Each type at run time, as a constant and from a table; stored as it is, and fused into what follows."""
    joined = {way: ", ".join(f"{way}_{name}" for name in VALUES) for way in ("given", "known", "found")}
    body = "".join(
        f"""given_{name} = Cast<to = 9>({name})  known_{name} = Cast<to = 9>(constant_{name})
        row_{name} = Gather(table_{name}, row)  found_{name} = Cast<to = 9>(row_{name})
        """
        for name in VALUES
    )
    body += f"""stored = Concat<axis = 0>({", ".join(joined.values())})
        again = Cast<to = 9>(f32)  number = Cast<to = 1>(again)  fused = Add(number, number)"""
    constants = {f"constant_{name}": x for name, x in VALUES.items()}
    constants |= {f"table_{name}": np.stack([np.ones_like(x), x]) for name, x in VALUES.items()}
    inputs = {name: (x.dtype, x.shape) for name, x in VALUES.items()} | {"row": (np.int64, [])}
    model = tw.compile(with_outputs(model_of(body, inputs, **constants), ["stored", "fused"]), precision=precision)
    results = model.run(VALUES | {"row": np.int64(1)})
    expected = [int(x != 0) for values in VALUES.values() for x in values.tolist()]
    assert results["stored"].dtype == np.bool_
    assert results["stored"].view(np.uint8).tolist() == expected * 3
    assert results["fused"].tolist() == [2 * (x != 0) for x in FLOATS]


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_product_that_is_tested_for_zero_is_not_narrowed(device, precision):
    model = model_of(
        "p = MatMul(x, w)  y = Cast<to = 9>(p)", {"x": (np.float32, [2, 2])}, w=np.float32([[1, 0], [0, 1e-30]])
    )
    found = tw.compile(model, precision=precision).run({"x": np.float32([[1e-30, 0], [0, 1]])})["y"]
    assert found.tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize("precision", [None, "f16"])
def test_other_bytes_in_a_bool_count_as_true(every_device, precision):
    raw = np.uint8([0, 1, 2, 128, 255, 0, 254, 64])
    body = """same = Identity(x)  opposite = Not(x)  number = Cast<to = 2>(x)  equal = Equal(x, true)
        picked = Gather(x, every)  known = And(constant, true)  as_it_is = Identity(constant)"""
    names = ["same", "number", "equal", "picked", "known", "as_it_is", "opposite"]
    model = model_of(body, {"x": (np.bool_, [8])}, true=True, every=np.arange(8), constant=raw.view(np.bool_))
    results = tw.compile(with_outputs(model, names), precision=precision).run({"x": raw.view(np.bool_)})
    truth = (raw != 0).astype(int)
    expected = dict.fromkeys(names, truth.tolist()) | {"opposite": (1 - truth).tolist()}
    assert {name: x.view(np.uint8).tolist() for name, x in results.items()} == expected


def test_a_bool_that_passes_between_blocks_is_normalized(cpu):
    body = "places = NonZero(x)  same = Identity(x)"
    model = tw.compile(with_outputs(model_of(body, {"x": (np.bool_, [3])}), ["places", "same"]))
    results = model.run({"x": np.uint8([2, 0, 255]).view(np.bool_)})
    assert (results["places"].tolist(), results["same"].view(np.uint8).tolist()) == ([[0, 2]], [1, 0, 1])
