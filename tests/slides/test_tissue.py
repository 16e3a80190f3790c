import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from slidesurv.slides.tissue import is_purple
from tests.slides.builders import REAL_TISSUES, mottle, real_tissue, write_image
from tests.slides.reading import read_all

BLOCK = {(1, 1), (2, 1), (1, 2), (2, 2)}


def kept(tmp_path, image, tissue="default"):
    """The cells that a rule keeps of an image at 1 µm/px."""
    tifffile.imwrite(tmp_path / "s.tif", np.uint8(np.clip(np.rint(image), 0, 255)))
    return read_all(tmp_path / "s.tif", mpp=1, tissue=tissue).cells


def on_glass(section, glass=(243, 243, 243)):
    """Four by four patches, with the section in the middle four. ``glass`` tints all of it."""
    image = np.full((896, 896, 3), 243.0)
    image[224:672, 224:672] = np.pad(section, [(0, 448), (0, 448), (0, 0)], "symmetric")[:448, :448]
    return image * glass / 243


def with_stain(image, strength):
    return 243 * (image / 243) ** strength


def laboratory_purple(colours):
    red, green, blue = np.moveaxis(colours.astype(float), -1, 0)
    return (red > green - 10) & (blue > green - 10) & ((red + blue) / 2 > green + 20)


@pytest.mark.parametrize("kind", REAL_TISSUES)
@pytest.mark.parametrize("strength", [0.15, 1, 1.8])
def test_faded_and_heavily_stained_sections_are_kept(tmp_path, data, kind, strength):
    section = with_stain(real_tissue(data, kind, 1.0), strength)
    assert kept(tmp_path, on_glass(section)) == BLOCK


@pytest.mark.parametrize(
    "glass", [(255, 255, 255), (240, 230, 238), (205, 200, 180), (215, 225, 235)]
)
def test_glass_of_any_tint_is_not_tissue(tmp_path, data, glass):
    image = on_glass(with_stain(real_tissue(data, "lobules", 1.0), 0.4), glass)
    image += np.random.default_rng(0).normal(0, 2, image.shape)
    image[:224] = 255  # Not scanned.
    assert kept(tmp_path, image) == BLOCK


def test_a_grey_image(tmp_path, data):
    image = on_glass(real_tissue(data, "lobules", 1.0)).mean(axis=2)
    image[:224] = 30
    assert kept(tmp_path, image) == BLOCK


def test_shadows_and_black_padding_are_not_tissue(tmp_path):
    image = np.ones((896, 1, 3)) * np.linspace(190, 243, 896)[:, None]
    image[:300] = 0
    assert not kept(tmp_path, image)


@pytest.mark.parametrize("centre", [(3000, 2000), (3136, 2240), (3360, 2016)])
def test_a_small_core_on_a_large_slide_is_kept(tmp_path, centre):
    image = np.full((4000, 6000, 3), 243, np.uint8)
    core = cv2.circle(np.zeros(image.shape[:2], np.uint8), centre, 800, 1, -1) > 0
    image[core] = np.tile(mottle((600, 400)), (10, 10, 1))[core]
    got = read_all(write_image(tmp_path / "s.svs", image))
    share = core[:3584, :5824].reshape(8, 448, 13, 448).mean(axis=(1, 3)).T
    assert set(map(tuple, np.argwhere(share > 0.3))) <= got.cells
    assert all(share[cell] > 0.15 for cell in got.cells)


@pytest.mark.parametrize("kind", ["squamous", "lobules", "carcinoma"])
@pytest.mark.parametrize("ink", [(30, 140, 70), (30, 40, 160), (20, 20, 120), (25, 25, 25)])
@pytest.mark.parametrize("opaque", [False, True])
def test_pen_across_tissue_is_dropped(tmp_path, data, kind, ink, opaque):
    image = on_glass(real_tissue(data, kind, 1.0))
    stroke = image[:, 280:400]
    stroke[:] = 0.85 * np.array(ink) + 0.15 * stroke if opaque else stroke * ink / 243
    assert kept(tmp_path, image) == {(2, 1), (2, 2)}


def test_real_pen_is_dropped_and_dense_tumour_stays(data):
    path = data / "slides" / "pen-marks-overview.jpg"
    with Image.open(path) as image:
        means = np.asarray(image.reduce(56), float)  # A pixel for each patch, at 4 µm/px.
    red, green, blue = means.transpose(2, 1, 0)
    green_pen = set(map(tuple, np.argwhere(green > red + 15)))
    blue_pen = set(map(tuple, np.argwhere((blue > red + 60) & (red < 100))))
    tumour = {(column, row) for column in range(97, 106) for row in range(49, 57)}
    default, purple = (
        read_all(path, mpp=4, patch_mpp=4, patch_px=56, tissue=rule).cells
        for rule in ("default", "purple")
    )
    assert min(len(green_pen), 10 * len(blue_pen)) > 200
    assert not default & (green_pen | blue_pen)
    assert tumour <= default
    assert len(purple & blue_pen) > len(blue_pen) / 3


def test_the_purple_test_at_its_edges():
    yes, no = [(200, 110, 180), (121, 100, 120), (91, 100, 200)], [(240,) * 3, (120, 100, 120)]
    colours = np.uint8([*yes, *no, (90, 100, 200), (0, 5, 0)])
    assert is_purple(colours).tolist() == [True] * 3 + [False] * 4


@pytest.mark.parametrize(
    ("rule", "side", "enough"), [("purple", 14, 101), ("purple-pixels", 1, 100)]
)
def test_the_purple_rules_count_to_the_square_or_pixel(tmp_path, rule, side, enough):
    marks = np.hstack([(np.arange(256) < count).reshape(16, 16) for count in (enough - 1, enough)])
    purple = np.zeros((224, 448), bool)
    for patch, part in enumerate(np.hsplit(np.kron(marks, np.ones((side, side))), 2)):
        purple[: 16 * side, 224 * patch :][:, : 16 * side] = part
    image = np.where(purple[..., None], [200, 110, 180], 243)
    assert kept(tmp_path, image, rule) == {(1, 0)}


@pytest.mark.parametrize(
    ("name", "mpp"), [("cmu_small_region.svs", 0.5), ("pen-marks-overview.jpg", 0.5)]
)
def test_the_purple_rules_equal_their_definitions_on_real_slides(data, name, mpp):
    path = data / "slides" / name
    every = read_all(path, mpp=mpp, tissue="all")
    assert len(every.xy) == every.plan.grid.rows * every.plan.grid.columns
    squares = every.pixels.reshape(-1, 16, 14, 16, 14, 3).mean(axis=(2, 4))
    expected = {
        "purple": laboratory_purple(squares).sum(axis=(1, 2)) > 100,
        "purple-pixels": [laboratory_purple(patch).sum() >= 100 for patch in every.pixels],
    }
    for rule, keep in expected.items():
        np.testing.assert_array_equal(read_all(path, mpp=mpp, tissue=rule).xy, every.xy[keep])
