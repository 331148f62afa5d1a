"""A real model's profile speaks of its own nodes."""

import onnx
import pytest

import tilework
import zoo
from profiles import read


@pytest.mark.parametrize("name", ["resnet50", "resnet50-int8"])
def test_every_convolution_appears_by_name_and_the_steps_fill_the_run(name, tmp_path):
    path, feeds = zoo.model_path(name), zoo.MODELS[name].feeds()
    model = tilework.compile(path)
    model.run(feeds)
    tilework.profiler.start(tmp_path / "p")
    for number in range(10):
        with tilework.profiler.cpu_timed_scope(str(number)):
            model.run(feeds)
    tilework.profiler.finalize()
    frames, _ = read(tmp_path / "p")
    runs = [{path[1]: x for path, x in frames.items() if len(path) == 2 and path[0] == str(n)} for n in range(10)]

    convolutions = {node.name for node in onnx.load(path).graph.node if node.op_type == "Conv"}
    named = [set(step.rpartition(" [")[0].split(", ")) & convolutions for step in runs[0]]
    assert len(convolutions) == 53
    assert {each.pop() for each in named if len(each) == 1} == convolutions
    assert sum(step.get("flops", 0) for step in runs[0].values()) == pytest.approx(8.2e9, rel=0.03)
    walls = [frames[str(number),]["cpu_time (ns)"] for number in range(10)]
    shares = [sum(step["time (ns)"] for step in run.values()) / wall for run, wall in zip(runs, walls, strict=True)]
    assert 0.95 < max(shares) <= 1
