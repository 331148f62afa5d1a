"""`tilework quantize`: writes an int8 model, and reports each layer's error."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tilework.api.hub_paths import downloaded, is_hub_path
from tilework.cli.tensors.feeds import InputFile, InputRequest
from tilework.cli.tensors.readers import READERS, read_tensors
from tilework.cli.tensors.recipes import recipe_hint
from tilework.cli.terminal import format_bytes, printable, progress_bar, say, show_table
from tilework.core.errors import InputError
from tilework.executor.signature import TensorInfo
from tilework.importer.declared_types import declaration
from tilework.quantization.accuracy import LayerError, layer_errors, output_errors
from tilework.quantization.quantizer import Quantizer, clipping_percentile
from tilework.system.files import check_destination, replacing
from tilework.system.progress import Progress

Sample = list[Path]  # the files that hold one set of inputs


def quantize_model(
    path: Path,
    folder: Path | None,
    destination: Path | None,
    percentile: float | None,
    exclude: Sequence[str],
    reduce_range: bool,
) -> None:
    samples = _find_samples(folder) if folder else []

    share = clipping_percentile("minmax" if percentile is None else "percentile", percentile, bool(samples))
    home = Path() if is_hub_path(path) else path.parent  # the hub's cache is no place for a user's file
    path = downloaded(path)
    quantizer = Quantizer(path, exclude, reduce_range)
    destination = destination or home / f"{path.stem}-int8.onnx"
    sources = [path, *quantizer.draft.external_files]
    check_destination(destination, [*sources, *(file for sample in samples for file in sample)])
    inputs = [TensorInfo(*declaration(each)) for each in quantizer.draft.graph.input]
    with progress_bar() as progress:
        if samples:
            quantizer.calibrate(_feeds(samples, inputs, "calibrating", progress), share, progress)
        measured = _feeds(samples, inputs, "measuring the layers", progress) if samples else None
        layers = layer_errors(quantizer, measured, progress)
        quantized = quantizer.quantized()
        with replacing(destination) as saved:
            saved.write(quantized.SerializeToString())
        compared = _feeds(samples, inputs, "comparing the outputs", progress)
        outputs = output_errors(path, quantized, compared, progress) if samples else {}
    _report(layers, outputs)
    how = f"calibrated on {len(samples)} sample{'s' * (len(samples) != 1)}" if samples else "with dynamic activations"
    sizes = format_bytes(sum(file.stat().st_size for file in sources)), format_bytes(destination.stat().st_size)
    say(f"Saved to {destination}, {how}: {sizes[1]}, from {sizes[0]}")


def _find_samples(folder: Path) -> list[Sample]:
    """List a folder's calibration samples, each of which is a file or a folder of files.

    The expected outputs that ONNX's test data keeps beside the inputs are skipped.
    """

    def is_input(file: Path) -> bool:
        return file.is_file() and file.suffix.lower() in READERS and not file.match("output_*.pb")

    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    found = [list(filter(is_input, sorted(entry.iterdir()) if entry.is_dir() else [entry])) for entry in entries]
    if not any(found):
        files = (file for entry in entries for file in (sorted(entry.iterdir()) if entry.is_dir() else [entry]))
        hint = next(filter(None, map(recipe_hint, files)), "")
        raise InputError(f"{folder} holds no inputs: their names must end in one of {', '.join(READERS)}{hint}")
    return list(filter(None, found))


def _feeds(
    samples: Sequence[Sample], inputs: Sequence[TensorInfo], stage: str, progress: Progress
) -> Iterator[dict[str, np.ndarray]]:
    """Read the samples one at a time, as feeds. A file that is named after an input feeds that input."""
    names = [info.name for info in inputs]
    for done, sample in enumerate(samples):
        progress(stage, done, len(samples))
        files = [InputFile(file.stem if file.stem in names else None, file, read_tensors(file)) for file in sample]
        try:
            feeds = InputRequest(files, {}, 0).checked_feeds(inputs)
        except InputError as error:
            raise InputError(f"{os.path.commonpath(sample)}: {error}") from None
        yield feeds


def _report(layers: Sequence[LayerError], outputs: dict[str, float]) -> None:
    def percent(error: float | None) -> str:
        return "-" if error is None else f"{error:.2%}"

    rows = [[printable(each.name), each.operator, percent(each.result), percent(each.weights)] for each in layers]
    show_table(["layer", "operator", "result error", "weight error"], rows)
    say("Each is a relative L2 distance, with that layer alone quantized. --exclude NAME keeps a layer float.")
    for name, error in outputs.items():
        say(f"Output {name}: {percent(error)} from the float model's")
