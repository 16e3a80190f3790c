"""The default model beside ridge Cox, the clinical model and their combination, on real cohorts.

    python -m benchmarks.cohorts DATA/tcga --out DIR [--repeats 3] [--models all] [--recipe paper]

Each subfolder of the first argument is a cohort, with ``features/`` and ``outcomes.csv``. Ridge
Cox on z-scored bag means gets the study's own outer folds, and its penalty is chosen on the
study's own inner folds. It is also shown at 100, which suits the TCGA cohorts in hindsight.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import slidesurv
from slidesurv.features.bags import read_bag
from slidesurv.stats.concordance import harrell_c
from slidesurv.stats.cox import fit_cox
from slidesurv.validation.splits import make_splits

PENALTIES = (10, 30, 100, 300, 1000, 3000)
COVARIATES = ("age", "stage", "grade")


def ridge_c_indices(folder: Path, settings: slidesurv.Settings) -> dict[str, float]:
    checked = slidesurv.check(folder / "features", folder / "outcomes.csv")
    cohort = checked.cohort
    means = np.array(
        [
            np.vstack([read_bag(checked.files[s]).features for s in cohort.slide_ids[p]]).mean(0)
            for p in cohort.patient_ids
        ]
    )

    def c_index(train: np.ndarray, test: np.ndarray, penalty: float) -> float:
        z = (means - means[train].mean(0)) / means[train].std(0)
        fit = fit_cox(z[train], cohort.time[train], cohort.event[train], ridge=penalty)
        return harrell_c(cohort.time[test], cohort.event[test], z[test] @ fit.coef)

    outer = []
    for part in (split.partition for split in make_splits(cohort, settings)):
        held = [part.inner_fold == fold for fold in range(settings.inner_folds)]
        inner = {
            penalty: np.mean([c_index(part.train[~h], part.train[h], penalty) for h in held])
            for penalty in PENALTIES
        }
        outer.append([c_index(part.train, part.test, p) for p in (max(inner, key=inner.get), 100)])
    return dict(zip(("ridge, tuned", "ridge, penalty 100"), np.mean(outer, 0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cohorts", nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    for name in ("seed", "models", "recipe", "device"):
        parser.add_argument(f"--{name}")
    options = vars(parser.parse_args())
    data, out, names = (options.pop(name) for name in ("data", "out", "cohorts"))
    splitting = slidesurv.Settings(repeats=options["repeats"], seed=options["seed"] or 0)

    columns, seconds = {}, {}
    for name in names or sorted(path.name for path in data.iterdir() if path.is_dir()):
        outcomes = data / name / "outcomes.csv"
        covariates = [column for column in pd.read_csv(outcomes, nrows=0) if column in COVARIATES]
        start = time.perf_counter()
        study = slidesurv.cv(
            data / name / "features", outcomes, out=out / name, covariates=covariates, **options
        )
        seconds[name] = round(time.perf_counter() - start)
        columns[name] = {model: row["c_index"] for model, row in study.metrics["models"].items()}
        with threadpool_limits(1):
            columns[name] |= ridge_c_indices(data / name, splitting)
    table = pd.DataFrame(columns)
    print(table.assign(mean=table.mean(axis=1)).round(4).to_string())
    print("seconds for cv:", seconds)


if __name__ == "__main__":
    main()
