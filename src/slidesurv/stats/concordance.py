"""Concordance indices. A higher risk should go with an earlier event.

A pair is comparable when one patient has the event and the other is known to outlive it: seen
later, or censored at that very time. Equal risks count a half. These are the rules of R's
``survival::concordance`` and of scikit-survival.
"""

import numpy as np
from numpy.typing import ArrayLike

from slidesurv.stats.arrays import Floats, Indices, dense_ranks, survival_arrays
from slidesurv.stats.estimates import NotEstimableError


def harrell_c(time: ArrayLike, event: ArrayLike, risk: ArrayLike) -> float:
    """Harrell's c-index of ``[n]`` risks, in O(n log n)."""
    time, event, risk = survival_arrays(time, event, risk)
    order = 2 * dense_ranks(time) + ~event
    concordant, comparable = _later_and_lower(order, dense_ranks(risk), np.ones(len(time)))
    pairs = comparable[event].sum()
    if not pairs:
        raise NotEstimableError("no comparable pair of patients")
    return float(concordant[event].sum() / pairs)


def _later_and_lower(order: Indices, rank: Indices, weight: Floats) -> tuple[Floats, Floats]:
    """For each item, the weight later in ``order`` and lower in ``rank``, and all that is later.

    Equal ranks count a half. All items walk down a wavelet matrix together, one bit of the rank
    at a time, each keeping the range of later items that agree with it so far.
    """
    by_order = np.argsort(order, kind="stable")
    ranks, weights = rank[by_order], weight[by_order]
    start = np.searchsorted(order[by_order], order, side="right")
    stop = np.full(len(order), len(order))
    later = _weight_between(weights, start, stop)
    lower = np.zeros(len(order))
    for bit in reversed(range(int(rank.max(initial=0)).bit_length())):
        is_zero = (ranks >> bit) & 1 == 0
        has_one = (rank >> bit) & 1 == 1
        lower += has_one * _weight_between(weights * is_zero, start, stop)
        zeros = np.concatenate(([0], np.cumsum(is_zero)))
        start = np.where(has_one, zeros[-1] + start - zeros[start], zeros[start])
        stop = np.where(has_one, zeros[-1] + stop - zeros[stop], zeros[stop])
        zeros_first = np.argsort(~is_zero, kind="stable")
        ranks, weights = ranks[zeros_first], weights[zeros_first]
    return lower + _weight_between(weights, start, stop) / 2, later


def _weight_between(weights: Floats, start: Indices, stop: Indices) -> Floats:
    totals = np.concatenate(([0.0], np.cumsum(weights)))
    return totals[stop] - totals[start]
