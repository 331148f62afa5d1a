#!/usr/bin/env python3
"""Draw the results of `race.py --json RESULTS` as the chart in the manual.

python benchmarks/chart.py RESULTS docs/images/speed.svg
"""

import json
import sys
from pathlib import Path

ENGINES = {
    "tilework": ("Tilework", "#1f6feb"),
    "onnxruntime": ("ONNX Runtime", "#8c959f"),
    "openvino": ("OpenVINO", "#c8ced4"),
}
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 680, 130, 70, 56, 14, 14


def chart(results: dict[str, dict]) -> str:
    """A bar's length is its speed, where the faster peer has 1."""
    times = {name: result["milliseconds"] for name, result in results.items()}
    peers = {name: min(ms for engine, ms in each.items() if engine != "tilework") for name, each in times.items()}
    unit = (WIDTH - LEFT - RIGHT) / max(peers[name] / min(each.values()) for name, each in times.items())
    parts, y = ['<text x="12" y="20" font-weight="bold">Speed beside the faster peer (longer is better)</text>'], TOP
    for at, (label, colour) in enumerate(ENGINES.values()):
        parts.append(f'<rect x="{LEFT + 130 * at}" y="31" width="11" height="11" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + 130 * at + 16}" y="41">{label}</text>')
    for name, each in times.items():
        parts.append(f'<text x="{LEFT - 8}" y="{y + BAR * len(each) / 2 + 4}" text-anchor="end">{name}</text>')
        for engine, ms in each.items():
            length = unit * peers[name] / ms
            parts.append(
                f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="{BAR - 2}" fill="{ENGINES[engine][1]}"/>'
            )
            parts.append(f'<text x="{LEFT + length + 5:.1f}" y="{y + BAR - 4}" font-size="11">{ms:.1f} ms</text>')
            y += BAR
        y += GAP
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect width="{WIDTH}" height="{y}" fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    source, destination = map(Path, sys.argv[1:])
    destination.write_text(chart(json.loads(source.read_text())))
