from dataclasses import replace

import cv2
import numpy as np
import pytest
import simplejpeg
import tifffile

from slidesurv.slides.opening import open_slide
from slidesurv.viewer.server import NotFoundError
from slidesurv.viewer.tiles import Tiles
from tests.slides.builders import mottle, spoil_tile, write_image, write_slide

SIZE = (4400, 1300)


@pytest.fixture(scope="module")
def image():
    """Blotches at every scale, so that a shift shows at every zoom."""
    coarse = cv2.resize(mottle((275, 82), seed=1), SIZE, interpolation=cv2.INTER_CUBIC)
    return cv2.addWeighted(mottle(SIZE), 0.3, coarse, 0.7, 0)


def picture(tiles, *place):
    return simplejpeg.decode_jpeg(tiles.tile(*place)).astype(float)


@pytest.mark.parametrize("layout", ["pyramid", "flat", "gap", "strips"])
def test_tiles_are_the_image_at_every_power(image, tmp_path, layout):
    path = tmp_path / "slide.tif"
    if layout == "strips":
        tifffile.imwrite(path, image, rowsperstrip=16)
    else:
        levels = {"pyramid": (1, 4, 16), "flat": (1,), "gap": (1, 32)}[layout]
        write_image(path, image, downsamples=levels, quality=95, tile=240)
    tiles = Tiles(open_slide(path))
    assert tiles.coarsest == 5
    for power in range(6):
        columns, rows = (-(-side // (256 << power)) for side in SIZE)
        for column, row in {(0, 0), (columns // 2, rows // 2), (columns - 1, rows - 1)}:
            part = image[row * 256 << power :, column * 256 << power :]
            height, width = (min(side >> power, 256) for side in part.shape[:2])
            part = part[: height << power, : width << power]
            expected = cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA)
            found = picture(tiles, power, column, row)[:height, :width]
            assert np.abs(found - expected).mean() < 4, (power, column, row)
    for beyond in [(6, 0, 0), (999_999_999, 0, 0), (0, 18, 0), (0, 0, 6)]:
        with pytest.raises(NotFoundError):
            tiles.tile(*beyond)


def test_a_slide_with_no_pyramid_is_read_once_for_all_of_its_coarse_zooms(tmp_path):
    slide = open_slide(write_slide(tmp_path / "flat.svs", (10_240, 8192), downsamples=[1]))
    [level], reads = slide.levels, []
    counting = replace(level, decode=lambda *tile: reads.append(tile) or level.decode(*tile))
    tiles = Tiles(replace(slide, levels=(counting,)))
    tiles.tile(tiles.coarsest, 0, 0)
    tiles.forget()
    for power in (5, 4, 3):
        tiles.tile(power, 1, 0)
    assert len(reads) == 40 * 32


@pytest.mark.parametrize("power", [0, 3])
def test_a_corrupt_tile_is_grey_and_its_neighbours_are_whole(image, tmp_path, power):
    path = write_image(tmp_path / "slide.svs", image, downsamples=[1])
    spoil_tile(path, 1, 0)
    tiles = Tiles(open_slide(path))
    both = np.hstack([picture(tiles, power, column, 0) for column in range(2)])
    side = 256 >> power
    assert np.abs(both[: side - 8, side + 8 : 2 * side - 8] - 160).max() < 6
    assert np.abs(both[:side, :side].mean((0, 1)) - image[:256, :256].mean((0, 1))).max() < 3


def test_the_slide_closes_when_its_last_reader_lets_go(tmp_path):
    slide, closed = open_slide(write_slide(tmp_path / "slide.svs", (600, 600))), []
    tiles = Tiles(replace(slide, release=lambda: closed.append(slide.release())))
    reader = tiles
    del tiles
    assert reader.tile(0, 0, 0)
    assert not closed
    del reader
    assert closed
