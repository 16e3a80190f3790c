import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.linear_model.coxph import BreslowEstimator
from sksurv.util import Surv
from statsmodels.duration.hazard_regression import PHReg

from slidesurv.stats.cox import baseline_hazard, fit_cox, proportional_hazards
from slidesurv.stats.estimates import NotEstimableError
from tests.stats.samples import r_cases, r_outcomes, seeds, tied_sample


def with_noise(risk, seed, columns=2):
    return np.column_stack([risk, np.random.default_rng(seed + 1).normal(size=(80, columns))])


@pytest.mark.parametrize("seed", range(5))
def test_stratified_fit_equals_statsmodels_with_ties(seed):
    time, event, risk = tied_sample(seed)
    x, strata = with_noise(risk, seed) * [1, 300, 0.01], np.arange(80) % 3
    ours = fit_cox(x, time, event, strata=strata)
    theirs = PHReg(time, x, event, strata=strata, ties="efron").fit()
    assert ours.coef == pytest.approx(theirs.params, rel=1e-5)
    assert ours.covariance == pytest.approx(theirs.cov_params(), rel=1e-4)
    assert ours.log_likelihood == pytest.approx(theirs.llf)


@pytest.mark.parametrize("columns", [2, 100])
def test_ridge_equals_scikit_survival(columns):
    time, event, risk = tied_sample(1)
    x, ridge = with_noise(risk, 1, columns), np.linspace(1, 30, columns + 1)
    theirs = CoxPHSurvivalAnalysis(alpha=ridge, ties="efron").fit(x, Surv.from_arrays(event, time))
    assert fit_cox(x, time, event, ridge=ridge).coef == pytest.approx(theirs.coef_, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "suffix"), [("cox_with_ties", "_efron"), ("cox_without_ties", "")]
)
def test_r_fits_are_at_our_maximum(data, name, suffix):
    for case in r_cases(data, name):
        fit = fit_cox(case[f"log_hazard{suffix}"].ravel(), *r_outcomes(case))
        assert fit.coef[0] == pytest.approx(1, abs=0.03)  # The scores are stored rounded.
        assert fit.log_likelihood == pytest.approx(case[f"log_likelihood{suffix}"][0], abs=5e-3)


@given(seeds)
def test_row_order_and_offsets_do_not_matter(seed):
    time, event, risk = tied_sample(seed)
    order = np.random.default_rng(seed).permutation(80)
    moved = fit_cox(risk[order] + 1e6, time[order], event[order])
    assert moved.coef == pytest.approx(fit_cox(risk, time, event).coef, abs=1e-6)


def test_what_has_no_maximum_is_named_and_a_penalty_gives_it_one():
    time, event = np.arange(1.0, 41), np.ones(40, bool)
    for x, events, reason in [
        (-time, event, "separates"),
        (time < 5, event, "separates"),
        (np.full(40, 0.1), event, "constant"),
        (np.column_stack([np.sin(time), 2 * np.sin(time)]), event, "follows from the others"),
        (time, ~event, "no events"),
    ]:
        with pytest.raises(NotEstimableError, match=reason):
            fit_cox(x, time, events)
        for ridge in (1e-6, 1.0):
            assert np.isfinite(fit_cox(x, time, events, ridge=ridge).coef).all()


@given(seeds)
def test_baseline_hazard_equals_scikit_survival(seed):
    time, event, risk = tied_sample(seed)
    theirs = BreslowEstimator().fit(risk, event, time).cum_baseline_hazard_
    assert baseline_hazard(risk, time, event, theirs.x) == pytest.approx(theirs.y)
    assert baseline_hazard(risk, time, event, [0, 1e9]) == pytest.approx([0, theirs.y[-1]])


def test_proportional_hazards_is_the_score_test_of_a_time_varying_term():
    time, event, risk = tied_sample(3)
    x, strata = with_noise(risk, 3, 1), np.arange(80) % 2
    coef = fit_cox(x, time, event, strata=strata).coef
    ours = proportional_hazards(x, time, event, coef, np.log(time), strata=strata)
    # A row for each patient and day, and a stratum for each day, let a covariate change.
    days = pd.DataFrame([(i, day) for i in range(80) for day in range(1, int(time[i]) + 1)])
    who, day = days[0].to_numpy(), days[1].to_numpy()
    for column in range(2):
        wide = np.column_stack([x[who], x[who, column] * np.log(day)])
        died = event[who] & (time[who] == day)
        model = PHReg(np.ones(len(day)), wide, died, strata=2 * day + strata[who], ties="efron")
        at = np.append(coef, 0)
        expected = model.score(at) @ np.linalg.solve(-model.hessian(at), model.score(at))
        assert ours[column] == pytest.approx(expected, rel=1e-5)
