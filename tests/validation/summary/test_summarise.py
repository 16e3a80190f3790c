from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from scipy import stats
from sksurv import metrics as sk

from slidesurv.stats.estimates import Estimate
from slidesurv.validation.summary.discrimination import Comparison, holm
from slidesurv.validation.summary.metrics import to_metrics
from slidesurv.validation.summary.summarise import summarise
from tests.stats.samples import for_sksurv
from tests.validation.summary.studies import (
    make_study,
    site_study,
)

MODELS = ("mhattnsurv", "avgpool", "clinical", "mhattnsurv+clinical")


@pytest.fixture(scope="module")
def study():
    return make_study(240, MODELS)


@pytest.fixture(scope="module")
def summary(study):
    return summarise(study)


def numbers(summary):
    """Every leaf of the metrics, by its path."""

    def leaves(content, path):
        if not isinstance(content, dict | list):
            return {path: content}
        items = content.items() if isinstance(content, dict) else enumerate(content)
        return {k: v for key, each in items for k, v in leaves(each, f"{path}/{key}").items()}

    return leaves(to_metrics(summary), "")


def folds_of(study, model):
    return [fold for _, fold in study.predictions.query("model == @model").groupby("fold")]


def fold_c_indices(study, model):
    return np.array(
        [
            sk.concordance_index_censored(f.event == 1, f.time, f.risk)[0]
            for f in folds_of(study, model)
        ]
    )


def test_measures_are_means_of_scikit_survivals_within_folds(study, summary):
    model, expected = summary.models["mhattnsurv"], []
    for fold in folds_of(study, "mhattnsurv"):
        outcomes = for_sksurv(fold.time.to_numpy(), fold.event.to_numpy(bool))
        others = study.predictions.query("model == 'avgpool' and fold != @fold.fold.iloc[0]")
        null = np.full(len(fold), KaplanMeierFitter().fit(others.time, others.event).predict(730.5))
        expected.append(
            [
                sk.concordance_index_ipcw(outcomes, outcomes, fold.risk, summary.uno_truncation)[0],
                sk.cumulative_dynamic_auc(outcomes, outcomes, fold.risk, [730.5])[0][0],
                sk.brier_score(outcomes, outcomes, fold.survival_2y, 730.5)[1][0],
                sk.brier_score(outcomes, outcomes, null, 730.5)[1][0],
            ]
        )
    at = model.horizons[1]
    ours = [each.value for each in (model.uno_c_index, at.auc, at.brier, at.brier_null)]
    assert ours == pytest.approx(np.mean(expected, axis=0))
    assert at.brier_gain.value == pytest.approx(at.brier_null.value - at.brier.value)
    assert model.c_index.value == pytest.approx(fold_c_indices(study, "mhattnsurv").mean())


def test_hazard_ratios_and_slope_equal_lifelines_stratified_by_fold(study, summary):
    rows = study.predictions.query("model == 'mhattnsurv'").join(
        study.cohort.covariates, "patient_id"
    )
    rows["z"] = rows.groupby("fold").risk.transform(stats.zscore, ddof=1)
    rows["cloglog"] = np.log(-np.log(rows.survival_1y))

    def fit(formula):
        return CoxPHFitter().fit(rows, "time", "event", strata="fold", formula=formula).summary

    model, adjusted = summary.models["mhattnsurv"], fit("z + age + stage")
    for ours, theirs, inflation in [
        (model.per_sd, fit("z").loc["z"], 2),
        (model.adjusted_per_sd, adjusted.loc["z"], 2),
        (model.adjusted_for["age, per unit"], adjusted.loc["age"], 1),
        (model.adjusted_for["stage: III against I"], adjusted.loc["stage[T.III]"], 1),
    ]:
        assert ours.hazard_ratio.value == pytest.approx(theirs["exp(coef)"], rel=1e-4)
        assert ours.hazard_ratio.se == pytest.approx(theirs["se(coef)"] * inflation**0.5, rel=1e-4)
    assert model.calibration_slope.value == pytest.approx(fit("cloglog")["coef"].item(), rel=1e-4)
    assert summary.models["mhattnsurv+clinical"].adjusted_per_sd is None


def test_differences_have_both_tests_and_holms_adjustment(study, summary):
    added = summary.comparisons[-1]
    assert [(each.model, each.reference) for each in summary.comparisons] == [
        ("mhattnsurv", "avgpool"),
        ("mhattnsurv", "clinical"),
        ("mhattnsurv+clinical", "clinical"),
    ]
    for each in summary.comparisons:
        plain = stats.ttest_rel(
            fold_c_indices(study, each.model), fold_c_indices(study, each.reference)
        )
        assert each.p_uncorrected == pytest.approx(plain.pvalue)
        assert each.difference.p == pytest.approx(2 * stats.t.sf(abs(plain.statistic) / 1.5, 4))
    assert added.p_holm == added.difference.p
    family = [Comparison("a", "b", Estimate(0.1, p=p)) for p in (0.04, None, 0.01, 0.03)]
    assert [each.p_holm for each in holm(family)] == pytest.approx([0.06, None, 0.03, 0.06])


