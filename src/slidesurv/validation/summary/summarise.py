"""Every figure of merit of a study, as values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slidesurv.execution import Advance
from slidesurv.stats.arrays import Floats
from slidesurv.stats.calibration import log_cumulative_hazard
from slidesurv.stats.concordance import uno
from slidesurv.stats.estimates import Estimate
from slidesurv.validation.summary import discrimination
from slidesurv.validation.summary.averaging import Average, Averager
from slidesurv.validation.summary.covariates import adjustment_terms
from slidesurv.validation.summary.description import Description, describe
from slidesurv.validation.summary.discrimination import Comparison, FoldScore
from slidesurv.validation.summary.folds import Folds, Predictions, align
from slidesurv.validation.summary.hazards import (
    Effect,
    RiskGroups,
    coefficient,
    effects,
    risk_groups,
)
from slidesurv.validation.summary.inputs import StudyResults
from slidesurv.validation.summary.shortcuts import shortcuts
from slidesurv.validation.summary.timepoints import (
    AtHorizon,
    Timepoint,
    at_horizon,
    null_survival,
    timepoints,
)
from slidesurv.validation.summary.tuning import Dropout, dropout_effect


@dataclass(frozen=True)
class ModelSummary:
    c_index: Estimate
    uno_c_index: Estimate
    #: None where sites are not known.
    within_site_c_index: Estimate | None
    calibration_slope: Estimate
    per_sd: Effect
    #: With the covariates' own effects in that model. None for a model that holds covariates.
    adjusted_per_sd: Effect | None
    adjusted_for: Mapping[str, Effect]
    risk_groups: RiskGroups
    horizons: tuple[AtHorizon, ...]
    folds: tuple[FoldScore, ...]
    dropout: Dropout | None


@dataclass(frozen=True, eq=False)
class Summary:
    results: StudyResults
    folds: Folds
    cohort: Description
    horizons: tuple[Timepoint, ...]
    #: Where Uno's c-index is truncated, in the cohort's unit.
    uno_truncation: float
    #: The main model comes first.
    models: Mapping[str, ModelSummary]
    comparisons: tuple[Comparison, ...]
    #: The c-index of ``site``, ``slide_count`` and ``tissue_area`` or ``patch_count`` alone.
    shortcuts: Mapping[str, Estimate]

    @property
    def main_model(self) -> str:
        return next(iter(self.models))


def summarise(results: StudyResults, advance: Advance = lambda models: None) -> Summary:
    """Compute what can be computed. Anything else is an ``Estimate`` with only a reason."""
    folds, predictions = align(results.predictions, results.cohort)
    main = discrimination.main_model(list(predictions))
    predictions = {main: predictions[main]} | predictions
    averager = Averager(folds, results.settings.seed)
    points = timepoints(results.cohort, predictions[main].survival)
    usable = [point.time for point in points if not point.withheld]
    truncation = usable[-1] if usable else float(np.quantile(results.cohort.time, 0.75))
    null = null_survival(folds, points)
    models, averages = {}, {}
    for name, predicted in predictions.items():
        models[name], averages[name] = _model(
            name, predicted, results, averager, points, truncation, null
        )
        advance(1)
    return Summary(
        results,
        folds,
        describe(results),
        points,
        truncation,
        models,
        discrimination.compare_models(folds, averages),
        shortcuts(results, folds),
    )


def _model(
    name: str,
    predicted: Predictions,
    results: StudyResults,
    averager: Averager,
    points: Sequence[Timepoint],
    truncation: float,
    null: Mapping[str, Floats],
) -> tuple[ModelSummary, Average | None]:
    folds, cohort, risk = averager.folds, results.cohort, predicted.risk
    c_index, average = discrimination.c_index(averager, risk)
    terms = adjustment_terms(cohort.covariates, cohort.event)
    adjusted = effects(folds, risk, terms) if terms and discrimination.is_image_model(name) else []
    summary = ModelSummary(
        c_index=c_index,
        uno_c_index=discrimination.ranking_until(averager, risk, uno, truncation),
        within_site_c_index=(
            discrimination.within_site_c_index(averager, risk) if cohort.sites else None
        ),
        calibration_slope=_calibration_slope(folds, predicted),
        per_sd=effects(folds, risk)[0],
        adjusted_per_sd=adjusted[0] if adjusted else None,
        adjusted_for={term.label: each for term, each in zip(terms, adjusted[1:], strict=False)},
        risk_groups=risk_groups(folds, predicted),
        horizons=tuple(at_horizon(averager, predicted, point, null) for point in points),
        folds=discrimination.fold_scores(folds, average),
        dropout=dropout_effect(results.tuning, name, folds.partitions),
    )
    return summary, average


def _calibration_slope(folds: Folds, predicted: Predictions) -> Estimate:
    """Over all follow-up. It comes from the probabilities, since a bare risk has no scale."""
    hazards = [log_cumulative_hazard(survival) for survival in predicted.survival.values()]
    fullest = max(hazards, key=lambda values: np.isfinite(values).sum(), default=None)
    if fullest is None or np.isnan(fullest).all():
        return Estimate(reason="no predicted probabilities")
    return replace(coefficient(folds, fullest), p=None)
