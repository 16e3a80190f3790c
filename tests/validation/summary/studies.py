"""Simulated cohorts, and a cross-validation that really retrains a small Cox model."""

from dataclasses import replace

import numpy as np
import pandas as pd

from slidesurv.cohort.patients import Cohort
from slidesurv.settings import Settings
from slidesurv.stats.cox import baseline_hazard, fit_cox
from slidesurv.stats.horizons import choose_horizons
from slidesurv.validation.summary.inputs import StudyResults


def simulate_outcomes(log_hazard, rng):
    """Whole days, so with ties; about half of the patients have the event."""
    time = np.ceil(1500 * rng.exponential(np.exp(-log_hazard)))
    censoring = np.ceil(rng.uniform(30, 2200, len(time)))
    return np.minimum(time, censoring), time <= censoring


def make_cohort(time, event, **changes):
    ids = tuple(f"P{number:05}" for number in range(len(time)))
    cohort = Cohort(
        patient_ids=ids,
        time=np.asarray(time, float),
        event=np.asarray(event, bool),
        time_unit="days",
        endpoint="os",
        slide_ids={},
        covariates=pd.DataFrame(index=list(ids)),
        sites=None,
        groups=None,
        excluded=(),
        excluded_patients={},
    )
    return replace(cohort, **changes)


def stratified_folds(event, rng, count=5):
    return np.argsort(np.lexsort((rng.random(len(event)), event))) % count + 1


def cross_validate(cohort, features, splits, ridge=100.0):
    """Predictions of a ridge Cox model for each entry of ``features``; and each fold's weights."""
    horizons = choose_horizons(cohort.time, cohort.event, cohort.time_unit)
    parts, weights = [], {model: [] for model in features}
    for model, x in features.items():
        for repeat, split in enumerate(splits, 1):
            for fold in np.unique(split):
                test = split == fold
                time, event = cohort.time[~test], cohort.event[~test]
                coef = fit_cox(x[~test], time, event, ridge=ridge).coef
                known, risk = x[~test] @ coef, x[test] @ coef
                hazards = baseline_hazard(known, time, event, [h.time for h in horizons])
                group = np.digitize(risk, np.quantile(known, [1 / 3, 2 / 3]))
                part = {
                    "patient_id": np.array(cohort.patient_ids)[test],
                    "model": model,
                    "repeat": repeat,
                    "fold": fold,
                    "risk": risk,
                    "time": cohort.time[test],
                    "event": cohort.event[test].astype(int),
                    "risk_group": np.array(["low", "medium", "high"])[group],
                }
                for horizon, hazard in zip(horizons, hazards, strict=True):
                    reached = horizon.time <= time.max()
                    part[horizon.column] = np.exp(-hazard * np.exp(risk)) if reached else np.nan
                parts.append(pd.DataFrame(part))
                weights[model].append(coef)
    return pd.concat(parts, ignore_index=True), weights


def make_study(patients=200, models=("mhattnsurv",), repeats=1, signal=0.8, seed=0):
    """A study with sites, slides, covariates that matter, and a grid of dropout rates."""
    rng = np.random.default_rng(seed)
    image, age = rng.normal(size=(patients, 6)), rng.normal(size=patients)
    stage = rng.integers(3, size=patients)
    cohort = make_cohort(*simulate_outcomes(signal * (image[:, 0] + (age + stage - 1) / 2), rng))
    covariates = {"age": (62 + 10 * age).round(), "stage": np.array(["I", "II", "III"])[stage]}
    cohort = replace(
        cohort,
        covariates=pd.DataFrame(covariates, index=list(cohort.patient_ids)),
        sites=tuple(rng.choice(list("ABCD"), patients).tolist()),
        slide_ids={name: (name,) * rng.integers(1, 4) for name in cohort.patient_ids},
        excluded_patients={"no slide": 7, "no follow-up time": 2},
    )
    clinical = np.column_stack([age, stage])
    features = {}
    for number, model in enumerate(models):
        blurred = image + 0.5 * number * rng.normal(size=image.shape)
        features[model] = np.column_stack([image, clinical]) if "+" in model else blurred
    features |= {"clinical": clinical} if "clinical" in models else {}
    splits = [stratified_folds(cohort.event, rng) for _ in range(repeats)]
    tuning = pd.DataFrame(
        [
            (models[0], repeat, fold, rate, *rng.normal(0.6 + rate / 20, 0.02, 2), rate == 0.8)
            for repeat in range(1, repeats + 1)
            for fold in range(1, 6)
            for rate in (0.0, 0.5, 0.8)
        ],
        columns=["model", "repeat", "fold", "dropout", "inner_c_index", "outer_c_index", "chosen"],
    )
    return StudyResults(
        cohort,
        cross_validate(cohort, features, splits, ridge=5.0)[0],
        Settings(repeats=repeats, covariates=("age", "stage")),
        patch_counts=rng.integers(50, 5000, patients),
        tuning=tuning,
        training={models[0]: {"steps": 400, "train_patches": 16, "learning_rate": 3e-4}},
    )


def site_study(site_effect, sites, patients=500):
    """Features that hold a site's tint and nothing else."""
    rng = np.random.default_rng(0)
    site = rng.integers(sites, size=patients)
    outcomes = simulate_outcomes(site_effect * np.linspace(-1, 1, sites)[site], rng)
    cohort = make_cohort(*outcomes, sites=tuple(map(str, site)))
    x = 3 * rng.normal(size=(sites, 20))[site] + rng.normal(size=(patients, 20))
    table = cross_validate(cohort, {"model": x}, [stratified_folds(cohort.event, rng)])[0]
    return StudyResults(cohort, table, Settings(), tissue_mm2=np.exp(rng.normal(size=patients)))
