"""The cohort in numbers: the paper's Table 1."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from slidesurv.stats.estimates import Estimate
from slidesurv.stats.kaplan_meier import kaplan_meier
from slidesurv.validation.summary.covariates import is_numeric
from slidesurv.validation.summary.inputs import StudyResults
from slidesurv.validation.summary.shortcuts import slide_counts


@dataclass(frozen=True)
class Covariate:
    missing: int
    #: The quartiles of a number, or the patients in each category.
    quartiles: tuple[float, ...] | None
    categories: Mapping[str, int] | None


@dataclass(frozen=True)
class Description:
    patients: int
    events: int
    slides: int | None
    patches: int | None
    sites: int | None
    endpoint: str | None
    time_unit: str | None
    #: By reverse Kaplan-Meier: how long patients would have been followed without an event.
    median_follow_up: Estimate
    #: The plain median of the times, which the paper calls follow-up.
    median_time: float
    median_survival: Estimate
    excluded_patients: Mapping[str, int]
    covariates: Mapping[str, Covariate]


def describe(results: StudyResults) -> Description:
    cohort, patches = results.cohort, results.patch_counts
    slides = slide_counts(results)
    return Description(
        patients=len(cohort.time),
        events=int(cohort.event.sum()),
        slides=None if slides is None else int(slides.sum()),
        patches=None if patches is None else int(np.asarray(patches).sum()),
        sites=None if cohort.sites is None else len(set(cohort.sites)),
        endpoint=cohort.endpoint,
        time_unit=cohort.time_unit,
        median_follow_up=kaplan_meier(cohort.time, ~cohort.event).median(),
        median_time=float(np.median(cohort.time)),
        median_survival=kaplan_meier(cohort.time, cohort.event).median(),
        excluded_patients={why: int(n) for why, n in cohort.excluded_patients.items() if n},
        covariates={str(name): _covariate(column) for name, column in cohort.covariates.items()},
    )


def _covariate(column: pd.Series) -> Covariate:
    missing, known = int(column.isna().sum()), column.dropna()
    if is_numeric(column) and len(known):
        return Covariate(missing, tuple(known.astype(float).quantile([0.25, 0.5, 0.75])), None)
    counts = known.value_counts().sort_index()
    return Covariate(missing, None, {str(level): int(count) for level, count in counts.items()})
