import json

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from sksurv.metrics import concordance_index_censored

from slidesurv.errors import InputError
from slidesurv.stats.concordance import harrell_c
from slidesurv.validation.summary.summarise import summarise
from slidesurv.workflows.evaluate import evaluate
from tests.validation.summary.studies import make_study, simulate_outcomes

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes most of the time, and has tests of its own."""
    monkeypatch.setattr("slidesurv.report.page.render", lambda draw: {"svg": b""})


def external(patients, hazard_factor=1.0):
    """True risks and probabilities, of a cohort whose hazard is so many times the model's."""
    rng = np.random.default_rng(0)
    risk, ids = rng.normal(size=patients), [f"P{number}" for number in range(patients)]
    time, event = simulate_outcomes(risk + np.log(hazard_factor), rng)
    predictions = pd.DataFrame({"patient_id": ids, "risk": risk})
    predictions["survival_2y"] = np.exp(-730.5 / 1500 * np.exp(risk))
    return predictions, pd.DataFrame({"patient_id": ids, "time_days": time, "event": event * 1})


def test_risks_alone_get_bootstrap_intervals_and_say_what_is_missing(tmp_path):
    predictions, outcomes = external(150)
    result = evaluate(predictions[["patient_id", "risk"]], outcomes, out=tmp_path)
    assert result.metrics == json.loads((tmp_path / "metrics.json").read_bytes())
    ((name, model),) = result.metrics["models"].items()
    time, event, risk = outcomes.time_days, outcomes.event == 1, predictions.risk
    assert name == "model"
    assert model["c_index"] == pytest.approx(concordance_index_censored(event, time, risk)[0])
    draws = np.random.default_rng(1).integers(150, size=(1000, 150))
    plain = [harrell_c(time[draw], event[draw], risk[draw]) for draw in draws]
    assert model["c_index_ci"] == pytest.approx(np.quantile(plain, [0.025, 0.975]), abs=0.01)
    frame = outcomes[["time_days", "event"]].assign(z=risk / risk.std())
    limits = np.exp(CoxPHFitter().fit(frame, "time_days", "event").confidence_intervals_.loc["z"])
    assert model["per_sd"]["hazard_ratio_ci"] == pytest.approx(list(limits), rel=1e-4)
    assert model["calibration_slope_note"] == "not estimable: no predicted probabilities"
    assert "cannot be computed" in " ".join(result.findings)


@pytest.mark.parametrize("hazard_factor", [1, 2])
def test_nothing_is_refitted(tmp_path, hazard_factor):
    predictions, outcomes = external(600, hazard_factor)
    predictions["risk_group"] = np.where(predictions.risk > 1, "high", "low")
    result = evaluate(predictions, outcomes, out=tmp_path)
    model = result.metrics["models"]["model"]
    assert model["risk_groups"]["groups"]["high"]["patients"] == (predictions.risk > 1).sum()
    low, high = model["horizons"][1]["observed_over_expected_ci"]
    assert (low < 1 < high) if hazard_factor == 1 else low > 1.2
    assert model["calibration_slope"] == pytest.approx(1, abs=0.15)
    assert ("underestimates" in " ".join(result.findings)) == (hazard_factor == 2)


def test_the_clinical_part_is_a_rival(tmp_path):
    predictions, outcomes = external(200)
    part = predictions.risk + 3 * np.random.default_rng(1).normal(size=200)
    result = evaluate(predictions.assign(clinical_risk=part, n_slides=2), outcomes, out=tmp_path)
    (comparison,) = result.metrics["comparisons"]
    assert (comparison["model"], comparison["reference"]) == ("model", "clinical_risk")
    assert comparison["difference_ci"][0] > 0
    assert result.metrics["cohort"]["slides"] == 400


def test_cross_validated_predictions_are_not_pooled(tmp_path):
    study = make_study(120, ("mhattnsurv", "avgpool"), repeats=2)
    table = study.predictions.assign(risk=study.predictions.risk + 10 * study.predictions.fold)
    table.to_csv(path := tmp_path / "predictions.csv", index=False)
    metrics = evaluate(path, path, out=tmp_path / "out", time_unit="days").metrics
    expected = summarise(study).models["avgpool"]
    model = metrics["models"]["avgpool"]
    assert (model["c_index"], *model["c_index_ci"], model["horizons"][0]["brier"]) == pytest.approx(
        (
            *[getattr(expected.c_index, part) for part in ("value", "low", "high")],
            expected.horizons[0].brier.value,
        )
    )


def test_another_result_is_replaced_only_on_request(tmp_path):
    predictions, outcomes = external(40)
    first = evaluate(predictions, outcomes, out=tmp_path).metrics
    assert evaluate(predictions[::-1], outcomes, out=tmp_path).metrics == first
    flipped = predictions.assign(risk=-predictions.risk)
    with pytest.raises(InputError, match="--overwrite"):
        evaluate(flipped, outcomes, out=tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_bytes()) == first
    second = evaluate(flipped, outcomes, out=tmp_path, overwrite=True).metrics
    assert second["models"]["model"]["c_index"] == pytest.approx(
        1 - first["models"]["model"]["c_index"]
    )
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(InputError, match="study folder"):
        evaluate(flipped, outcomes, out=tmp_path, overwrite=True)
