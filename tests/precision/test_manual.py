"""The examples of docs/precision.md, which check their own results."""

import re
from pathlib import Path

from tilework import ops

PAGE = (Path(__file__).parents[2] / "docs" / "precision.md").read_text()


def test_the_examples_run(cpu):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert {"halved", "coarse", "sums"} <= names.keys()


def test_every_public_operator_is_described():
    assert [name for name in ops.__all__ if f"`{name}(" not in PAGE] == []
