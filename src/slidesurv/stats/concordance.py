"""Concordance indices and the time-dependent AUC. A higher risk should mean an earlier event.

A pair is comparable when one patient has the event and the other is known to outlive it: seen
later, or censored at that very time. Equal risks count a half. These are the rules of R's
``survival::concordance`` and of scikit-survival. Everything takes O(n log n).
"""

import numpy as np
from numpy.typing import ArrayLike

from slidesurv.stats.arrays import (
    Flags,
    Floats,
    Indices,
    counts_or_ones,
    dense_ranks,
    running_totals,
    survival_arrays,
)
from slidesurv.stats.censoring import censoring_weights
from slidesurv.stats.estimates import NotEstimableError, Shares


def harrell_c(time: ArrayLike, event: ArrayLike, risk: ArrayLike) -> float:
    """Harrell's c-index of ``[n]`` risks."""
    time, event, risk = survival_arrays(time, event, risk)
    return harrell(time, event, risk, np.ones((len(time), 1))).value


def harrell(
    time: Floats,
    event: Flags,
    risk: Floats,
    counts: Floats | None = None,
    *,
    strata: Indices | None = None,
) -> Shares:
    """Harrell's c-index, over pairs from the same stratum if ``strata`` (0, 1, ...) are given."""
    return _concordance(time, event, risk, event[:, None].astype(float), counts, strata)


def uno(
    time: Floats, event: Flags, risk: Floats, counts: Floats | None = None, *, horizon: float
) -> Shares:
    """Uno's c-index: pairs whose event comes by the horizon, weighted for censoring."""
    weight = censoring_weights(time, event, horizon, counts) ** 2 * (time <= horizon)[:, None]
    return _concordance(time, event, risk, weight, counts, None)


def auc(
    time: Floats, event: Flags, risk: Floats, counts: Floats | None = None, *, horizon: float
) -> Shares:
    """Cumulative/dynamic AUC: events by the horizon against patients seen after it."""
    weight = censoring_weights(time, event, horizon, counts) * counts_or_ones(counts, len(time))
    early = (time <= horizon)[:, None]
    cases, controls = weight * early, weight * ~early
    if not cases.any():
        raise NotEstimableError("no event by this time")
    if not controls.any():
        raise NotEstimableError("no patient followed past this time")
    order = np.argsort(risk)
    below, through = (np.searchsorted(risk[order], risk, side) for side in ("left", "right"))

    def lower(weights: Floats) -> Floats:
        totals = running_totals(weights[order])
        return (totals[below] + totals[through]) / 2

    all_cases, all_controls = cases.sum(axis=0), controls.sum(axis=0)
    concordant = cases * lower(controls) + controls * (all_cases - lower(cases))
    return Shares(concordant, cases * all_controls + controls * all_cases, degree=2)


def _concordance(
    time: Floats,
    event: Flags,
    risk: Floats,
    pair_weight: Floats,
    counts: Floats | None,
    strata: Indices | None,
) -> Shares:
    """Concordance in which a pair has the ``pair_weight`` of its earlier member."""
    order, rank = 2 * dense_ranks(time) + ~event, dense_ranks(risk)
    strata = np.zeros_like(order) if strata is None else strata
    drawn = counts_or_ones(counts, len(time))
    first = pair_weight * drawn
    lower, later = _later_and_lower(strata, order, rank, drawn)
    if not (first * later).any():
        raise NotEstimableError("no comparable pair of patients")
    if counts is not None:  # Only the sums of a resample are used, so one member will do.
        return Shares(first * lower, first * later)
    higher, earlier = _later_and_lower(strata, order.max() - order, rank.max() - rank, first)
    return Shares(first * lower + higher, first * later + earlier, degree=2)


def _later_and_lower(
    strata: Indices, order: Indices, rank: Indices, weight: Floats
) -> tuple[Floats, Floats]:
    """For each item, its stratum's weight later in order and lower in rank, and all that is later.

    Equal ranks count a half. All items walk down a wavelet matrix together, one bit of the rank
    at a time, each keeping the range of later items that agree with it so far.
    """
    key = strata * 2 * len(order) + order
    by_key = np.argsort(key, kind="stable")
    ranks, weights = rank[by_key], weight[by_key]
    start = np.searchsorted(key[by_key], key, side="right")
    stop = np.searchsorted(strata[by_key], strata, side="right")
    totals = running_totals(weights)
    later = totals[stop] - totals[start]
    lower = np.zeros_like(later)
    for bit in reversed(range(int(rank.max(initial=0)).bit_length())):
        is_one = (ranks >> bit) & 1 == 1
        zeros_first = np.argsort(is_one, kind="stable")
        ranks, weights = ranks[zeros_first], weights[zeros_first]
        zeros = np.concatenate(([0], np.cumsum(~is_one)))
        has_one = (rank >> bit) & 1 == 1
        totals = running_totals(weights[: zeros[-1]])
        lower[has_one] += totals[zeros[stop[has_one]]] - totals[zeros[start[has_one]]]
        start = np.where(has_one, zeros[-1] + start - zeros[start], zeros[start])
        stop = np.where(has_one, zeros[-1] + stop - zeros[stop], zeros[stop])
    totals = running_totals(weights)
    return lower + (totals[stop] - totals[start]) / 2, later
