"""`tilework run`: runs a model once, and prints or saves its outputs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilework.api.compile import compile_model
from tilework.cli.tensors.feeds import InputRequest
from tilework.cli.tensors.writers import check_capacity, check_format, save_outputs
from tilework.cli.terminal import progress_bar, say
from tilework.executor.signature import shape_text
from tilework.system.array_files import flattened, portable
from tilework.system.files import check_destination

MOST_PRINTED = 100  # elements; a larger output is shown by its edges and a summary


def run_model(
    path: Path,
    request: InputRequest,
    destination: Path | None,
    device: str,
    threads: int | None,
    precision: str | None,
    plugins: Sequence[Path],
) -> None:
    if destination:
        check_destination(destination, [path, *(file.path for file in request.files)])
        check_format(destination)

    with progress_bar() as progress:
        model = compile_model(
            path, device=device, threads=threads, precision=precision, plugins=plugins, progress=progress
        )
    if destination:
        check_capacity(destination, [info.name for info in model.outputs])
    with request.explaining_failure():
        outputs = flattened(model.run(request.feeds(model.inputs)))
    if destination:
        check_capacity(destination, list(outputs))
        # Before anything is printed, so that a closed pipe cannot lose the file.
        save_outputs(destination, {name: portable(x) for name, x in outputs.items()})
    for name, array in outputs.items():
        say(f"{name}: {array.dtype} {shape_text(array.shape)}")
        if not destination:
            say(format_values(portable(array)))
    if destination:
        say(f"Saved to {destination}")


def format_values(array: np.ndarray) -> str:
    width = shutil.get_terminal_size().columns
    text = np.array2string(array, max_line_width=width, precision=6, threshold=MOST_PRINTED)
    return text if array.size <= MOST_PRINTED or array.dtype.kind == "U" else f"{text}\n{_summary(array)}"


def _summary(array: np.ndarray) -> str:
    finite = np.isfinite(array)
    parts = []
    if finite.any():
        values = array[finite].astype(np.float64)
        largest = np.unravel_index(np.flatnonzero(finite)[values.argmax()], array.shape)
        mean = (values / values.size).sum()  # the plain sum could overflow
        parts.append(f"min {values.min():.6g}, mean {mean:.6g}, max {values.max():.6g} at {[int(i) for i in largest]}")
    if not finite.all():
        parts.append(f"{np.count_nonzero(~finite)} of {array.size} values are NaN or infinite")
    return "; ".join(parts)
