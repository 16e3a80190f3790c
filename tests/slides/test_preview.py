import io

import numpy as np
import pytest
from PIL import Image

from slidesurv.slides.preview import draw_preview
from tests.slides.builders import GLASS, write_slide
from tests.slides.reading import read_all


def picture(got, level0_xy):
    with Image.open(io.BytesIO(draw_preview(got.plan, level0_xy))) as image:
        return np.asarray(image).astype(int)


def test_what_was_kept_is_in_colour_and_the_rest_is_greyed(tmp_path):
    label = np.zeros((300, 300, 3), np.uint8)
    path = write_slide(tmp_path / "s.svs", (4480, 2240), box=(896, 448, 896, 448), label=label)
    got = read_all(path)
    patches = picture(got, got.xy[:1]).reshape(5, 48, 10, 48, 3)[:, 8:40, :, 8:40]
    means = patches.mean(axis=(1, 3))
    assert means[1, 2] == pytest.approx(got.pixels[0].mean(axis=(0, 1)), abs=4)
    assert np.ptp(means[1, 3]) < 0.6 * np.ptp(means[1, 2])
    assert (means[3] < np.array(GLASS) - 20).all()
    assert patches.min() > 50


def test_a_large_blank_slide_has_a_small_preview(tmp_path):
    got = read_all(write_slide(tmp_path / "s.svs", (224 * 400, 224 * 2), regions=[], mpp=1))
    assert picture(got, got.xy).shape == (5, 1024, 3)
