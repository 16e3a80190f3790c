"""Whole cross-validations, retrained many times over, against the known truth.

``pytest -m slow -s tests/validation/summary/test_coverage.py`` prints the rates.
"""

import numpy as np
import pandas as pd
import pytest

from slidesurv.stats.concordance import auc, harrell_c
from slidesurv.stats.cox import fit_cox
from slidesurv.validation.summary.averaging import Averager
from slidesurv.validation.summary.discrimination import (
    c_index,
    compare_models,
    ranking_until,
    within_site_c_index,
)
from slidesurv.validation.summary.folds import align
from slidesurv.validation.summary.hazards import effects, risk_groups
from tests.validation.summary.studies import (
    cross_validate,
    make_cohort,
    simulate_outcomes,
    stratified_folds,
)

pytestmark = pytest.mark.slow

STUDIES = 600
WIDTH = 30
HORIZON = 730.5
CORRELATIONS = np.linspace(-1, 1, 11)


def true_values(signal, baseline):
    """C-index, AUC and hazard ratio of a normal risk, by its correlation with the true one."""
    rng = np.random.default_rng(0)
    truth, noise = rng.normal(size=(2, 100_000))
    time, event = simulate_outcomes(baseline + signal * truth, rng)
    risks = [r * truth + np.sqrt(1 - r**2) * noise for r in CORRELATIONS]
    values = np.array(
        [
            [
                harrell_c(time, event, risk),
                auc(time, event, risk, horizon=HORIZON).value,
                fit_cox(risk, time, event).coef[0],
            ]
            for risk in risks
        ]
    )
    return values if signal else np.broadcast_to([0.5, 0.5, 0.0], values.shape)


def one_study(rng, patients, repeats, signal, baseline, table):
    """Two models that see the true risk through different noise, and share half their features."""
    x = rng.normal(size=(patients, WIDTH))
    other = np.column_stack([x[:, : WIDTH // 2], rng.normal(size=(patients, WIDTH // 2))])
    cohort = make_cohort(
        *simulate_outcomes(baseline + signal * x[:, 0], rng), sites=tuple("ABCD" * (patients // 4))
    )
    splits = [stratified_folds(cohort.event, rng) for _ in range(repeats)]
    predictions, weights = cross_validate(cohort, {"a": x, "b": other}, splits)
    true = {}
    for name, coefs in weights.items():
        correlation = [coef[0] / np.linalg.norm(coef) for coef in coefs]
        true[name] = [np.interp(correlation, CORRELATIONS, column).mean() for column in table.T]

    folds, models = align(predictions, cohort)
    averager = Averager(folds, 0)
    scores = {name: c_index(averager, model.risk) for name, model in models.items()}
    (comparison,) = compare_models(folds, {name: score[1] for name, score in scores.items()})
    estimate, risk = scores["a"][0], models["a"].risk

    def covers(estimate, value):
        return np.nan if estimate.low is None else float(estimate.low <= value <= estimate.high)

    row = {
        "true c": true["a"][0],
        "c-index": covers(estimate, true["a"][0]),
        "AUC": covers(ranking_until(averager, risk, auc, HORIZON), true["a"][1]),
        "hazard ratio": covers(effects(folds, risk)[0].hazard_ratio, np.exp(true["a"][2])),
        "difference": covers(comparison.difference, true["a"][0] - true["b"][0]),
        "within-site c-index": covers(within_site_c_index(averager, risk), true["a"][0]),
        "uncorrected c-index": abs(estimate.value - true["a"][0])
        < 1.96 * np.linalg.norm(scores["a"][1].spread),
    }
    if not signal:
        groups = risk_groups(folds, models["a"])
        row["trend false positives"] = groups.trend_p.value < 0.05
        row["plain log-rank false positives"] = groups.logrank_p.value < 0.05
        row["plain t-test false positives"] = (comparison.p_uncorrected or 1) < 0.05
    return row


@pytest.mark.parametrize(
    ("patients", "repeats", "signal", "baseline"),
    [
        *((*design, signal, 0) for signal in (0, 0.4) for design in ((300, 1), (300, 3), (60, 1))),
        (500, 1, 0, -1.5),  # One patient in seven has the event.
        (300, 1, 1, 0),
    ],
)
def test_intervals_cover_about_95_percent(patients, repeats, signal, baseline):
    rng = np.random.default_rng([patients, repeats, int(10 * signal)])
    table = true_values(signal, baseline)
    rows = [one_study(rng, patients, repeats, signal, baseline, table) for _ in range(STUDIES)]
    rates = pd.DataFrame(rows).astype(float).mean()
    print(f"\n{patients} patients, {repeats} repeats, signal {signal}:", rates.round(3).to_dict())
    assert (
        rates[["c-index", "within-site c-index", "AUC", "hazard ratio", "difference"]].min() > 0.92
    )
    if not signal:
        assert rates[["c-index", "AUC", "hazard ratio", "difference"]].max() < 0.99
        assert rates["uncorrected c-index"] < 0.9
        assert rates["trend false positives"] < 0.07 < rates["plain log-rank false positives"]
