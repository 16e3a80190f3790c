import json
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from sksurv.metrics import concordance_index_censored

import slidesurv
from slidesurv import InputError
from slidesurv.features.bags import read_bag
from slidesurv.training import fitting
from tests.training.simulated_bags import simulate_bags

pytestmark = pytest.mark.usefixtures("no_figures")


def c_index(study, model="mhattnsurv"):
    return study.metrics["models"][model]["c_index"]


def as_arrays(bags):
    return {path.stem: read_bag(path).features for path in bags.features.iterdir()}


def fixed_folds(bags, folder, count=3):
    folds = bags.table[["patient_id"]].assign(fold=np.arange(len(bags.table)) % count)
    folds.to_csv(folder / "folds.csv", index=False)
    return folder / "folds.csv", folds["fold"] == 0


def test_a_study_has_its_files_and_finds_the_signal(bags, quick, tmp_path):
    study = slidesurv.cv(bags.features, bags.outcomes, out=tmp_path, repeats=2, **quick)
    table = study.predictions
    assert list(table)[:7] == ["patient_id", "model", "repeat", "fold", "risk", "time", "event"]
    assert (
        table.groupby("repeat")["patient_id"].apply(sorted).tolist()
        == [bags.table["patient_id"].tolist()] * 2
    )
    by_fold = table.groupby(["repeat", "fold"])
    assert np.ptp(by_fold["event"].sum()) <= 1
    assert table.pivot(index="patient_id", columns="repeat", values="fold").corr().iloc[0, 1] < 0.5
    reference = [
        concordance_index_censored(part["event"] == 1, part["time"], part["risk"])[0]
        for _, part in by_fold
    ]
    assert c_index(study) == pytest.approx(np.mean(reference))
    assert c_index(study) > 0.65

    assert not list(tmp_path.glob(".*"))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert len(manifest["inputs"]["slides"]) == 60
    assert tomllib.loads((tmp_path / "settings.toml").read_text())["repeats"] == 2

    fold = by_fold.get_group((2, 3))
    model = tmp_path / "models" / "mhattnsurv-repeat2-fold3.safetensors"
    again = slidesurv.predict(model, bags.features).table.set_index("patient_id")
    assert again["risk"][fold["patient_id"]].tolist() == pytest.approx(
        fold["risk"].tolist(), abs=1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {"models": "all", "covariates": "age,stage", "steps": 3, "inner_folds": 2},
        {"recipe": "paper", "dropout": "0,0.8", "validate_epochs": 3, "test_patches": 10},
    ],
    ids=["every model", "paper"],
)
def test_a_test_folds_outcomes_do_not_move_its_predictions(bags, quick, tmp_path, options):
    folds, tested = fixed_folds(bags, tmp_path, 2)
    rng = np.random.default_rng(0)
    table = bags.table.assign(stage=rng.choice(["I", "II", "III", None], 60))
    table.loc[::7, "age"] = np.nan
    changed = table.copy()
    changed.loc[tested, "time_days"] = rng.integers(1, 3000, tested.sum())
    changed.loc[tested, "event"] = 1 - changed["event"]

    before, after = (
        slidesurv.cv(
            bags.features, outcomes, out=tmp_path / name, folds=folds, **quick | options
        ).predictions.drop(columns=["time", "event"])
        for name, outcomes in (("before", table), ("after", changed))
    )
    pd.testing.assert_frame_equal(
        before.query("fold == 0"), after.query("fold == 0"), check_exact=True
    )
    assert (before.query("fold == 1")["risk"] != after.query("fold == 1")["risk"]).all()


def test_a_test_patients_features_and_covariates_move_no_other_in_the_fold(bags, quick, tmp_path):
    folds, _ = fixed_folds(bags, tmp_path, 2)
    options = quick | {"folds": folds, "models": "deepattnmisl", "covariates": "age"}
    arrays, odd = as_arrays(bags), bags.table["patient_id"][0]
    before = slidesurv.cv(arrays, bags.table, out=tmp_path / "a", **options).predictions
    table = bags.table.assign(age=bags.table["age"].mask(bags.table.index == 0, 999))
    arrays[odd] = 50 * arrays[odd]
    after = slidesurv.cv(arrays, table, out=tmp_path / "b", **options).predictions
    others = (before["fold"] == 0) & (before["patient_id"] != odd)
    pd.testing.assert_frame_equal(before[others], after[others])


def test_the_seed_decides_and_not_order_workers_or_other_models(bags, quick, tmp_path):
    def risks(name, features=bags.features, outcomes=bags.outcomes, **options):
        study = slidesurv.cv(features, outcomes, out=tmp_path / name, **quick | options)
        return study.predictions.query("model == 'mhattnsurv'")["risk"].tolist()

    first = risks("first")
    backwards = dict(sorted(as_arrays(bags).items(), reverse=True))
    shuffled = bags.table.sample(frac=1, random_state=0)
    assert risks("shuffled", backwards, shuffled, models="avgpool,mhattnsurv", workers=2) == first
    assert risks("seed", seed=1) != first


