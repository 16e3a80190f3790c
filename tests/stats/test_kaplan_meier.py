import numpy as np
import pytest
from lifelines import KaplanMeierFitter, statistics, utils

from slidesurv.stats.estimates import NotEstimableError
from slidesurv.stats.kaplan_meier import kaplan_meier, logrank, logrank_trend
from tests.stats.samples import r_cases, r_outcomes, tied_sample


def test_curve_equals_r(data):
    for case in r_cases(data, "kaplan_meier"):
        curve = kaplan_meier(*r_outcomes(case))
        survival = curve.survival[curve.step_at(case["times"])]
        assert survival == pytest.approx(case["surv_prob_survival"], abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_band_median_and_numbers_at_risk_equal_lifelines(seed):
    time, event, _ = tied_sample(seed)
    ours, theirs = kaplan_meier(time, event), KaplanMeierFitter().fit(time, event)
    band = theirs.confidence_interval_.loc[ours.time].to_numpy()
    assert np.column_stack([ours.low, ours.high]) == pytest.approx(band)
    assert list(ours.at_risk(theirs.timeline)) == list(theirs.event_table["at_risk"])
    median = ours.median()
    limits = utils.median_survival_times(theirs.confidence_interval_).to_numpy()[0]
    assert [median.value, median.low, median.high] == [theirs.median_survival_time_, *limits]


@pytest.mark.parametrize("seed", range(4))
def test_logrank_equals_lifelines(seed):
    time, event, risk = tied_sample(seed)
    group = np.digitize(risk, [-0.4, 0.4])
    theirs = statistics.multivariate_logrank_test(time, group, event)
    assert logrank(time, event, group) == pytest.approx((theirs.test_statistic, 2))
    outer = 2 * (risk > 0)  # With the middle group empty, both tests are the two-sample one.
    expected = statistics.multivariate_logrank_test(time, outer, event).test_statistic
    assert logrank(time, event, outer) == pytest.approx((expected, 1))
    assert logrank_trend(time, event, outer) == pytest.approx(np.sqrt(expected))


def test_trend_is_the_cox_score_test_on_the_groups_scores():
    from statsmodels.duration.hazard_regression import PHReg

    time, event, risk = tied_sample(0)
    time, group = time + np.linspace(0, 0.5, 80), np.digitize(risk, [-0.4, 0.4])
    model, zero = PHReg(time, group[:, None], event), np.zeros(1)
    expected = model.score(zero)[0] / np.sqrt(-model.hessian(zero)[0, 0])
    assert logrank_trend(time, event, group) == pytest.approx(expected)


def test_nothing_is_said_past_follow_up_or_without_events():
    time, none = np.array([1.0, 2, 3]), np.zeros(3, bool)
    curve = kaplan_meier(time, none)
    assert curve.at(2).value == 1
    assert curve.at(4).value is curve.median().value is None
    assert kaplan_meier(time, ~none).at(4).value == 0
    with pytest.raises(NotEstimableError, match="no event"):
        logrank(time, none, np.arange(3))
