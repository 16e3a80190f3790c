"""A small picture of what was kept."""

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from slidesurv.slides.levels import resize
from slidesurv.slides.patches import PatchPlan
from slidesurv.slides.tissue import SQUARES

_LONGEST_PX = 1024
_MOST_ENLARGED = 3
_OUTLINE = (0, 130, 60)


def draw_preview(plan: PatchPlan, level0_xy: NDArray[np.int64]) -> bytes:
    """A JPEG of the slide with the patches at ``level0_xy`` outlined and the rest greyed.

    It is drawn from the plan's own view of the scan, so it reads nothing and shows no label.
    """
    grid = plan.grid
    overview = plan.overview.reshape(grid.rows * SQUARES, grid.columns * SQUARES, 3)
    zoom = min(_LONGEST_PX / max(overview.shape), _MOST_ENLARGED)
    size = max(1, round(overview.shape[1] * zoom)), max(1, round(overview.shape[0] * zoom))
    image = resize(overview, size)
    kept = np.zeros((grid.rows, grid.columns), np.uint8)
    columns, rows = grid.cells(level0_xy).T
    kept[rows, columns] = 1
    mask = cv2.resize(kept, size, interpolation=cv2.INTER_NEAREST_EXACT)
    picture = np.where(mask[..., None], image, cv2.convertScaleAbs(image, alpha=0.5, beta=85))
    inner = cv2.erode(mask, np.ones((3, 3), np.uint8), borderValue=0)
    picture[mask > inner] = _OUTLINE
    return simplejpeg.encode_jpeg(picture, quality=85)
