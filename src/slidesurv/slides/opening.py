"""Choosing the reader for a slide file, by its content."""

import struct
from pathlib import Path

from openslide import OpenSlide, OpenSlideError

from slidesurv.errors import InputError
from slidesurv.slides import images, tiff
from slidesurv.slides.discovery import CONVERT, why_unreadable
from slidesurv.slides.slide import Slide
from slidesurv.slides.vendors import open_with_openslide

# Other vendors' TIFFs have overlaps, padding or private tags that only OpenSlide knows.
_READ_DIRECTLY = (None, "aperio", "generic-tiff")
# What the header parsers raise on bytes that make no sense. Pillow and XML use SyntaxError.
_PARSER_ERRORS = (
    OpenSlideError,
    ArithmeticError,
    AttributeError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
)


def open_slide(path: Path | str) -> Slide:
    """Read a slide's headers, and no pixels. Use the result in a ``with`` block.

    For a DICOM series, give any of its files. ``InputError`` names what keeps a file from opening.
    """
    path = Path(path)
    if reason := why_unreadable(path):
        raise InputError(f"{path}: {reason}")
    try:
        return _open(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}.") from error
    except _PARSER_ERRORS as error:
        raise InputError(
            f"{path}: is damaged, or of a kind that cannot be read ({error}).\n"
            f"Copy or download it again. If other software opens it: {CONVERT}"
        ) from error


def _open(path: Path) -> Slide:
    with path.open("rb") as file:
        head = file.read(132)
    vendor = OpenSlide.detect_format(path)
    if head.startswith(tiff.SIGNATURES) and vendor in _READ_DIRECTLY:
        return tiff.open_tiff(path)
    # A .mrxs file is itself a JPEG, of the label and the whole glass. It must never be read as one.
    if vendor is None and path.suffix.lower() != ".mrxs":
        if head.startswith((images.PNG_SIGNATURE, images.JPEG_SIGNATURE)):
            return images.open_image(path, png=head.startswith(images.PNG_SIGNATURE))
        raise InputError(
            f"{path}: is not in any slide format that can be read, whatever its name says.\n"
            f"Copy or download it again. If other software opens it: {CONVERT}"
        )
    try:
        return open_with_openslide(path)
    except OpenSlideError:
        if vendor != "dicom":
            raise
        from slidesurv.slides.dicom import open_dicom

        if slide := open_dicom(path):
            return slide
        raise
