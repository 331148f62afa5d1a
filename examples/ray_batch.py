"""Batch inference on a Ray cluster.

    python examples/ray_batch.py MODEL INPUTS OUTPUTS [--workers N]

INPUTS is Parquet, with a column for each of the model's inputs. OUTPUTS receives the same rows, with a column for each
of its outputs. Every node must find the model at the same path.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import ray
from filelock import FileLock

import tilework as tw


class Predictor:
    """Ray makes one in each worker, so the model is compiled where it runs, for that processor."""

    def __init__(self, path: Path) -> None:
        # The first worker on a node compiles. The others wait here, and then start from the node's cache.
        with FileLock(Path(tempfile.gettempdir(), "tilework-compile.lock")):
            self.model = tw.compile(path, threads=1)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        # A column of lists comes as an array of arrays.
        return batch | self.model.run({info.name: np.stack(batch[info.name]) for info in self.model.inputs})


def predict(rows: ray.data.Dataset, model: Path, workers: int) -> ray.data.Dataset:
    actors = ray.data.ActorPoolStrategy(size=workers)
    return rows.map_batches(Predictor, fn_constructor_args=[model], batch_size=32, num_cpus=1, compute=actors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs")
    parser.add_argument("outputs")
    parser.add_argument("--workers", type=int, default=2, help="each takes a core; leave one for reading and writing")
    options = parser.parse_args()
    rows = ray.data.read_parquet(options.inputs)
    predict(rows, options.model.absolute(), options.workers).write_parquet(options.outputs)


if __name__ == "__main__":
    main()
