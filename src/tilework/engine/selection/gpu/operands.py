"""Puts a product's operands in the form that its GPU kernel reads."""

import numpy as np

from tilework.core import dtypes
from tilework.engine.formulas import Apply, Formula
from tilework.engine.selection.operands import WORD, as_words, constant_value, laid_out, stored_weights, word_type
from tilework.engine.steps import Steps, is_cheap
from tilework.graph.nodes import BYTES


def as_halves(steps: Steps, *operands: Formula) -> list[Formula]:
    """The operands of a float32 product as float16, if all of them are exactly that. The sums stay float32."""
    halves = []
    for x in sorted(operands, key=lambda x: x.view is not None):  # a constant is the slowest to judge
        value = constant_value(x)
        if x.terms[-1] == Apply("cast", dtypes.float32, (len(x.terms) - 2,)) and x.terms[-2].dtype == dtypes.float16:
            halves.append((x, Formula(x.shape, x.terms[:-1], x.origin)))
        elif halves and value is not None and x.dtype == dtypes.float32 and _fits_in_halves(value):
            halves.append((x, steps.constant(value.astype(np.float16))))
        else:
            return list(operands)
    return [dict(halves)[x] for x in operands]


def _fits_in_halves(value: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return bool((value.astype(np.float16) == value).all())


def along_last_axis(steps: Steps, x: Formula) -> Formula:
    """An operand that is summed along its last axis: bytes as words, and a constant laid out that way now."""
    value = constant_value(x)
    if value is not None and x.dtype in BYTES:
        whole = np.pad(value, [(0, 0)] * (value.ndim - 1) + [(0, -value.shape[-1] % WORD)])
        return steps.constant(np.ascontiguousarray(whole).view(word_type(x.dtype)))
    if x.dtype in BYTES:
        return as_words(steps, x)
    return x if stored_weights(x) is None and is_cheap(x) else laid_out(steps, x)  # many programs load each element
