"""The pixels behind maps: a view of a slide at a capped size, and its patches in colour."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from slidesurv.slides.levels import Pixels
from slidesurv.slides.slide import Slide
from slidesurv.stats.arrays import Floats

LONGEST_PX = 900
_MARGIN = 0.03
_MOST_OBLONG = 4
#: How much of a patch's colour is the map's. The rest is the tissue's texture.
_OPACITY = 0.8


@dataclass(frozen=True, eq=False)
class Canvas:
    """A view of the part of a slide that has patches."""

    #: The level-0 position of its top-left corner, and level-0 pixels per pixel.
    origin: Floats
    downsample: float
    #: ``[height, width]``: the patch that each pixel shows, or -1.
    owner: NDArray[np.int32]
    #: None without the slide.
    image: Pixels | None

    @classmethod
    def of(cls, boxes: Floats, strength: Floats, slide: Slide | None) -> Self:
        """Each patch gets a pixel at least. Where patches compete, the strongest is shown."""
        low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
        longest = (high - low).max()
        extent = np.maximum(high - low + 2 * _MARGIN * longest, longest / _MOST_OBLONG)
        origin, downsample = (low + high - extent) / 2, float(extent.max() / LONGEST_PX)
        width, height = np.rint(extent / downsample).astype(int).tolist()
        pixels = np.rint((boxes - np.tile(origin, 2)) / downsample).astype(int)
        pixels[:, 2:] = np.maximum(pixels[:, 2:], pixels[:, :2] + 1)
        owner = np.full((height, width), -1, np.int32)
        order = np.argsort(strength, kind="stable")
        for patch, (x0, y0, x1, y1) in zip(order.tolist(), pixels[order].tolist(), strict=True):
            owner[y0:y1, x0:x1] = patch
        image = slide.read_region(tuple(origin), (width, height), downsample) if slide else None
        return cls(origin, downsample, owner, image)

    def reduced(self, width: int) -> Self:
        """For small panels."""
        factor = max(1.0, self.owner.shape[1] / width)
        size = [max(1, round(side / factor)) for side in self.owner.shape[::-1]]
        owner = cv2.resize(self.owner, size, interpolation=cv2.INTER_NEAREST_EXACT)
        image = self.image
        if image is not None:
            image = np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)
        return type(self)(self.origin, self.downsample * factor, np.asarray(owner, np.int32), image)

    def painted(self, colours: Pixels) -> Pixels:
        """Each patch in its colour ``[n, 3]``, over the slide in grey."""
        picture = colours.take(self.owner, axis=0)
        ground: np.ndarray = np.full_like(picture, 255)
        if self.image is not None:
            ground = cv2.cvtColor(cv2.cvtColor(self.image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
            cv2.addWeighted(picture, _OPACITY, ground, 1 - _OPACITY, 0, picture)
            ground = cv2.convertScaleAbs(ground, alpha=0.5, beta=133)
        return np.where((self.owner < 0)[..., None], ground, picture)
