import math

import pytest

from slidesurv.errors import InputError
from slidesurv.slides.opening import open_slide
from slidesurv.slides.scale import RecordedScale, Scale, choose_scale
from tests.slides.builders import write_slide


@pytest.mark.parametrize(
    ("recorded", "given", "expected"),
    [
        ((0.25, 0.25, 40), {}, (0.25, 0.25, "slide")),
        ((0.25, 0.25, 40), {"mpp": 0.5}, (0.25, 0.25, "slide")),
        ((0.25, 0.25, 40), {"mpp": 0.5, "slide_mpp": 0.3}, (0.3, 0.3, "table")),
        ((0.25, 0.25, 40), {"slide_mpp": math.nan}, (0.25, 0.25, "slide")),
        ((0.2325, 0.2325, 20), {}, (0.2325, 0.2325, "slide")),
        ((None, None, 40), {"mpp": 0.5}, (0.25, 0.25, "objective")),
        ((264.58, 264.58, 20), {}, (0.5, 0.5, "objective")),
        ((264.58, 264.58, None), {"mpp": 0.5}, (0.5, 0.5, "--mpp")),
        ((None, None, 4000), {"mpp": 0.5}, (0.5, 0.5, "--mpp")),
        ((None, 0.5, None), {}, (0.5, 0.5, "slide")),
        ((0.5, 0.25, None), {}, (0.5, 0.25, "slide")),
        ((0.2271, 0.2272, None), {}, (0.2271, 0.2271, "slide")),
    ],
)
def test_the_first_usable_source_wins(recorded, given, expected):
    assert choose_scale("s", RecordedScale(*recorded), **given) == Scale(*expected)


@pytest.mark.parametrize(
    ("recorded", "claim"),
    [
        ((None, None), "no scale"),
        ((264.58, 264.58), "264.58 µm/px"),
        ((0.005, 0.005), "0.005 µm/px"),
        ((0.25, 2.5), "0.25 by 2.5 µm/px"),
    ],
)
def test_no_scale_is_guessed(recorded, claim):
    with pytest.raises(InputError, match=f"a/s1: records {claim}.*\n.*--mpp"):
        choose_scale("a/s1", RecordedScale(*recorded))


@pytest.mark.parametrize("given", [{"mpp": 20}, {"mpp": 10}, {"slide_mpp": 40}, {"slide_mpp": 0}])
def test_a_magnification_is_not_taken_for_a_scale(given):
    with pytest.raises(InputError, match="not magnification"):
        choose_scale("s", RecordedScale(), **given)


@pytest.mark.parametrize(
    ("written", "mpp"), [("0,25", 0.25), ("0.2520 ", 0.252), ("0", None), ("nan", None), ("", None)]
)
def test_aperio_scales_as_scanners_write_them(tmp_path, written, mpp):
    path = write_slide(tmp_path / "s.svs", (512, 512), mpp=written, objective="40.0")
    with open_slide(path) as slide:
        assert slide.recorded_scale == RecordedScale(mpp, mpp, 40)
