import csv
import logging

import h5py
import pytest
from PIL import Image

import slidesurv
from slidesurv.features.inventory import find_inputs
from tests.features.small_slides import in_process, small_slide  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")


def table(folder):
    with (folder / "slides.csv").open(encoding="utf-8") as file:
        return {row["slide_id"]: row for row in csv.DictReader(file)}


def test_an_untidy_folder_is_finished_and_accounted_for(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    slides, out = tmp_path / "slides", tmp_path / "slides/features"
    small_slide(slides / "a/é 1.svs", 3, 2)
    small_slide(slides / "b/é 1.svs", mpp=None, objective=20)
    small_slide(slides / "blank.svs", regions=[])
    small_slide(slides / "unscaled.svs", mpp=None)
    (slides / "junk.svs").write_text("not a slide")
    (slides / "empty.svs").touch()
    (slides / "notes.txt").write_text("x")

    result = slidesurv.extract(slides, out=out)

    rows = table(out)
    assert {name: row["status"] for name, row in rows.items()} == {
        "a/é 1": "done",
        "b/é 1": "done",
        "blank": "blank",
        "empty.svs": "failed",
        "junk": "failed",
        "notes.txt": "skipped",
        "unscaled": "failed",
    }
    assert {failure.item for failure in result.failed} == {"blank", "empty.svs", "junk", "unscaled"}
    assert "Leaving out unscaled: records no scale" in caplog.text
    stated = [rows["a/é 1"][name] for name in ("n_patches", "mpp", "mpp_source", "tissue_mm2")]
    assert stated == ["6", "0.5", "slide", "0.301"]
    assert rows["b/é 1"]["mpp_source"] == "objective"
    with h5py.File(out / "a/é 1.h5") as file:
        assert file["features"].shape == (6, 512)
        corners = [[x, y] for x in (0, 448, 896) for y in (0, 448)]
        assert sorted(file["coords"][:].tolist()) == corners
        assert file["coords"].attrs["patch_size_level0"] == 448
        assert [file.attrs[name] for name in ("level0_width", "bounds_x")] == [1344, 0]
    for slide_id in ("a/é 1", "blank"):
        with Image.open(out / f"previews/{slide_id}.tissue.jpg") as preview:
            assert preview.width > preview.height
    assert not list(out.rglob(".*"))

    inventory = find_inputs(out)
    assert inventory.files == result.files
    assert set(inventory.without_features) == {failure.item for failure in result.failed}

    again = slidesurv.extract(slides, out=out, mpp=0.5)
    assert (again.n_reused, list(again.files)) == (2, ["a/é 1", "b/é 1", "unscaled"])
    assert list(table(out)) == list(rows)


def test_it_is_an_input_error_when_no_slide_can_be_used(tmp_path):
    for name in "ab":
        small_slide(tmp_path / f"{name}.svs", mpp=264.58)
    with pytest.raises(slidesurv.InputError, match=r"a, b: records 264.58 µm/px.*--mpp"):
        slidesurv.extract(tmp_path, out=tmp_path / "out")
