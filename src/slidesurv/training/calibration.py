"""From an ensemble's score and covariates to a log hazard ratio, a group and a survival curve."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from slidesurv.stats.arrays import Flags, Floats
from slidesurv.stats.cox import baseline_hazard, fit_cox
from slidesurv.stats.horizons import Horizon
from slidesurv.training.clinical import Covariate, design_matrix, learn_coding
from slidesurv.training.ensemble import Ensemble
from slidesurv.training.graph import Rows

#: A useless score gets this slope: its ranking is kept, never flipped, and its curves are flat.
LEAST_SLOPE = 0.01
#: Ridge penalties, which are the inverse variances of weak priors on log hazard ratios.
_IMAGE_RIDGE = 0.1
_CLINICAL_RIDGE = 2.0
_CURVE_POINTS = 101


@dataclass(frozen=True)
class Calibration:
    """``risk = slope × score + clinical risk``, and survival is ``exp(-hazard × exp(risk))``."""

    slope: float
    covariates: tuple[Covariate, ...]
    clinical_coef: tuple[float, ...]
    #: Tertiles of the training patients' out-of-fold risks.
    cut_points: tuple[float, float]
    horizons: tuple[Horizon, ...]
    #: The baseline on a grid and at the horizons, not at the patients' own times.
    times: tuple[float, ...]
    cumulative_hazard: tuple[float, ...]

    def clinical_risk(self, covariates: pd.DataFrame) -> Floats:
        return design_matrix(self.covariates, covariates) @ np.array(self.clinical_coef)

    def survival(self, risk: Floats, times: Sequence[float]) -> Floats:
        """``[patients, times]``; NaN past the training patients' follow-up."""
        hazard = np.interp(times, self.times, self.cumulative_hazard, right=np.nan)
        return np.exp(-np.outer(np.exp(risk.clip(max=500)), hazard))

    def predictions(self, score: Floats, covariates: pd.DataFrame) -> pd.DataFrame:
        """Risk, group and survival at the horizons, for patients in the order given."""
        clinical = self.clinical_risk(covariates)
        risk = self.slope * score + clinical
        table = pd.DataFrame({"risk": risk, "risk_group": risk_groups(risk, self.cut_points)})
        if self.covariates:
            table["clinical_risk"] = clinical
        columns = [horizon.column for horizon in self.horizons]
        table[columns] = self.survival(risk, [horizon.time for horizon in self.horizons])
        return table


def tertiles(risk: Floats) -> tuple[float, float]:
    low, high = np.quantile(risk, [1 / 3, 2 / 3]).tolist()
    return low, high


def risk_groups(risk: Floats, cut_points: tuple[float, float]) -> NDArray[np.str_]:
    return np.select([risk < cut_points[0], risk > cut_points[1]], ["low", "high"], "medium")


def calibrate(
    ensemble: Ensemble | None,
    covariates: pd.DataFrame,
    time: Floats,
    event: Flags,
    inner_fold: Rows,
    horizons: tuple[Horizon, ...],
) -> Calibration:
    """Fit on training patients, whose image scores are out-of-fold. Either part may be absent."""
    coding = learn_coding(covariates)
    design = design_matrix(coding, covariates)
    score = np.zeros(len(time)) if ensemble is None else ensemble.out_of_fold
    both = np.column_stack([score, design])
    ridge = [_IMAGE_RIDGE, *[_CLINICAL_RIDGE] * design.shape[1]]

    within_folds = fit_cox(both, time, event, strata=inner_fold, ridge=ridge)
    # Each pair of patients meets twice out of fold, as either trains the model that scores the
    # other. On noise, that doubles the variance of the slope.
    slope = _shrunk(within_folds.coef[0], 2 * within_folds.covariance[0, 0])
    # The covariates' best coefficients, given that slope.
    fit = fit_cox(both, time, event, ridge=ridge)
    coef = fit.coef[1:] + fit.covariance[1:, 0] / fit.covariance[0, 0] * (slope - fit.coef[0])
    if ensemble is not None:
        # The mean of members has one member's covariance with the truth and less spread, so per
        # unit of spread it tells more.
        slope = max(slope / ensemble.agreement, LEAST_SLOPE)

    risk = slope * score + design @ coef
    reached = [horizon.time for horizon in horizons if horizon.time <= time.max()]
    times = np.union1d(np.linspace(0, time.max(), _CURVE_POINTS), reached)
    hazard = baseline_hazard(risk, time, event, times)
    return Calibration(
        slope,
        coding,
        tuple(coef.tolist()),
        tertiles(risk),
        horizons,
        tuple(times.tolist()),
        tuple(hazard.tolist()),
    )


def _shrunk(slope: float, variance: float) -> float:
    """The empirical-Bayes slope: 0 unless it is positive by more than its standard error."""
    return float(slope - variance / slope) if slope > np.sqrt(variance) else 0.0
