"""`tilework demo`: classifies handwritten digits with a small built-in network."""

import statistics
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilework.api.compile import compile_model
from tilework.cli.profile_report import print_hottest_lines
from tilework.cli.terminal import console, format_seconds, progress_bar, say, show_table
from tilework.core.errors import DeviceError
from tilework.profiler.sessions import private_tree
from tilework.runtime.timing import call_times

FILES = Path(__file__).parent / "digits"
PRECISIONS = ("float32", "int8")
CREDIT = (
    'Pictures: "Optical Recognition of Handwritten Digits" by E. Alpaydin, '
    "UCI Machine Learning Repository, through scikit-learn."
)
FULL_INK = 16
BLOCK_SHADES, ASCII_SHADES = " ░▒▓█", " .+#@"
CARD_WIDTH = 18  # eight pixels of two characters each, and a gap
MOST_SHOWN = 8
TIMED_RUNS = 25
SAMPLED_SECONDS = 0.3
HOTTEST_LINES = 5


@dataclass(frozen=True, slots=True)
class Outcome:
    predictions: np.ndarray
    device_name: str
    from_cache: bool
    compile_seconds: float
    seconds_for_one: float
    seconds_for_all: float


def run_demo() -> None:
    with np.load(FILES / "held_out.npz") as held_out:
        pictures, labels = held_out["pictures"], held_out["labels"]
    outcomes = {precision: _classify(FILES / f"{precision}.onnx", pictures) for precision in PRECISIONS}
    out = console()

    def paragraph(text: str) -> None:
        say(textwrap.fill(text, min(out.width, 100)))

    paragraph(
        f"A convolutional network, compiled for {outcomes['float32'].device_name}, "
        f"reads {len(labels)} handwritten digits that it was not trained on."
    )
    captions = {"written": labels} | {name: outcome.predictions for name, outcome in outcomes.items()}
    say("\n" + draw_gallery(pictures, captions, out.width, out.encoding))
    columns = [
        [
            f"{np.mean(outcome.predictions == labels):.1%}",
            format_seconds(outcome.compile_seconds) + " (cached)" * outcome.from_cache,
            format_seconds(outcome.seconds_for_one),
            format_seconds(outcome.seconds_for_all),
        ]
        for outcome in outcomes.values()
    ]
    titles = ["accuracy", "compile", "one picture", f"{len(labels)} pictures"]
    show_table(["", *outcomes], list(zip(titles, *columns, strict=True)))
    say()
    paragraph(CREDIT)
    say()
    try:
        _show_hottest_lines(pictures)
    except DeviceError as error:
        paragraph(f"There are no hottest lines to show, since {error}")


def _show_hottest_lines(pictures: np.ndarray) -> None:

    model = compile_model(FILES / "float32.onnx", device="cpu")
    with private_tree("pcsampling:interval=200") as tree:
        call_times(lambda: model.run({"pictures": _as_batch(pictures)}), SAMPLED_SECONDS)
    print_hottest_lines(tree.profile(), HOTTEST_LINES)


def _as_batch(pictures: np.ndarray) -> np.ndarray:
    return pictures[:, None].astype(np.float32) / FULL_INK


def draw_gallery(pictures: np.ndarray, captions: dict[str, np.ndarray], width: int, encoding: str) -> str:
    """Draw the first pictures as text, in at most two rows, with a line under each for every caption."""
    shades = BLOCK_SHADES if encoding.startswith("utf") else ASCII_SHADES
    per_row = min(max(width // CARD_WIDTH, 1), MOST_SHOWN // 2)
    cards = []
    for index, picture in enumerate(pictures[: 2 * per_row]):
        levels = np.rint(picture / FULL_INK * (len(shades) - 1)).astype(int)
        card = ["".join(2 * shades[level] for level in row) for row in levels]
        cards.append([*card, *(f"   {name:8}{digits[index]}" for name, digits in captions.items()), ""])
    return "\n".join(
        "".join(part.ljust(CARD_WIDTH) for part in line).rstrip()
        for first in range(0, len(cards), per_row)
        for line in zip(*cards[first : first + per_row], strict=True)
    )


def _classify(path: Path, pictures: np.ndarray) -> Outcome:

    start = time.perf_counter()
    with progress_bar() as progress:
        model = compile_model(path, progress=progress)
    compile_seconds = time.perf_counter() - start

    def seconds(batch: np.ndarray) -> float:
        return statistics.median(call_times(lambda: model.run({"pictures": batch}), least_calls=TIMED_RUNS))

    batch = _as_batch(pictures)
    predictions = model.run({"pictures": batch})["scores"].argmax(axis=1)
    return Outcome(
        predictions, model.device_name, model.from_cache, compile_seconds, seconds(batch[:1]), seconds(batch)
    )
