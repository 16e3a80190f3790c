from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slidesurv.errors import InputError
from slidesurv.slides.grid import lay_grid
from slidesurv.slides.levels import Box, Level
from slidesurv.slides.scale import RecordedScale, Scale
from slidesurv.slides.slide import Slide, downsample_of


def pyramid(size, factors=(1, 4, 16), corner=(0, 0)):
    sizes = [(int(size[0] / factor), int(size[1] / factor)) for factor in factors]
    levels = [
        Level(one, (256, 256), None, (1, 2, 4, 8), downsample=downsample_of(one, size))
        for one in sizes
    ]
    bounds = Box(*corner, size[0] - corner[0], size[1] - corner[1])
    return Slide(Path("s.svs"), "aperio", tuple(levels), RecordedScale(), bounds)


def square(mpp):
    return Scale(mpp, mpp, "slide")


@pytest.mark.parametrize(
    ("mpp", "downsample", "reduction", "level0_px"),
    [
        (0.499, 1, 2, 448),
        (0.25, 4, 1, 896),  # The level is at 4.0003.
        (0.2527, 4, 1, 896),  # Within 2%, so not resampled.
        (0.2325, 4, 1, 964),
        (0.26, 1, 1, 862),  # The level at 4 would be 4% too coarse.
        (0.46, 1, 1, 487),  # Not a whole number, so not decoded at reduced size.
        (0.125, 4, 2, 1792),
        (1 / 3, 1, 1, 672),
        (2.0, 1, 1, 112),
    ],
)
def test_the_coarsest_level_that_serves(mpp, downsample, reduction, level0_px):
    grid = lay_grid(pyramid((15_935, 16_309)), square(mpp), 1.0, 224)
    assert (grid.level.downsample, grid.reduction) == (downsample, reduction)
    assert grid.level0_patch_size == (level0_px, level0_px)


@given(
    size=st.tuples(st.integers(15_000, 25_000), st.integers(15_000, 25_000)),
    corner=st.tuples(st.integers(0, 3000), st.integers(0, 3000)),
    factors=st.sampled_from([(1,), (1, 4, 16), (1, 2, 4, 8), (1, 3, 9), (1, 2.5, 6.25)]),
    mpp=st.floats(0.1, 1.2),
    oblong=st.sampled_from([1, 0.8, 1.5]),
    patch_mpp=st.sampled_from([0.5, 1.0, 2.0]),
    patch_px=st.sampled_from([224, 256]),
)
def test_patches_fill_the_bounds_at_the_wanted_size(
    size, corner, factors, mpp, oblong, patch_mpp, patch_px
):
    grid = lay_grid(
        pyramid(size, factors, corner), Scale(mpp, mpp * oblong, "slide"), patch_mpp, patch_px
    )
    side = np.array(grid.level0_patch_size)
    assert side * [mpp, mpp * oblong] == pytest.approx(patch_px * patch_mpp, rel=0.021)
    for axis, count in enumerate((grid.columns, grid.rows)):
        cells = np.outer(range(count), np.eye(2, dtype=int)[axis])
        corners = grid.level0_xy(cells)
        np.testing.assert_array_equal(grid.cells(corners), cells)
        edges, slack = corners[:, axis], grid.level.downsample + 1
        assert (abs(np.diff(edges) - side[axis]) <= (not grid.level.downsample.is_integer())).all()
        assert 0 <= edges[0] - corner[axis] < slack
        assert -1 <= size[axis] - edges[-1] - side[axis] < side[axis] + 2 * slack


@pytest.mark.parametrize(
    ("size", "mpp", "patch_mpp", "cause"),
    [
        ((400, 4000), 0.5, 1.0, "too small for one patch of 224 µm"),
        ((100_000, 80_000), 4.0, 1.0, "400 × 320 mm.*past the limit"),
        ((100_000, 80_000), 0.25, 0.05, "past the limit"),
        ((100_000, 80_000), 0.25, 20, "--patch-mpp 20 .*\n.*not magnification"),
    ],
)
def test_a_grid_of_nothing_or_of_too_much_is_refused(size, mpp, patch_mpp, cause):
    with pytest.raises(InputError, match=cause):
        lay_grid(pyramid(size), square(mpp), patch_mpp, 224)
