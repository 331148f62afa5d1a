"""The window of a convolution or pool, as kernels take it."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Geometry(NamedTuple):
    """A window over three spatial axes, with an entry for each in every field.

    The last two hold sizes: symbolic ones in the engine, which a kernel sees as scalars.
    """

    taps: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Any]
    outputs: Sequence[Any]
