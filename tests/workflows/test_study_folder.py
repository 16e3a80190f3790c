import json
import shutil

import numpy as np
import pandas as pd
import pytest

import slidesurv
from slidesurv import InputError
from slidesurv.features.bags import read_bag, write_bag
from slidesurv.features.inventory import find_inputs

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def tiny(quick):
    return quick | {"steps": 2, "outer_folds": 2, "inner_folds": 2, "models": "avgpool"}


@pytest.mark.parametrize("command", ["cv", "run", "ablate"])
@pytest.mark.parametrize("name", ["cohort.csv", "excluded.csv", "splits.csv", "settings.toml"])
def test_the_users_own_files_in_the_output_folder_are_kept(bags, tmp_path, command, name):
    mine = shutil.copy(bags.outcomes, tmp_path / name)
    with pytest.raises(InputError, match=f"holds {name}"):
        getattr(slidesurv, command)(bags.features, bags.outcomes, out=tmp_path)
    with pytest.raises(InputError, match="is an input"):
        getattr(slidesurv, command)(bags.features, mine, out=tmp_path, overwrite=True)
    assert mine.read_bytes() == bags.outcomes.read_bytes()


def test_a_file_that_turns_out_to_be_in_the_way_is_kept(bags, tiny, tmp_path):
    mine = tmp_path / "models" / "avgpool-repeat1-fold2.safetensors"
    mine.parent.mkdir()
    mine.write_text("mine")
    with pytest.raises(InputError, match=mine.name):
        slidesurv.cv(bags.features, bags.outcomes, out=tmp_path, **tiny)
    assert mine.read_text() == "mine"


def test_a_study_may_follow_a_check_but_a_check_leaves_a_study_alone(bags, tiny, tmp_path):
    slidesurv.check(bags.features, bags.outcomes, out=tmp_path)
    slidesurv.cv(bags.features, bags.outcomes, out=tmp_path, **tiny)
    with pytest.raises(InputError, match="holds a study"):
        slidesurv.check(bags.features, bags.table[:40], out=tmp_path, overwrite=True)
    assert len(pd.read_csv(tmp_path / "cohort.csv")) == 60


def test_a_reused_study_follows_its_inputs_and_notices_new_exclusions(bags, tiny, tmp_path):
    out, moved = tmp_path / "study", shutil.copytree(bags.features, tmp_path / "moved")
    slidesurv.cv(bags.features, bags.outcomes, out=out, **tiny)
    (moved / "notes.txt").touch()
    slidesurv.cv(moved, bags.outcomes, out=out, **tiny)
    slide = json.loads((out / "manifest.json").read_text())["inputs"]["slides"]["P0x0000"]
    assert slide["features"] == (moved / "P0x0000.h5").as_posix()
    assert pd.read_csv(out / "excluded.csv")["item"].tolist() == ["notes.txt"]

    longer = pd.concat([bags.table, bags.table[:1].assign(patient_id="no slide")])
    with pytest.raises(InputError, match="other exclusions"):
        slidesurv.cv(moved, longer, out=out, **tiny)


def test_a_graph_model_notices_moved_patches(bags, quick, tmp_path):
    features = shutil.copytree(bags.features, tmp_path / "features")
    options = quick | {
        "steps": 1,
        "inner_folds": 2,
        "models": "patchgcn",
        "out": tmp_path / "model",
    }
    slidesurv.train(features, bags.outcomes, **options)
    bag = read_bag(features / "P0x0000.h5")
    moved = np.random.default_rng(0).permutation(bag.coords)
    write_bag(features / "P0x0000.h5", bag.features, moved, bag.info.definition)
    with pytest.raises(InputError, match="--overwrite"):
        slidesurv.train(features, bags.outcomes, **options)


def test_one_slide_under_two_patients_is_said_in_the_findings(bags, tiny, tmp_path, caplog):
    features = shutil.copytree(bags.features, tmp_path / "features")
    shutil.copy(features / "P0x0001.h5", features / "P0x0002.h5")
    study = slidesurv.cv(features, bags.outcomes, out=tmp_path / "study", **tiny)
    assert "(P0x0001, P0x0002)" in caplog.text
    assert "identical features" in study.findings[0]


def test_a_studys_own_figures_are_not_taken_for_slides(bags, tmp_path):
    shutil.copytree(bags.features, tmp_path / "features")
    (tmp_path / "figures").mkdir()
    for name in ("metrics.json", "report.html", "figures/auc.png"):
        (tmp_path / name).write_text("x")
    inventory = find_inputs(tmp_path)
    assert (inventory.kind, len(inventory.files)) == ("features", 60)
    assert not [left for left in inventory.skipped if "auc" in left.item]
