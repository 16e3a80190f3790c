"""A small study with what a viewer must cope with: bounds, two slides, odd IDs and named folds."""

import json
from unittest import mock

import numpy as np
import pandas as pd

import slidesurv
from slidesurv.features.bags import write_bag
from slidesurv.features.definition import FeatureDefinition
from slidesurv.features.survey import fingerprint
from tests.slides.builders import mottle, write_image
from tests.slides.other_formats import write_mirax

WIDTH, PATCH = 16, 128
MARKUP = '=<img src="x" onerror="alert(1)">&amp; 癌'
#: Patient "hot" has a MIRAX slide whose scan is this box (x, y, width, height) of level 0.
SCANNED = (768, 512, 2560, 1024)
#: Its one green patch is also the one that raises the risk most.
HOT_XY, GREEN = (2304, 768), (20, 200, 40)
#: Patient "two" has this patch, the next highest, on the second of their slides.
SECOND_XY = (384, 256)
LABEL = (0, 255, 255)
PATIENTS = ["hot", "two", MARKUP, "007", "7", "NA", *(f"p{number}" for number in range(42))]


def grid(x, y, width, height, step=PATCH):
    return np.mgrid[x : x + width : step, y : y + height : step].reshape(2, -1).T


def write_inputs(root):
    """Slides and features whose first column is the patient's log hazard. Gives the outcomes."""
    rng = np.random.default_rng(0)
    grades = dict(zip(PATIENTS, [0, 0, *rng.normal(size=len(PATIENTS) - 2)], strict=True))
    owners = {"hot": "hot", "two/a": "two", "two/b": "two"}
    owners |= {f"s{number}": patient for number, patient in enumerate(PATIENTS[2:])}
    for number, (slide_id, patient) in enumerate(owners.items()):
        box = SCANNED if slide_id == "hot" else (0, 0, 640, 512)
        image, xy = mottle(box[2:], seed=number), grid(*box)
        features = rng.normal(0, 0.3, (len(xy), WIDTH))
        features[:, 0] += grades[patient]
        if planted := {"hot": HOT_XY, "two/b": SECOND_XY}.get(slide_id):
            features[(xy == planted).all(1)] = np.eye(WIDTH)[0] * 5
            x, y = np.subtract(planted, box[:2])
            image[y : y + PATCH, x : x + PATCH] = GREEN
        if slide_id == "hot":
            slide = write_mirax(root / "slides" / "hot.mrxs", image, corner=(3, 2))
        else:
            label = np.full((300, 300, 3), LABEL, np.uint8)
            slide = write_image(root / "slides" / f"{slide_id}.svs", image, label=label)
        write_bag(
            root / "features" / f"{slide_id}.h5",
            features,
            xy,
            FeatureDefinition(WIDTH),
            patch_size_level0=PATCH,
            slide_mpp=0.5,
            source_fingerprint=fingerprint(slide),
        )
    outcomes = pd.DataFrame({"patient_id": PATIENTS, "age": rng.integers(40, 80, len(PATIENTS))})
    risk = 2.5 * np.array(list(grades.values())) + (outcomes["age"] - 60) / 20
    outcomes["time_days"] = np.ceil(rng.exponential(900 * np.exp(-risk))).clip(max=3000)
    outcomes["event"] = (outcomes["time_days"] < 3000).astype(int)
    slides = pd.DataFrame({"slide_id": list(owners), "patient_id": list(owners.values())})
    return slides.merge(outcomes)


def cross_validate(features, outcomes, out, **options):
    quick = {"steps": 40, "train_patches": 8, "dropout": [0.0], "workers": 1, "device": "cpu"}
    with mock.patch("slidesurv.report.study.write_page"):
        return slidesurv.cv(features, outcomes, out=out, **quick | options)


def write_folds(path, names):
    folds = np.resize(names, len(PATIENTS))
    pd.DataFrame({"patient_id": PATIENTS, "fold": folds}).to_csv(path, index=False)
    return path


def build_study(root):
    """A folder that holds its own slides and features, and records them as ``run`` does."""
    outcomes = write_inputs(root)
    outcomes.to_csv(root / "outcomes.csv", index=False)
    folds = write_folds(root / "folds.csv", [10, 2, 0])
    options = {"models": "mhattnsurv,avgpool", "heads": 4, "covariates": "age", "folds": folds}
    cross_validate(root / "features", outcomes, root, **options)
    manifest = json.loads((root / "manifest.json").read_bytes())
    for slide_id, entry in manifest["inputs"]["slides"].items():
        entry["image"] = f"slides/{slide_id}.{'mrxs' if slide_id == 'hot' else 'svs'}"
    (root / "manifest.json").write_text(json.dumps(manifest))
    return root
