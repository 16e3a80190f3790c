"""Time to summarise simulated predictions and write their report.

Run from the project's root: ``python -m benchmarks.report``.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from slidesurv.report.study import write_report
from slidesurv.validation.summary.summarise import summarise
from tests.validation.summary.studies import make_study

IMAGES = ("mhattnsurv", "avgpool", "deepattnmisl", "patchgcn", "abmil")
COMBINED = (*IMAGES, "clinical", *(f"{name}+clinical" for name in IMAGES))
#: Patients, models, repeats, and whether the predictions keep their folds.
CASES = (
    (60, IMAGES[:1], 1, True),
    (1000, IMAGES, 1, True),
    (1000, COMBINED, 5, True),
    (20_000, IMAGES[:1], 1, True),
    (1000, IMAGES[:1], 1, False),
    (10_000, IMAGES[:1], 1, False),
)


def main() -> None:
    print("patients  models  repeats  intervals   statistics (s)  page (s)  page (MB)")
    for patients, models, repeats, folds in CASES:
        study = make_study(patients, models, repeats)
        if not folds:
            study = replace(study, predictions=study.predictions.drop(columns="fold"), tuning=None)
        with tempfile.TemporaryDirectory() as out, threadpool_limits(1, "blas"):
            start = time.perf_counter()
            summary = summarise(study)
            middle = time.perf_counter()
            write_report(summary, Path(out))
            end = time.perf_counter()
            size = Path(out, "report.html").stat().st_size / 1e6
        print(
            f"{patients:8,}  {len(models):6}  {repeats:7}  {'corrected' if folds else 'bootstrap'}"
            f"   {middle - start:14.1f}  {end - middle:8.1f}  {size:9.1f}"
        )


if __name__ == "__main__":
    main()
