import runpy
from pathlib import Path

import onnx

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "operator_table.py"))


def test_the_docs_list_the_operators_that_the_code_has():
    assert SCRIPT["updated_page"]() == SCRIPT["PAGE"].read_text(encoding="utf-8"), "run scripts/operator_table.py"


def test_every_operator_of_the_default_domain_is_supported():
    standard = [each for each in onnx.defs.get_all_schemas() if not each.domain]
    assert [each.name for each in standard if SCRIPT["how"]("", each.name, each) == "not supported"] == []