def test_inner_folds_choose_among_dropout_rates(bags, quick, tmp_path):
    slidesurv.cv(bags.features, bags.outcomes, out=tmp_path, **quick | {"dropout": "0,0.95"})
    tuning = pd.read_csv(tmp_path / "tuning.csv")
    best = tuning.groupby("fold")["inner_c_index"].idxmax()
    assert tuning.index[tuning["chosen"]].tolist() == best.tolist()
    assert tuning["dropout"].tolist() == [0, 0.95] * 5


@pytest.mark.parametrize("change", ["shift", "scale"])
def test_one_models_offset_and_scale_change_nothing(bags, quick, tmp_path, monkeypatch, change):
    options = quick | {"covariates": "age"}
    plain = slidesurv.cv(bags.features, bags.outcomes, out=tmp_path / "a", **options)
    score, calls = fitting.score, []

    def distorted(*args, **kwargs):
        calls.append(scores := score(*args, **kwargs))
        return (
            {"shift": scores + 10, "scale": scores * 10}[change] if len(calls) % 7 == 1 else scores
        )

    monkeypatch.setattr(fitting, "score", distorted)
    moved = slidesurv.cv(bags.features, bags.outcomes, out=tmp_path / "b", **options)
    assert len(calls) == 20
    pd.testing.assert_frame_equal(plain.predictions, moved.predictions, atol=1e-8)
    assert plain.findings == moved.findings


def test_identical_features_give_chance_and_the_cohorts_own_curve(bags, quick, tmp_path):
    same = {name: np.full((3 + n % 5, 16), 0.3) for n, name in enumerate(bags.table["patient_id"])}
    options = quick | {"models": "mhattnsurv,abmil,deepattnmisl", "covariates": "age", "steps": 3}
    study = slidesurv.cv(same, bags.outcomes, out=tmp_path, outer_folds=2, **options)
    for model in ("mhattnsurv", "abmil", "deepattnmisl"):
        assert c_index(study, model) == 0.5
        assert c_index(study, f"{model}+clinical") == c_index(study, "clinical")
    alive = (bags.table["time_days"] > 365).mean()
    image_only = study.predictions.query("model == 'mhattnsurv'")
    assert image_only["survival_1y"].mean() == pytest.approx(alive, abs=0.03)


def test_noise_gives_chance_flat_curves_and_no_gain(quick, tmp_path):
    table = simulate_bags(tmp_path, patients=300, patches=2).table
    rng = np.random.default_rng(0)
    noise = {name: rng.normal(size=(8, 64)) for name in table["patient_id"]}
    options = quick | {"steps": 60, "covariates": "true_risk"}
    study = slidesurv.cv(noise, table, out=tmp_path / "out", **options)
    assert c_index(study) == pytest.approx(0.5, abs=0.06)
    assert c_index(study, "clinical") > 0.75
    combined = c_index(study, "mhattnsurv+clinical")
    assert combined == pytest.approx(c_index(study, "clinical"), abs=0.005)
    curves = study.predictions.query("model == 'mhattnsurv'")["survival_2y"]
    own = KaplanMeierFitter().fit(table["time_days"], table["event"]).predict(730.5)
    assert curves.mean() == pytest.approx(own, abs=0.01)
    assert curves.std() < 0.04


def test_grouping_by_site_exposes_a_signal_that_is_only_a_tint(quick, tmp_path):
    rng = np.random.default_rng(0)
    site = np.arange(240) % 24
    tint, hazard = 2 * rng.normal(size=(24, 64)), 1.5 * rng.normal(size=24)
    table = pd.DataFrame({"patient_id": [f"p{n}" for n in range(240)], "site": site, "event": 1})
    table["time"] = rng.exponential(np.exp(-hazard[site]))
    arrays = {f"p{n}": tint[own] + rng.normal(size=(4, 64)) for n, own in enumerate(site)}
    options = quick | {"steps": 40}

    mixed = slidesurv.cv(arrays, table, out=tmp_path / "mixed", **options)
    grouped = slidesurv.cv(arrays, table, out=tmp_path / "grouped", group_by="site", **options)
    assert c_index(mixed) > c_index(grouped) + 0.15
    assert mixed.metrics["models"]["mhattnsurv"]["within_site_c_index"] == pytest.approx(
        0.5, abs=0.07
    )
    assert c_index(grouped) < 0.6
    assert (
        grouped.predictions.merge(table, on="patient_id").groupby("site")["fold"].nunique().max()
        == 1
    )


