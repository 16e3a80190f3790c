import numpy as np
import pytest
from hypothesis import given
from lifelines import KaplanMeierFitter
from sksurv.metrics import brier_score

from slidesurv.stats.calibration import brier, observed_over_expected
from slidesurv.stats.censoring import censoring_weights
from tests.stats.samples import for_sksurv, r_cases, r_outcomes, seeds, tied_sample


@given(seeds)
def test_brier_equals_scikit_survival(seed):
    time, event, risk = tied_sample(seed)
    outcomes = for_sksurv(time, event)
    survival, null = np.exp(-0.8 * np.exp(risk)), np.full(80, 0.5)
    model, reference = (brier_score(outcomes, outcomes, s, 8.5)[1][0] for s in (survival, null))
    assert brier(time, event, survival, horizon=8).value == pytest.approx(model)
    gain = brier(time, event, survival, horizon=8, null=null)
    assert gain.value == pytest.approx(reference - model)


@pytest.mark.parametrize("seed", range(3))
def test_observed_is_the_kaplan_meier_estimate(seed):
    time, event, risk = tied_sample(seed)
    survival = np.exp(-0.8 * np.exp(risk))
    observed = 1 - KaplanMeierFitter().fit(time, event).predict(8)
    ratio = observed_over_expected(time, event, survival, horizon=8)
    assert ratio.value == pytest.approx(observed / (1 - survival).mean())


def test_censoring_weights_equal_r(data):
    for case in r_cases(data, "ipcw"):
        time, event = r_outcomes(case)
        weights = censoring_weights(time, event, np.inf)[:, 0]
        untied = event & ~np.isin(time, time[~event])  # These values are at T, not just before.
        assert weights[untied] == pytest.approx(case["ipcw_subjectimes"][untied], abs=1e-4)
        for horizon, expected in zip(case["times"], case["ipcw_times"], strict=True):
            weights = censoring_weights(time, event, horizon)[time > horizon]
            assert weights == pytest.approx(expected, abs=1e-4)
