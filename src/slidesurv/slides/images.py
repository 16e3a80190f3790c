"""Plain PNG and JPEG images, such as photographs of tissue-microarray cores."""

from pathlib import Path

import imagecodecs
import numpy as np
from PIL import JpegImagePlugin, PngImagePlugin

from slidesurv.errors import InputError
from slidesurv.slides import codecs
from slidesurv.slides.levels import Box, DamagedTileError, Level, Pixels
from slidesurv.slides.scale import RecordedScale
from slidesurv.slides.slide import Slide, require_within_limits

PNG_SIGNATURE = b"\x89PNG"
JPEG_SIGNATURE = b"\xff\xd8\xff"

_BAND_ROWS = 256


def open_image(path: Path, *, png: bool) -> Slide:
    """An image as one level of one tile. Its dots per inch are a printer's, and are not a scale."""
    # Image.open would put its own limit on the size in place of ours.
    with (PngImagePlugin.PngImageFile if png else JpegImagePlugin.JpegImageFile)(path) as header:
        size = header.size
    require_within_limits(path, size, size)

    def decode(column: int, row: int, reduction: int) -> Pixels:
        try:
            if png:
                return _decode_png(path.read_bytes())
            return codecs.decode_jpeg(path.read_bytes(), size, reduction)
        except (DamagedTileError, imagecodecs.PngError, ValueError, OSError) as error:
            raise InputError(
                f"{path}: is damaged or cut short ({error.__cause__ or error}).\n"
                "Copy or export it again."
            ) from error

    reductions = codecs.REDUCTIONS[:1] if png else codecs.REDUCTIONS
    level = Level(size, size, decode, reductions, reductions)
    return Slide(path, "png" if png else "jpeg", (level,), RecordedScale(), Box(0, 0, *size))


def _decode_png(data: bytes) -> Pixels:
    samples = imagecodecs.png_decode(data)
    if samples.dtype == np.uint8 and samples.shape[2:] == (3,):
        return samples
    rgb = np.empty((*samples.shape[:2], 3), np.uint8)
    for row in range(0, len(rgb), _BAND_ROWS):
        rgb[row : row + _BAND_ROWS] = codecs.as_rgb(samples[row : row + _BAND_ROWS])
    return rgb
