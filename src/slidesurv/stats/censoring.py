"""Inverse-probability-of-censoring weights."""

import numpy as np

from slidesurv.stats.arrays import Flags, Floats, counts_or_ones, running_totals


def censoring_weights(
    time: Floats, event: Flags, horizon: float, counts: Floats | None = None
) -> Floats:
    """The weights ``[n, samples]`` of patients whose state at the horizon is known; 0 for others.

    G is the Kaplan-Meier estimate of staying uncensored, with events coming before censorings at
    the same time. An event at T weighs 1/G just before T, and a patient seen after the horizon
    weighs 1/G at the horizon, as in R's pec, timeROC and riskRegression.
    """
    counts = counts_or_ones(counts, len(time))
    order = np.lexsort((~event, time))
    drawn = counts[order]
    remaining = np.cumsum(drawn[::-1], axis=0)[::-1]
    # Taking tied censorings one by one gives the same product as taking them together.
    leaves = (~event & (time <= horizon))[order, None] & (remaining > drawn)
    step = np.log(np.divide(remaining, remaining - drawn, out=np.ones_like(drawn), where=leaves))
    weights = np.empty_like(drawn)
    weights[order] = np.exp(running_totals(step)[:-1])
    return weights * (event | (time > horizon))[:, None]
