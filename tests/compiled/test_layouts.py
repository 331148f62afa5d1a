"""The order in which a tensor is stored follows the order in which it is made."""

import pytest

from tilework.compiler.layouts import Layout
from tilework.core.symbolic import symbol, typical

BATCH, SAMPLES = symbol("batch"), symbol("samples")


@pytest.mark.parametrize("length", [SAMPLES, SAMPLES // 320 - 1, SAMPLES // 100, SAMPLES - BATCH], ids=str)
@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1], [2, 0, 1]], ids=str)
def test_the_order_of_a_dense_tensor_is_found_whatever_its_sizes(length, order):
    shape = (BATCH, 48, length)
    assert Layout.dense(shape, order).memory_order(shape) == order
    assert typical(length) > 0


def test_an_enlarged_image_keeps_its_channels_last():
    spread, doubled = (1, 16, 5, 1, 7, 1), (1, 16, 5, 2, 7, 2)
    layout = Layout.dense(spread, [0, 2, 3, 4, 5, 1]).broadcast(spread, doubled)
    assert layout.natural_order((1, 16, 10, 14)) == [0, 2, 3, 1]


def test_a_broadcast_operand_decides_no_order():
    assert Layout.dense((1, 16, 1)).broadcast((1, 16, 1), (1, 16, 9)).natural_order((1, 16, 9)) is None
