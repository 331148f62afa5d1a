import re
import shutil
from pathlib import Path

from profiles import counts, samples
from tilework.cli.demo import FILES

MANUAL = Path(__file__).parents[2] / "docs" / "profiling.md"


def test_the_snippets_run(capsys):
    shutil.copy(FILES / "float32.onnx", "model.onnx")
    script = Path("snippets.py").absolute()
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)))
    exec(compile(script.read_text(), str(script), "exec"), {})
    assert set(counts("serving").values()) == {50}
    assert samples("serving", "request") > 0
    assert counts("kernels") == {("halve_1024",): 1}
    assert "request" in capsys.readouterr().out
