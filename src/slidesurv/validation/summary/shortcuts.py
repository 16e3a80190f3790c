"""What a model could score without looking at the tissue: from site, slides or area alone."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from slidesurv.cohort.patients import Cohort
from slidesurv.stats.arrays import Floats, Indices, dense_ranks
from slidesurv.stats.cox import baseline_hazard, fit_cox
from slidesurv.stats.estimates import Estimate
from slidesurv.validation.summary.averaging import Averager
from slidesurv.validation.summary.discrimination import c_index
from slidesurv.validation.summary.folds import Folds, align
from slidesurv.validation.summary.inputs import StudyResults

# Every site starts with this many observed and expected events, which draws small ones to 1.
_PRIOR_EVENTS = 5.0
_OWN_FOLDS = 5


def shortcuts(results: StudyResults, folds: Folds) -> dict[str, Estimate]:
    """The c-index of each, learnt on the training patients of the models' own folds."""
    cohort = results.cohort
    known = {
        "site": None if cohort.sites is None else dense_ranks(cohort.sites),
        "slide_count": slide_counts(results),
        "tissue_area": results.tissue_mm2,
        "patch_count": results.patch_counts if results.tissue_mm2 is None else None,
    }
    if not folds.cross_validated:
        folds = _own_folds(cohort, results.settings.seed)
    return {
        name: _alone(folds, np.asarray(values, float), _site if name == "site" else _amount)
        for name, values in known.items()
        if values is not None
    }


def slide_counts(results: StudyResults) -> Indices | None:
    """From the cohort, or else from the ``n_slides`` that ``predict`` writes."""
    cohort, table = results.cohort, results.predictions
    if not cohort.slide_ids and "n_slides" in table:
        given = table.groupby("patient_id")["n_slides"].max()[list(cohort.patient_ids)]
        return given.to_numpy(np.intp) if given.between(1, 1e6).all() else None
    counts = np.array([len(cohort.slide_ids.get(name, ())) for name in cohort.patient_ids])
    return counts if counts.any() else None


def _alone(
    folds: Folds, values: Floats, learn: Callable[[Cohort, Floats, Indices], Floats]
) -> Estimate:
    if not np.isfinite(values).all():
        return Estimate(reason="not known for every patient")
    if np.ptp(values) == 0:
        return Estimate(reason="the same for every patient")
    risk, risks_from = np.empty(len(folds.patient)), partial(learn, folds.cohort, values)
    for fold in folds.all:
        risk[fold.rows] = risks_from(folds.training(fold))[folds.patient[fold.rows]]
    return c_index(Averager(folds, seed=0), risk)[0]


def _site(cohort: Cohort, values: Floats, training: Indices) -> Floats:
    """Observed over expected events at each patient's site. A site that is new gets 1."""
    site, time, event = values.astype(np.intp), cohort.time[training], cohort.event[training]
    observed, expected = (
        np.bincount(site[training], weights, site.max() + 1) + _PRIOR_EVENTS
        for weights in (event, baseline_hazard(np.zeros(len(time)), time, event, time))
    )
    return (observed / expected)[site]


def _amount(cohort: Cohort, values: Floats, training: Indices) -> Floats:
    """More is worse or better, as the training patients have it."""
    ranks = dense_ranks(values)
    if not cohort.event[training].any():
        return np.zeros(len(ranks))
    fit = fit_cox(ranks[training], cohort.time[training], cohort.event[training], ridge=1.0)
    return np.sign(fit.coef[0]) * ranks


def _own_folds(cohort: Cohort, seed: int) -> Folds:
    """Folds with even shares of the events, for a cohort that came with none."""
    shuffled = np.random.default_rng(seed).permutation(len(cohort.time))
    fold = np.argsort(np.lexsort((shuffled, cohort.event))) % _OWN_FOLDS
    table = pd.DataFrame({"patient_id": cohort.patient_ids, "model": "", "fold": fold, "risk": 0.0})
    return align(table, cohort)[0]
