"""Makes docs/images/profile.png from a profile of ResNet-50. It needs Chromium, and a quiet machine.

python scripts/profile_picture.py
"""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

CHECKOUT = Path(__file__).parents[1]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def main():
    sys.path.insert(0, str(CHECKOUT / "benchmarks"))
    import zoo

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        options = ["--runs", "40", "--mode", "pcsampling:interval=250", "--html", "page.html"]
        command = [sys.executable, "-m", "tilework", "profile", zoo.model_path("resnet50"), *options]
        subprocess.run(command, cwd=folder, check=True)
        with playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET) as browser:
            page = browser.new_page(viewport={"width": 1360, "height": 900})
            page.goto(Path(folder, "page.html").as_uri())
            picture = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
    small = picture.quantize(method=Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    small.save(CHECKOUT / "docs" / "images" / "profile.png", optimize=True)


if __name__ == "__main__":
    main()
