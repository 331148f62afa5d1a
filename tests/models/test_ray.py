"""examples/ray_batch.py on a cluster of two nodes, which this test starts.

The cluster is in a network namespace with nothing but a loopback interface, so it can reach nothing else.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow
import pyarrow.parquet

from fault_cases import floats
from serving_models import LAYER, W

EXAMPLE = Path(__file__).parents[2] / "examples/ray_batch.py"
LEAST = "sse4" if platform.machine() == "x86_64" else "neon"
# Checked against Ray's source, which is why its version is pinned.
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",  # or it asks a local Prometheus
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # nodes take the loopback address, and do not look for a route out
}
DRIVER = f"""
import fcntl, os, runpy, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP

import ray
from ray._common.usage import usage_lib
from ray.cluster_utils import Cluster

# Even with its statistics off, Ray probes the clouds' metadata addresses unless it finds this file.
usage_lib.get_cloud_from_metadata_requests = lambda: sys.exit("Ray would probe for a cloud")
config = usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
assert config.cloud_provider == "local"

home, cluster = os.environ["HOME"], Cluster()
try:
    for name, level in [("first", ""), ("second", {LEAST!r})]:
        os.environ.update(TILEWORK_CPU=level, TILEWORK_CACHE=f"{{home}}/{{name}}")
        # A node that has no TPU does not ask the metadata address which kind it has.
        cluster.add_node(num_cpus=2, resources={{"TPU": 0}}, node_ip_address="127.0.0.1", include_dashboard=False)
    ray.init(address=cluster.address, log_to_driver=False)
    sys.argv[1:] = [f"{{home}}/model.onnx", f"{{home}}/inputs.parquet", f"{{home}}/outputs", "--workers=3"]
    example = runpy.run_path({str(EXAMPLE)!r})

    class Predictor(example["Predictor"]):
        def __init__(self, path):
            super().__init__(path)
            with open(f"{{home}}/starts", "a") as log:
                print(os.path.basename(os.environ["TILEWORK_CACHE"]), self.model.from_cache, file=log)

    example["main"].__globals__["Predictor"] = Predictor
    ray.data.DataContext.get_current().wait_for_min_actors_s = 500
    example["main"]()
finally:
    ray.shutdown()
    cluster.shutdown()
"""


def test_each_node_compiles_once_and_every_row_gets_its_result(tmp_path):
    x = floats(200, 64)
    onnx.save(LAYER, tmp_path / "model.onnx")
    pyarrow.parquet.write_table(pyarrow.table({"row": range(200), "x": list(x)}), tmp_path / "inputs.parquet")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", DRIVER]
    subprocess.run(command, env=os.environ | OFFLINE | {"HOME": str(tmp_path)}, check=True, timeout=800)

    starts = [line.split() for line in (tmp_path / "starts").read_text().splitlines()]
    assert len(starts) == 3
    assert sorted(node for node, from_cache in starts if from_cache == "False") == ["first", "second"]
    rows = pyarrow.parquet.read_table(tmp_path / "outputs").sort_by("row")
    np.testing.assert_array_equal(rows["y"].to_pylist(), (x @ W).clip(0))
