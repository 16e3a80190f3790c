import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter

from slidesurv.stats.horizons import choose_horizons
from slidesurv.training.calibration import calibrate
from slidesurv.training.clinical import design_matrix, learn_coding
from slidesurv.training.ensemble import join_members


def noisy_members(noise, effect, n=8000):
    """Four members that each see the truth through noise, on scales of their own."""
    rng = np.random.default_rng(0)
    truth, fresh = rng.normal(size=(2, n))
    scale, offset = np.array([[0.1], [1], [5], [40]]), np.array([[3], [-70], [0], [9]])
    old, new = (scale * (x + noise * rng.normal(size=(4, n))) + offset for x in (truth, fresh))
    fold, event = np.arange(n) % 4, np.ones(n, bool)
    ensemble = join_members(old[:, :1000], [old[k, fold == k] for k in range(4)], fold)
    time, new_time = (rng.exponential(np.exp(-effect * x)) for x in (truth, fresh))
    nothing = pd.DataFrame(index=range(n))
    calibration = calibrate(
        ensemble, nothing, time, event, fold, choose_horizons(time, event, None)
    )
    table = calibration.predictions(ensemble.standardised(new), nothing)
    return table.assign(time=new_time, truth=fresh)


@pytest.mark.parametrize("noise", [0, 1.5])
def test_an_average_of_disagreeing_members_is_calibrated(noise):
    table = noisy_members(noise, effect=0.5)
    assert table["risk_group"].value_counts(normalize=True).tolist() == pytest.approx(
        [1 / 3] * 3, abs=0.025
    )
    slope = CoxPHFitter().fit(table[["risk", "time"]], "time").params_["risk"]
    assert slope == pytest.approx(1, abs=0.1)


def test_a_score_that_rises_with_survival_is_flattened_and_never_flipped():
    table = noisy_members(0, effect=-1)
    assert table["risk"].corr(table["truth"]) == pytest.approx(1)
    assert table.filter(like="survival").std().max() < 0.01


def test_coding_comes_from_training_patients():
    training = pd.DataFrame({"age": [50.0, 70, np.nan, 60], "stage": ["I", "I", "II", np.nan]})
    new = pd.DataFrame({"age": [np.nan, 80], "stage": ["IV", "II"]})
    expected = [[0, 0.75, 0, 0, -0.25], [20 / np.std([50, 60, 70]), -0.25, -2 / 3, 2 / 3, -0.25]]
    assert design_matrix(learn_coding(training), new) == pytest.approx(np.array(expected))


def test_a_gap_that_training_never_had_counts_as_the_average():
    coding = learn_coding(pd.DataFrame({"stage": ["I"] * 9 + ["IV"], "age": np.arange(10.0)}))
    gaps = design_matrix(coding, pd.DataFrame({"stage": [np.nan], "age": [np.nan]}))
    # The flags' coefficients are 0, since they never varied.
    assert gaps.tolist() == [[0, 0, 1, 0, 1]]