def test_patchgcn_without_coordinates_is_refused_by_name_or_skipped(bags, quick, tmp_path, caplog):
    arrays, options = as_arrays(bags), quick | {"steps": 1, "outer_folds": 2, "inner_folds": 2}
    with pytest.raises(InputError, match=r"patchgcn.*coordinates"):
        slidesurv.cv(arrays, bags.outcomes, out=tmp_path, models="avgpool,patchgcn", **options)
    study = slidesurv.cv(arrays, bags.outcomes, out=tmp_path, models="all", **options)
    assert set(study.metrics["models"]) == {"mhattnsurv", "avgpool", "deepattnmisl", "abmil"}
    assert "patchgcn was skipped" in caplog.text


def test_a_nan_feature_is_refused_by_name(bags, quick, tmp_path):
    arrays = as_arrays(bags)
    arrays["P0x0007"][2, 3] = np.nan
    with pytest.raises(InputError, match=r"P0x0007.*NaN"):
        slidesurv.cv(arrays, bags.outcomes, out=tmp_path, **quick)


def test_a_result_is_reused_and_replaced_only_when_asked(bags, quick, tmp_path, monkeypatch):
    out, options = tmp_path / "study", quick | {"outer_folds": 3}
    slidesurv.cv(bags.features, bags.outcomes, out=out, **options)
    (out / "models" / "mine.txt").write_text("kept")
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    other_features = as_arrays(bags) | {"P0x0001": np.ones((5, 16))}
    for complaint, features, outcomes, more in [
        ("--seed 0, not 1", bags.features, bags.outcomes, {"seed": 1}),
        ("other outcomes", bags.features, bags.table.assign(time_days=range(1, 61)), {}),
        ("other features", other_features, bags.outcomes, {}),
    ]:
        with pytest.raises(InputError, match=rf"(?s){complaint}.*--overwrite"):
            slidesurv.cv(features, outcomes, out=out, **options | more)
    assert {path: path.read_bytes() for path in before} == before

    with monkeypatch.context() as patch:
        patch.setattr(fitting, "train_members", None)
        moved = shutil.copytree(out, tmp_path / "moved")
        assert slidesurv.cv(
            bags.features, bags.table, out=moved, config=out / "settings.toml"
        ).findings

    slidesurv.cv(
        bags.features, bags.outcomes, out=out, overwrite=True, **quick | {"outer_folds": 2}
    )
    assert sorted(path.name[-17:] for path in (out / "models").iterdir()) == [
        "fold1.safetensors",
        "fold2.safetensors",
        "mine.txt",
    ]


def test_foreign_and_newer_results_are_left_alone(bags, quick, tmp_path):
    (tmp_path / "predictions.csv").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        slidesurv.cv(bags.features, bags.outcomes, out=tmp_path, **quick)
    (tmp_path / "manifest.json").write_text('{"format": "slidesurv study", "format_version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        slidesurv.cv(bags.features, bags.outcomes, out=tmp_path, overwrite=True, **quick)
    assert (tmp_path / "predictions.csv").read_text() == "mine"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_study_resumes_to_the_same_result(bags, quick, tmp_path, monkeypatch, how):
    options, out = quick | {"steps": 40}, tmp_path / "killed"
    words = [
        word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)
    ]
    command = ["-m", "slidesurv", "cv", bags.features, bags.outcomes, "--out", out, *words]
    with subprocess.Popen([sys.executable, *map(str, command)], stderr=subprocess.PIPE) as job:
        while len(list(out.glob(".*/*/*.safetensors"))) < 3:
            assert job.poll() is None
            time.sleep(0.01)
        with pytest.raises(InputError, match="another slidesurv job"):
            slidesurv.cv(bags.features, bags.outcomes, out=out, **options)
        job.send_signal(how)
        assert b"Traceback" not in job.communicate()[1]
    finished = len(list(out.glob(".*/*/*.safetensors")))
    assert finished < 20
    assert not (out / "predictions.csv").exists()

    whole = slidesurv.cv(bags.features, bags.outcomes, out=tmp_path / "whole", **options)
    train, calls = fitting.train_members, []
    monkeypatch.setattr(fitting, "train_members", lambda *args: calls.append(1) or train(*args))
    resumed = slidesurv.cv(bags.features, bags.outcomes, out=out, **options)
    assert len(calls) == 20 - finished
    pd.testing.assert_frame_equal(resumed.predictions, whole.predictions, check_exact=True)
    assert not list(out.glob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_attention_finds_a_rare_tissue_that_the_mean_misses(tmp_path, seed):
    rare = simulate_bags(tmp_path, patients=300, patches=300, width=128, rare=0.04, seed=seed)
    study = slidesurv.cv(
        rare.features, rare.outcomes, out=tmp_path / "out", models="mhattnsurv,avgpool"
    )
    truth = rare.table
    best = concordance_index_censored(truth["event"] == 1, truth["time_days"], truth["true_risk"])[
        0
    ]
    print(
        f"true {best:.3f}, MHAttnSurv {c_index(study):.3f}, AvgPool {c_index(study, 'avgpool'):.3f}"
    )
    assert c_index(study) > best - 0.05
    assert c_index(study) > c_index(study, "avgpool") + 0.1
