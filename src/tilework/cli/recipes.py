"""One-line commands that make a .npy file of an image, a sound or a table."""

import re
import shlex
import wave
from pathlib import Path

_IMAGES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_SOUNDS = (".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav")
_TABLES = (".csv", ".tsv")
_FIRST_LINE = 1 << 20  # bytes, at most


def recipe_hint(path: Path) -> str:
    """The lines to add to the error that refuses this file. Empty if it is of no known kind."""
    suffix = path.suffix.lower()
    if not path.is_file() or suffix not in _IMAGES + _SOUNDS + _TABLES:
        return ""
    result, setup, array = (_image if suffix in _IMAGES else _sound if suffix in _SOUNDS else _table)(path)
    saved = path.with_suffix(".npy")
    while saved.exists():
        saved = saved.with_stem(f"{saved.stem}-new")
    code = f"import sys, numpy as np; {setup}np.save(sys.argv[2], {array})"
    return f'\nhint: this saves it as {result}:\npython -c "{code}" {shlex.join([str(path), str(saved)])}'


def _image(path: Path) -> tuple[str, str, str]:
    return (
        "float32 (1, 3, height, width) from 0 to 1, using Pillow; resize and normalize it as the model expects",
        "from PIL import Image; picture = Image.open(sys.argv[1]).convert('RGB'); ",
        "np.asarray(picture, np.float32).transpose(2, 0, 1)[None] / 255",
    )


def _sound(path: Path) -> tuple[str, str, str]:
    result = "float32 (1, samples) from -1 to 1, in mono at the file's own sample rate"
    if _is_16_bit_wave(path):
        setup = "import wave; w = wave.open(sys.argv[1]); x = np.frombuffer(w.readframes(w.getnframes()), np.int16); "
        return result, setup, "x.reshape(1, -1, w.getnchannels()).mean(2, np.float32) / 32768"
    array = "soundfile.read(sys.argv[1], dtype='float32', always_2d=True)[0].mean(1)[None]"
    return f"{result}, using the soundfile package", "import soundfile; ", array


def _is_16_bit_wave(path: Path) -> bool:
    try:
        with wave.open(str(path)) as sound:
            return bool(sound.getsampwidth() == 2)
    except (EOFError, RuntimeError, wave.Error):
        return False


def _table(path: Path) -> tuple[str, str, str]:
    with path.open("rb") as file:
        first = file.readline(_FIRST_LINE).decode("utf-8-sig", "replace")
    delimiter = max(",;\t", key=first.count)
    is_number = re.compile(r'[\s"]*[-+]?([\d.]+(e[-+]?\d+)?|nan|inf)[\s"]*', re.IGNORECASE).fullmatch
    header = "" if all(map(is_number, first.split(delimiter))) else ", skiprows=1"
    options = f"delimiter={delimiter!r}{header}, quotechar=chr(34), encoding='utf-8-sig', ndmin=2"
    return "float32 (rows, columns)", "", f"np.loadtxt(sys.argv[1], np.float32, {options})"
