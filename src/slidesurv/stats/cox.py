"""Cox regression with Efron's rule for ties, and Breslow's baseline hazard.

statsmodels' ``PHReg`` gives the same numbers, but loops over event times in Python, which is too
slow for the thousands of fits of a study.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from slidesurv.stats.arrays import Flags, Floats, running_totals, split_by, survival_arrays
from slidesurv.stats.estimates import NotEstimableError

_MAX_STEPS = 200
_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class CoxFit:
    #: Log hazard ratios, ``[p]``.
    coef: Floats
    #: The inverse of the penalised information, ``[p, p]``.
    covariance: Floats
    #: The partial log-likelihood at ``coef``, without the penalty.
    log_likelihood: float


def fit_cox(
    x: ArrayLike,
    time: ArrayLike,
    event: ArrayLike,
    *,
    strata: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
) -> CoxFit:
    """Maximise the partial log-likelihood of ``x`` (``[n]`` or ``[n, p]``) less ridge/2 × coef².

    ``ridge`` is one value, or one per column. With every column penalised there is always a fit.
    Otherwise constant, collinear or perfectly separating columns raise ``NotEstimableError``.
    """
    time, event, x = survival_arrays(time, event, x)
    x = x[:, None] if x.ndim == 1 else x
    penalty = np.broadcast_to(np.asarray(ridge, np.float64), x.shape[1])
    if not event.any() and not penalty.all():
        raise NotEstimableError("no events")
    # On unit scales, tolerances mean the same for an age in days as for a tiny risk.
    scale = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1.0)
    scale = np.maximum(scale, np.sqrt(penalty))
    sets = _risk_sets(x / scale, time, event, strata)
    fit = _newton(sets, penalty / scale**2)
    return CoxFit(fit.coef / scale, fit.covariance / np.outer(scale, scale), fit.log_likelihood)


def proportional_hazards(
    x: Floats,
    time: Floats,
    event: Flags,
    coef: Floats,
    clock: Floats,
    *,
    strata: ArrayLike | None = None,
) -> Floats:
    """For each column of a fitted ``x``, the chi-square (1 df) that its effect drifts with time.

    This is the score test of R's ``cox.zph``. ``clock`` is each patient's time on the scale along
    which the drift is linear. A column that cannot be tested gets NaN.
    """
    clock = clock - clock[event].mean()
    order = np.argsort(time)
    sums = []
    for stratum in _risk_sets(x, time, event, strata):
        at = clock[order][np.searchsorted(time[order], stratum.time[stratum.event])][:, None]
        (_, plain), (score, mixed), (_, drift) = (
            stratum.derivatives(coef, at**power) for power in range(3)
        )
        sums.append((score, plain, mixed, drift))
    score, plain, mixed, drift = (np.sum(part, axis=0) for part in zip(*sums, strict=True))
    variance = np.diag(drift - mixed @ np.linalg.pinv(plain, hermitian=True) @ mixed)
    return np.divide(score**2, variance, out=np.full_like(score, np.nan), where=variance > 1e-12)


def baseline_hazard(
    log_hazard: ArrayLike, time: ArrayLike, event: ArrayLike, at: ArrayLike
) -> Floats:
    """Breslow's cumulative hazard, at the times ``at``, of a patient whose log hazard is 0.

    Survival is ``exp(-hazard * exp(log_hazard))``. Past the last event the hazard stays level:
    the caller decides whether such a time may be shown.
    """
    time, event, log_hazard = survival_arrays(time, event, log_hazard)
    order = np.argsort(time)
    time, event = time[order], event[order]
    log_at_risk = np.logaddexp.accumulate(log_hazard[order][::-1])[::-1]
    jumps = np.exp(-log_at_risk[np.searchsorted(time, time[event])])
    hazard = running_totals(jumps)
    return hazard[np.searchsorted(time[event], np.asarray(at, np.float64), side="right")]


class _RiskSets:
    """One stratum, sorted by time, with a term of the likelihood for each event."""

    def __init__(self, x: Floats, time: Floats, event: Flags) -> None:
        order = np.argsort(time, kind="stable")
        self.time, self.event = time[order], event[order]
        # Taking a row away first leaves a constant column at exactly zero.
        self.x = x[order] - x[0]
        self.x -= self.x.mean(axis=0)
        times = self.time[self.event]
        self.first_at_risk = np.searchsorted(self.time, times)
        self.events_seen = np.searchsorted(times, self.time, side="right")
        _, self.tie_start, self.tie, tied = np.unique(
            times, return_index=True, return_inverse=True, return_counts=True
        )
        # Efron: the k-th of d tied events sees the tied patients at 1 - k/d of their weight.
        self.gone = (np.arange(len(times)) - self.tie_start[self.tie]) / tied[self.tie]

    def over_risk_sets(self, values: Floats) -> Floats:
        """Sum the patients' ``[n, k]`` values over each event's risk set."""
        at_risk = np.cumsum(values[::-1], axis=0)[::-1][self.first_at_risk]
        return at_risk - self.gone[:, None] * self._over_ties(values[self.event])

    def over_events(self, values: Floats) -> Floats:
        """Sum the events' ``[e, k]`` values over those for which each patient was at risk."""
        totals = running_totals(values)[self.events_seen]
        totals[self.event] -= self._over_ties(self.gone[:, None] * values)
        return totals

    def _over_ties(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.tie_start)[self.tie]

    def weights(self, coef: Floats) -> tuple[Floats, Floats, float]:
        """Each patient's relative hazard, its sum over each risk set, and the log-likelihood."""
        score = self.x @ coef
        score -= score.max()
        hazard = np.exp(score)[:, None]
        total = self.over_risk_sets(hazard)
        if total.min() < 1e-290:
            return hazard, total, -np.inf
        return hazard, total, float(score[self.event].sum() - np.log(total).sum())

    def derivatives(self, coef: Floats, weight: Floats | float = 1.0) -> tuple[Floats, Floats]:
        """The gradient and the information, with each event's term multiplied by ``weight``."""
        hazard, total, _ = self.weights(coef)
        mean = self.over_risk_sets(hazard * self.x) / total
        expected = hazard * self.over_events(weight / total)
        gradient = (weight * (self.x[self.event] - mean)).sum(axis=0)
        return gradient, self.x.T @ (expected * self.x) - mean.T @ (weight * mean)


