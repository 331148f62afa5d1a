"""ImageDecoder, through Pillow."""

import io

import numpy as np

from tilework.core.errors import ModelError, supported
from tilework.executor.host.registry import host_operator
from tilework.system.forks import lazy_imports
from tilework.system.shortage import raise_if_out_of_memory


@host_operator("ImageDecoder")
def decode_image(encoded: np.ndarray, *, pixel_format: str = "RGB") -> np.ndarray:
    """Decode an image file. As the specification asks, data that cannot be decoded gives an empty image."""
    supported("pixel_format", pixel_format, "RGB", "BGR", "Grayscale")
    try:
        with lazy_imports():
            from PIL import Image
    except ImportError as error:
        raise_if_out_of_memory(error)
        raise ModelError("decoding images needs Pillow\nhint: pip install pillow") from None
    gray = pixel_format == "Grayscale"
    formats = "BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"
    try:
        pixels = np.array(Image.open(io.BytesIO(encoded.tobytes()), formats=formats).convert("L" if gray else "RGB"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise_if_out_of_memory(error)
        return np.zeros((0, 0, 1 if gray else 3), np.uint8)
    return pixels[..., None] if gray else pixels[..., ::-1] if pixel_format == "BGR" else pixels
