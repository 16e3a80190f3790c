import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from slidesurv.viewer.identity import match_slides
from tests.slides.builders import mottle, write_image
from tests.training.simulated_bags import simulate_bags
from tests.viewer.asking import asking
from tests.viewer.small_study import LABEL, PATCH, cross_validate, grid

QUICKEST = {"models": "avgpool", "outer_folds": 2, "inner_folds": 2, "steps": 3}


def test_a_moved_study_finds_its_own_slides(copy):
    with asking(copy) as ask:
        scenes = [ask.json(ask.slide(slide_id)) for slide_id in ask.study["slides"]]
    assert all(scene["image"] and scene["mpp"] == 0.5 and not scene["notes"] for scene in scenes)


def test_moved_slides_leave_a_blank_ground_until_they_are_named(copy, tmp_path, caplog):
    shutil.move(copy / "slides", tmp_path / "disk" / "scans")
    with asking(copy) as ask:
        scene = ask.json(ask.slide("two/b"))
        assert (scene["image"], scene["patches"]["box"]) == (None, [0, 0, 640, 512])
        assert "is no longer at" in scene["notes"][0]
        assert ask.maps("two")["raising"]
    assert "49 of 49 slides were not found" in caplog.text
    with asking(copy, slides=tmp_path / "disk") as ask:
        for slide_id in ("hot", "two/b"):
            scene = ask.json(ask.slide(slide_id))
            assert (bool(scene["image"]), scene["notes"]) == (True, [])


def test_a_slide_that_is_replaced_even_while_on_view_is_not_shown(copy, study):
    with asking(copy) as ask:
        slide = ask.slide("s1")
        before = ask.get(f"{slide}/tiles/0/0/0").content
        shutil.copy(copy / "slides" / "s2.svs", copy / "slides" / "s1.svs")
        for path in ("tiles/0/0/0", "patches/0"):
            refusal = ask.client.get(f"{slide}/{path}")
            assert (refusal.status_code, "content differs" in refusal.text) == (409, True)
        assert ask.json(slide)["image"] is None
    with asking(copy, slides=study / "slides") as ask:
        assert ask.get(f"{slide}/tiles/0/0/0").content == before


@pytest.mark.parametrize("fault", ["features", "coords", "missing", "damaged"])
def test_one_changed_feature_file_stops_all_of_that_patients_maps_and_no_more(copy, fault):
    path = copy / "features" / "two" / "b.h5"
    with asking(copy) as ask:
        assert ask.maps("two")["raising"]
        if fault == "missing":
            path.unlink()
        elif fault == "damaged":
            path.write_bytes(path.read_bytes()[:3000])
        else:
            with h5py.File(path, "r+") as file:
                file[fault][5, 1] += 1
        assert "b.h5" in ask.maps("two")["problem"]
        unchanged = f"{ask.patient('two')}/{ask.slide('two/a')}/measures/0/heads/0"
        assert ask.client.get(unchanged).status_code == 409
        scene = ask.json(ask.slide("two/b"))
        assert (bool(scene["image"]), scene["patches"], scene["notes"]) == (True, None, [])
        assert ask.json(ask.patient("two"))["curve"]
        assert ask.maps("hot")["raising"]


def test_a_slide_that_was_replaced_and_extracted_again_is_not_shown(copy):
    shutil.copy(copy / "slides" / "s2.svs", copy / "slides" / "s1.svs")
    shutil.copy(copy / "features" / "s2.h5", copy / "features" / "s1.h5")
    with asking(copy) as ask:
        scene = ask.json(ask.slide("s1"))
    assert (scene["image"], scene["patches"]) == (None, None)


