"""Where the patches of a slide lie, and from which stored pixels they come."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slidesurv.errors import InputError
from slidesurv.slides.levels import Level, Size
from slidesurv.slides.scale import Scale, require_usable_mpp
from slidesurv.slides.slide import SCALE_TOLERANCE, Slide

MAX_AREA_MM2 = 15_000
MAX_GRID_PATCHES = 1_000_000


@dataclass(frozen=True, eq=False)
class Grid:
    """Whole, abutting patches over a slide's bounds. Pairs are (across, down)."""

    level: Level
    #: The factor by which the codec shrinks the level's tiles.
    reduction: int
    #: The first patch's corner and a patch's size, in pixels of the level.
    origin: Size
    step: Size
    columns: int
    rows: int

    @property
    def level0_patch_size(self) -> Size:
        width, height = (round(side * self.level.downsample) for side in self.step)
        return width, height

    def level0_xy(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        """The top-left corners of patches ``[n, 2]`` that are given as (column, row)."""
        return np.rint((self.origin + cells * self.step) * self.level.downsample).astype(np.int64)

    def cells(self, level0_xy: NDArray[np.int64]) -> NDArray[np.int64]:
        """Undo ``level0_xy``."""
        return np.rint((level0_xy / self.level.downsample - self.origin) / self.step).astype(
            np.int64
        )


def lay_grid(slide: Slide, scale: Scale, patch_mpp: float, patch_px: int) -> Grid:
    """The grid of ``patch_px`` pixel patches at ``patch_mpp``. It reads no pixels."""
    require_usable_mpp(f"--patch-mpp {patch_mpp:g}", patch_mpp)
    wanted = patch_mpp / scale.mpp_x, patch_mpp / scale.mpp_y
    level = slide.level_for(min(wanted))
    step_x, step_y = (_step(factor / level.downsample, patch_px) for factor in wanted)
    x, y, width, height = slide.bounds
    left, top = math.ceil(x / level.downsample), math.ceil(y / level.downsample)
    columns = (min(int((x + width) / level.downsample), level.size[0]) - left) // step_x
    rows = (min(int((y + height) / level.downsample), level.size[1]) - top) // step_y

    across_mm, down_mm = width * scale.mpp_x / 1000, height * scale.mpp_y / 1000
    extent = f"{slide.path}: at {scale.mpp:.4g} µm/px it is {across_mm:.4g} × {down_mm:.4g} mm"
    if min(columns, rows) < 1:
        raise InputError(
            f"{extent}, too small for one patch of {patch_px * patch_mpp:g} µm.\nCheck its scale."
        )
    if across_mm * down_mm > MAX_AREA_MM2 or columns * rows > MAX_GRID_PATCHES:
        raise InputError(
            f"{extent}, or {columns * rows:,} patches, past the limit of {MAX_AREA_MM2:,} mm² "
            f"and {MAX_GRID_PATCHES:,} patches.\nCheck its scale and --patch-mpp."
        )
    # Only where whole reduced pixels make up each pixel of a patch is the result a box filter's.
    reduction = max(
        r
        for r in level.exact_reductions
        if r == 1 or not (step_x % (r * patch_px) or step_y % (r * patch_px) or left % r or top % r)
    )
    return Grid(level, reduction, (left, top), (step_x, step_y), columns, rows)


def _step(ratio: float, patch_px: int) -> int:
    whole = round(ratio)
    near = abs(whole / ratio - 1) <= SCALE_TOLERANCE + 1e-9
    return patch_px * whole if near else max(1, round(patch_px * ratio))