@pytest.mark.parametrize(("scale", "shift"), [(1, 10), (10, 0)])
def test_one_folds_offset_or_scale_moves_nothing(study, summary, scale, shift):
    table = study.predictions.copy()
    table.loc[table.fold == 2, "risk"] = table.risk * scale + shift
    assert numbers(summarise(replace(study, predictions=table))) == pytest.approx(numbers(summary))


def test_row_order_moves_nothing(study, summary):
    table = study.predictions.sample(frac=1, random_state=0)
    table = table.sort_values("model", key=lambda names: names.map(MODELS.index), kind="stable")
    assert numbers(summarise(replace(study, predictions=table))) == numbers(summary)


def test_the_same_patients_again_narrow_no_interval_and_lower_no_p_value(study, summary):
    def thrice(table):
        return pd.concat([table.assign(repeat=repeat) for repeat in (1, 2, 3)])

    again = replace(study, predictions=thrice(study.predictions), tuning=thrice(study.tuning))
    once = {k: v for k, v in numbers(summary).items() if not k.endswith(("/repeats", "/chosen"))}
    repeated = numbers(summarise(again))
    assert {path: repeated[path] for path in once} == pytest.approx(once)


def test_fresh_repeats_barely_narrow_the_interval():
    once, often = (summarise(make_study(repeats=n)).models["mhattnsurv"] for n in (1, 6))
    assert often.c_index.se > 0.85 * once.c_index.se
    assert sum(group.patients for group in often.risk_groups.groups.values()) == 200


def test_a_risk_that_rises_with_survival_is_not_flipped(study, summary):
    table = study.predictions.assign(risk=-study.predictions.risk)
    model = summarise(replace(study, predictions=table)).models["mhattnsurv"]
    assert model.c_index.value == pytest.approx(1 - summary.models["mhattnsurv"].c_index.value)
    assert model.c_index.high < 0.5
    assert model.per_sd.hazard_ratio.high < 1
    assert model.horizons[0].auc.value < 0.5


def test_a_hospitals_tint_is_exposed():
    summary = summarise(site_study(1.3, sites=5))
    model = summary.models["model"]
    assert model.c_index.low > 0.6
    assert model.within_site_c_index.low < 0.5 < model.within_site_c_index.high
    assert summary.shortcuts["site"].value == pytest.approx(model.c_index.value, abs=0.03)


def test_a_few_perfect_pairs_within_sites_prove_little(study):
    cohort, table = study.cohort, study.predictions.query("model == 'mhattnsurv'")
    pair = table.query("fold == 1 and event == 1").patient_id[:2].tolist()
    sites = tuple("shared" if name in pair else name for name in cohort.patient_ids)
    perfect = replace(
        study, cohort=replace(cohort, sites=sites), predictions=table.assign(risk=-table.time)
    )
    within = summarise(perfect).models["mhattnsurv"].within_site_c_index
    assert within.low < 0.5 < within.value == 1


def test_shortcuts_are_cross_validated():
    study = site_study(0.0, sites=200)  # Fitted in sample, so many sites would score 0.75.
    assert summarise(study).shortcuts["site"].value < 0.56
    # Less tissue is worse, and the training folds find that direction.
    assert (
        summarise(replace(study, tissue_mm2=study.cohort.time)).shortcuts["tissue_area"].value
        > 0.99
    )


def test_dropout_is_set_against_none_on_the_same_folds(study, summary):
    outer = study.tuning.pivot(index="fold", columns="dropout", values="outer_c_index")
    dropout = summary.models["mhattnsurv"].dropout
    assert dropout.gain_over_none.value == pytest.approx((outer[0.8] - outer[0.0]).mean())
    assert [(rate.rate, rate.chosen) for rate in dropout.rates] == [(0, 0), (0.5, 0), (0.8, 5)]
    without = summarise(replace(study, tuning=study.tuning.query("dropout > 0")))
    assert "not tried" in without.models["mhattnsurv"].dropout.gain_over_none.reason


def test_what_is_not_estimable_says_why_and_spares_the_rest(study):
    cohort, table = study.cohort, study.predictions
    covariates = cohort.covariates.copy()
    covariates.iloc[0, 1], covariates.iloc[10:30, 0] = "IV", np.nan
    event = cohort.event & ~np.isin(cohort.patient_ids, table.patient_id[table.fold == 3])
    cohort = replace(cohort, time=np.minimum(cohort.time, 1300), event=event, covariates=covariates)
    metrics = to_metrics(summarise(replace(study, cohort=cohort)))["models"]["mhattnsurv"]
    assert metrics["horizons"][3]["auc_note"] == "not estimable: past the end of follow-up"
    assert metrics["folds"][2]["c_index_note"] == "not estimable: no comparable pair of patients"
    assert "leaves out folds" in metrics["c_index_note"]
    rare = metrics["adjusted_for"]["stage: IV against I"]
    assert rare["hazard_ratio_note"] == "not estimable: fewer than 5 patients in this category"
    assert metrics["adjusted_for"]["age: missing"]["hazard_ratio"] > 0
    assert metrics["adjusted_per_sd"]["hazard_ratio_ci"][0] > 1
    assert metrics["horizons"][1]["auc"] > 0.6
    assert metrics["c_index_ci"][0] > 0.5


def test_models_must_share_their_folds(study):
    with pytest.raises(ValueError, match="same patients"):
        summarise(replace(study, predictions=study.predictions.iloc[1:]))
