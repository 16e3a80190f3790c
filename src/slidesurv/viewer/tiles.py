"""A slide as JPEG tiles at every power of two, whichever levels its file has."""

import math
import weakref
from dataclasses import replace
from functools import cache

import numpy as np
import simplejpeg

from slidesurv.slides import codecs
from slidesurv.slides.levels import GLASS, Level, Pixels, Size
from slidesurv.slides.slide import SCALE_TOLERANCE, Slide
from slidesurv.viewer.cancelling import require_listener
from slidesurv.viewer.server import NotFoundError

TILE_PX = 256
_THUMBNAIL_PX = 160
#: A damaged tile is grey, so that it is not taken for glass.
_DAMAGED = 160
#: The most that a JPEG decoder shrinks a tile by, and so the step to a level that is drawn here.
_STEP = 8
_BAND_SIZE = (32768, 32)


class Tiles:
    """Tile ``(power, column, row)`` spans ``256 × 2**power`` level-0 pixels, counted from (0, 0).

    It owns the slide, which closes when the last request that reads it lets go.
    """

    def __init__(self, slide: Slide) -> None:
        self.slide = replace(slide, levels=_with_missing_levels(slide))
        #: At this power one tile holds the whole slide.
        self.coarsest = max(0, math.ceil(math.log2(max(slide.level0_size) / TILE_PX)))
        #: Whether the first overview has to read a great deal, for want of a pyramid.
        self.slow = math.prod(slide.levels[-1].size) > 20_000**2
        weakref.finalize(self, slide.close)

    def tile(self, power: int, column: int, row: int) -> bytes:
        if power > self.coarsest:
            raise NotFoundError
        span, (width, height) = TILE_PX << power, self.slide.level0_size
        if column * span >= width or row * span >= height:
            raise NotFoundError
        return self._picture((column * span, row * span), (TILE_PX, TILE_PX), 2**power)

    def thumbnail(self, level0_xy: tuple[float, float], level0_size: tuple[float, float]) -> bytes:
        downsample = max(level0_size) / _THUMBNAIL_PX
        width, height = (max(1, round(side / downsample)) for side in level0_size)
        return self._picture(level0_xy, (width, height), downsample)

    def forget(self) -> None:
        """Free the decoded pixels. The levels that were drawn here stay, since they are small."""
        for level in self.slide.levels:
            level.forget()

    def _picture(self, level0_xy: tuple[float, float], size: Size, downsample: float) -> bytes:
        level = self.slide.level_for(downsample)
        x, y, scale = (value / level.downsample for value in (*level0_xy, downsample))
        pixels = _view(level, (x, y), scale, size)
        # Coarse levels can hold anything beyond the scanned rectangle.
        box = self.slide.bounds
        edges = np.array([(box.x, box.y), (box.x + box.width, box.y + box.height)])
        (left, top), (right, bottom) = np.rint((edges - level0_xy) / downsample).clip(0).astype(int)
        pixels[:top] = pixels[bottom:] = pixels[:, :left] = pixels[:, right:] = GLASS
        return _jpeg(pixels)


def _view(level: Level, xy: tuple[float, float], scale: float, size: Size) -> Pixels:
    pixels, damaged = level.view(xy, (scale, scale), size)
    if damaged.any():
        pixels[damaged] = _DAMAGED
    return pixels


def _jpeg(pixels: Pixels) -> bytes:
    return simplejpeg.encode_jpeg(pixels, quality=90, colorsubsampling="444")


def _with_missing_levels(slide: Slide) -> tuple[Level, ...]:
    levels: list[Level] = []
    for level, coarser in zip(slide.levels, [*slide.levels[1:], None], strict=True):
        levels.append(level)
        reach = coarser.downsample / (1 + SCALE_TOLERANCE) if coarser else math.inf
        while levels[-1].downsample * _STEP < reach and max(levels[-1].size) > 4 * TILE_PX:
            levels.append(_drawn_from(levels[-1]))
    return tuple(levels)


def _drawn_from(finer: Level) -> Level:
    """A coarser level whose tiles are drawn when first asked for, and kept as JPEG."""
    width, height = (-(-side // _STEP) for side in finer.size)
    size = (min(width, _BAND_SIZE[0]), _BAND_SIZE[1]) if finer.in_strips else (TILE_PX, TILE_PX)

    @cache
    def drawn(column: int, row: int) -> bytes:
        require_listener()
        return _jpeg(_view(finer, (column * size[0] * _STEP, row * size[1] * _STEP), _STEP, size))

    def decode(column: int, row: int, reduction: int) -> Pixels:
        return codecs.decode_jpeg(drawn(column, row), size, reduction)

    downsample = finer.downsample * _STEP
    return Level((width, height), size, decode, (1,), codecs.REDUCTIONS, downsample)