def test_nothing_but_the_studys_own_scans_is_served(ask):
    slide = ask.slide("s0")
    coarsest = ask.json(slide)["image"]["coarsest"]
    for power in range(coarsest + 1):
        assert np.abs(ask.picture(f"{slide}/tiles/{power}/0/0") - np.array(LABEL)).sum(2).min() > 99
    others = [
        *("manifest.json", "slides/s0.svs", "%2e%2e/manifest.json", "..%2fserver.py", "slides/-1"),
        *("slides/49", "slides/%23", f"{slide}/label", f"{slide}/tiles/{coarsest + 1}/0/0"),
        *(f"{slide}/patches/20", "models/2", "models/0/patients/48", f"slides/{'9' * 5000}"),
        f"{ask.patient('hot')}/{slide}/measures/0/heads/0",
        f"{ask.patient('hot')}/{ask.slide('hot')}/measures/0/heads/5",
    ]
    assert {ask.client.get(path).status_code for path in others} == {404}


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A study of other toolkits' features, in which each patient is a case."""
    root = tmp_path_factory.mktemp("foreign")
    names = ["clam", "stamp", "unscaled", "small", "resized", "bare", "single", "absent", "twice"]
    names += [f"p{number}" for number in range(11)]
    rng, xy = np.random.default_rng(0), grid(128, 0, 512, 256)
    (root / "features" / "h5_files").mkdir(parents=True)
    for name in names:
        count = 1 if name == "single" else len(xy)
        with h5py.File(root / "features" / "h5_files" / f"{name}.h5", "w") as file:
            stamp = name in ("stamp", "unscaled")
            file["feats" if stamp else "features"] = rng.normal(size=(count, 8))
            if name != "bare":
                file["coords"] = xy[:count] * (0.25 if stamp else 1)
            if stamp:
                file.attrs.update(unit="um", tile_size_um=PATCH * 0.25)
            if name == "resized":
                file.attrs.update(level0_width=1280, level0_height=1024)
        image = mottle((256, 256) if name == "small" else (640, 512))
        for folder in {"absent": [], "twice": ["a", "b"]}.get(name, ["a"]):
            mpp = None if name == "unscaled" else 0.25
            write_image(root / "slides" / folder / f"{name}.svs", image, mpp=mpp)
    outcomes = pd.DataFrame({"patient_id": names, "time": np.arange(20) + 1, "event": 1})
    cross_validate(root / "features", outcomes, root / "study", **QUICKEST)
    with asking(root / "study", slides=root / "slides") as ask:
        yield ask


@pytest.mark.parametrize(
    ("name", "image", "box", "mpp", "note"),
    [
        ("clam", True, [128, 0, 640, 256], 0.25, "matched by name alone"),
        ("stamp", True, [128, 0, 640, 256], 0.25, "matched by name alone"),
        ("unscaled", False, [32, 0, 160, 64], 1, "records no scale"),
        ("small", False, [128, 0, 640, 256], None, "beyond its edge"),
        ("resized", False, [128, 0, 640, 256], None, "1280 × 1024"),
        ("bare", True, None, 0.25, "has no coordinates"),
        ("single", True, [128, 0, 384, 256], 0.25, "size of a patch is not recorded"),
        ("absent", False, [128, 0, 640, 256], None, "was not found"),
        ("twice", False, [128, 0, 640, 256], None, "could be the slide"),
    ],
)
def test_other_toolkits_patches_lie_on_a_slide_only_if_they_can(
    foreign, name, image, box, mpp, note
):
    scene = foreign.json(foreign.slide(f"h5_files/{name}"))
    found = bool(scene["image"]), scene["patches"] and scene["patches"]["box"], scene["mpp"]
    assert found == (image, box, mpp)
    assert note in scene["notes"][-1]
    maps = foreign.maps(name)
    assert bool(maps["raising"] or maps["lowering"]) == bool(box)
    assert foreign.study["unit"] == "time units"


def test_features_that_moved_are_found_inside_the_study_and_arrays_are_said_to_be_gone(tmp_path):
    bags = simulate_bags(tmp_path, patients=20)
    arrays = {path.stem: np.load(path) for path in bags.features.iterdir()}
    cross_validate(arrays, bags.outcomes, tmp_path / "arrays", **QUICKEST)
    with asking(tmp_path / "arrays") as ask:
        assert "given as arrays" in ask.maps("P0x0000")["problem"]
        assert ask.json("slides/0")["patches"] is None
    cross_validate(bags.features, bags.outcomes, tmp_path / "files", **QUICKEST)
    bags.features.rename(tmp_path / "files" / "features")
    with asking(tmp_path / "files") as ask:
        assert ask.maps("P0x0000")["nPatches"] == len(arrays["P0x0000"])


@pytest.mark.parametrize(
    ("slide_ids", "found", "expected"),
    [
        (["P1/A", "P2/A"], ["scans/P1/A", "P2/A"], [["scans/P1/A"], ["P2/A"]]),
        (["P1/A", "P2/A"], ["P2/A", "A", "P3/A"], [[], ["P2/A"]]),
        (["h5/x", "h5/y"], ["1f/x", "2e/y", "3d/y"], [["1f/x"], ["2e/y", "3d/y"]]),
        (["x", "a/x"], ["a/x"], [[], ["a/x"]]),
        (["007", "P1.a"], ["7", "P1", "P1.b"], [[], []]),
    ],
)
def test_a_slide_is_never_taken_for_another_of_the_same_name(slide_ids, found, expected):
    matched = match_slides(slide_ids, {name: Path(name) for name in found})
    assert [[path.as_posix() for path in paths] for paths in matched.values()] == expected
