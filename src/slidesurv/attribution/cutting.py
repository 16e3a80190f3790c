"""Patches' pixels, for looking at."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from slidesurv.slides.levels import Pixels
from slidesurv.slides.opening import open_slide
from slidesurv.slides.slide import Slide
from slidesurv.stats.arrays import Floats


def cut_patch(slide: Slide, box: Iterable[float], most_px: int) -> Pixels:
    left, top, right, bottom = box
    downsample = max(1.0, (right - left) / most_px)
    width, height = (max(1, round(side / downsample)) for side in (right - left, bottom - top))
    return slide.read_region((left, top), (width, height), downsample)


def cut_patches(places: Sequence[tuple[Path, Floats]], most_px: int) -> list[Pixels]:
    """Each place is a slide and a box on it."""
    with ExitStack() as stack:
        slides = {path: stack.enter_context(open_slide(path)) for path in dict(places)}
        return [cut_patch(slides[path], box, most_px) for path, box in places]