def _risk_sets(x: Floats, time: Floats, event: Flags, strata: ArrayLike | None) -> list[_RiskSets]:
    groups = split_by(np.zeros(len(time)) if strata is None else strata)
    return [_RiskSets(x[rows], time[rows], event[rows]) for rows in groups if event[rows].any()]


def _newton(sets: list[_RiskSets], penalty: Floats) -> CoxFit:
    def objective(coef: Floats) -> float:
        return sum(stratum.weights(coef)[2] for stratum in sets) - float(penalty @ coef**2) / 2

    coef = np.zeros(len(penalty))
    free = penalty == 0
    best = objective(coef)
    for steps in range(_MAX_STEPS):
        gradient, information = -penalty * coef, np.diag(penalty)
        for stratum in sets:
            slope, curvature = stratum.derivatives(coef)
            gradient, information = gradient + slope, information + curvature
        if free.any() and np.linalg.eigvalsh(information[np.ix_(free, free)])[0] < 1e-9:
            if steps:
                raise NotEstimableError("a predictor separates the outcomes completely")
            raise NotEstimableError("a predictor is constant, or follows from the others")
        step = np.linalg.solve(information, gradient)
        if gradient @ step < _TOLERANCE:
            coef = coef + step
            break
        size = 1.0
        while (reached := objective(coef + size * step)) < best and size > 1e-9:
            size /= 2
        if reached <= best:
            break
        coef, best = coef + size * step, reached
    # At a maximum the steps vanish. Towards infinity only the gains do.
    if (np.abs(step[free]) > 1e-3).any():
        raise NotEstimableError("a predictor separates the outcomes completely")
    log_likelihood = objective(coef) + float(penalty @ coef**2) / 2
    return CoxFit(coef, np.asarray(np.linalg.inv(information), np.float64), log_likelihood)
