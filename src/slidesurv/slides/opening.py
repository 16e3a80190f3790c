"""Choosing the reader for a slide file."""

from pathlib import Path

from slidesurv.slides.slide import Slide
from slidesurv.slides.vendors import open_with_openslide


def open_slide(path: Path | str) -> Slide:
    """Read a slide's headers, and no pixels. Use the result in a ``with`` block."""
    return open_with_openslide(Path(path))
