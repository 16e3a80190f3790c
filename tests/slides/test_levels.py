import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slidesurv.slides.levels import Box, Level, resize
from slidesurv.slides.opening import open_slide
from tests.slides.builders import mottle, write_image
from tests.slides.reading import error

sides = st.integers(1, 60)
places = st.integers(-30, 70)


def by_area(image, size):
    """The definition: repeat each pixel until both grids are whole, and average."""
    for axis, new in enumerate(size[::-1]):
        old = image.shape[axis]
        fine = np.moveaxis(np.repeat(image, new, axis), axis, 0)
        image = np.moveaxis(fine.reshape(new, old, *fine.shape[1:]).mean(axis=1), 0, axis)
    return image


@given(st.tuples(sides, sides), st.tuples(sides, sides))
def test_resize_averages_by_area(old, new):
    image = np.random.default_rng(0).integers(0, 256, (old[1], old[0], 3), np.uint8)
    assert np.abs(resize(image, new) - by_area(image, new)).max() < 5  # OpenCV 4 steps by 1/32.


@given(
    st.tuples(sides, sides), st.tuples(sides, sides), st.builds(Box, places, places, sides, sides)
)
def test_any_box_is_that_part_of_the_image_with_glass_around(size, tile, box):
    stored = np.random.default_rng(0).integers(0, 255, (120, 120, 3), np.uint8)
    level = Level(
        size, tile, lambda x, y, _: stored[y * tile[1] :, x * tile[0] :][: tile[1], : tile[0]]
    )
    around = np.pad(
        stored[: size[1], : size[0]], [(30, 130), (30, 130), (0, 0)], constant_values=255
    )
    expected = around[box.y + 30 :, box.x + 30 :][: box.height, : box.width]
    np.testing.assert_array_equal(level.read(box)[0], expected)


@pytest.mark.parametrize("downsamples", [[1], [1, 4, 16]])
def test_a_region_at_any_downsample(tmp_path, downsamples):
    image = resize(mottle((420, 340)), (4200, 3400))
    with open_slide(write_image(tmp_path / "s.svs", image, downsamples=downsamples)) as slide:
        for downsample in (0.5, 1, 1.6, 4, 7.3, 16, 40):
            size = min(2000, int(4000 / downsample)), min(1500, int(3200 / downsample))
            part = image[64:, 96:][: round(size[1] * downsample), : round(size[0] * downsample)]
            assert error(slide.read_region((96, 64), size, downsample), resize(part, size)) < 3
