"""How well the models rank patients: the paper's Table 2, and what else could explain it."""

from collections.abc import Sequence
from functools import partial

from slidesurv.report import charts, wording
from slidesurv.report.blocks import Cell, Chart, Section, Table, estimate_cell, p_cell
from slidesurv.report.drawing import GREY, model_style
from slidesurv.report.wording import SHORTCUTS, model_name
from slidesurv.validation.summary.discrimination import Comparison
from slidesurv.validation.summary.summarise import Summary

CORRECTED = (
    "The interval and the first two p-values are from the corrected resampled t-test; Holm's also "
    "allows for the number of comparisons. The plain paired t-test of the MHAttnSurv paper ignores "
    "that folds share training patients, and finds differences too readily."
)


def ranking_section(summary: Summary) -> Section:
    truncation = wording.clock(summary.results.cohort).time(summary.uno_truncation)
    rows = []
    for name, model in summary.models.items():
        row: dict[str, Cell | str] = {
            "Model": model_name(name),
            "Harrell's c-index": estimate_cell(model.c_index),
            "Uno's c-index": estimate_cell(model.uno_c_index),
        }
        if model.within_site_c_index:
            row["Within-site c-index"] = estimate_cell(model.within_site_c_index)
        rows.append(row)
    caption = f"With 95% intervals. Uno's index weights for censoring and stops at {truncation}."
    if summary.cohort.sites:
        caption += " The within-site index compares only patients from the same site."
    blocks: list[str | Table | Chart] = [
        "The c-index is the share of pairs of patients in which the one with the higher risk had "
        "the event first.",
        Table("c-index", "C-index by model", caption, rows),
        _forest(summary),
    ]
    if rivals := [each for each in summary.comparisons if not each.is_added_value]:
        blocks.append(_differences(summary, "differences", "Differences between models", rivals))
    if summary.folds.cross_validated:
        blocks.append(_by_fold(summary))
    return Section("Ranking", blocks)


def added_value_section(summary: Summary) -> Section:
    gains = [each for each in summary.comparisons if each.is_added_value]
    blocks: list[str | Table] = [
        "Each combined model is set against the clinical covariates alone, on the same patients. "
        "The c-index moves little even for a useful marker, so read this with the adjusted hazard "
        "ratio below.",
        _differences(summary, "added-value", "What the images add to the covariates", gains),
    ]
    return Section("Do the images add anything?", blocks if gains else [])


def shortcuts_section(summary: Summary) -> Section:
    rows: list[dict[str, Cell | str]] = [
        {"Predictor": SHORTCUTS[name], "C-index": estimate_cell(estimate)}
        for name, estimate in summary.shortcuts.items()
    ]
    folds = (
        "the models' own folds" if summary.folds.cross_validated else "five folds of this cohort"
    )
    caption = f"With 95% intervals; cross-validated on {folds}."
    if "site" in summary.shortcuts:
        caption += " A site that is absent from the training folds gets the average risk."
    blocks: list[str | Table] = [
        "A model can score well by recognising a hospital's stain, or the size of a specimen. If "
        "one of these comes close to the model, or the within-site c-index falls to 0.5, the "
        "model may have learnt little about the tissue.",
        Table("shortcuts", "Predictors that ignore the tissue", caption, rows),
    ]
    return Section("Site and specimen effects", blocks if rows else [])


def pair_name(comparison: Comparison) -> str:
    model, reference = model_name(comparison.model), model_name(comparison.reference)
    return f"({model}) − {reference}" if comparison.is_added_value else f"{model} − {reference}"


def difference_row(comparison: Comparison, *, cross_validated: bool) -> dict[str, Cell | str]:
    difference = comparison.difference
    row: dict[str, Cell | str] = {
        "Comparison": pair_name(comparison),
        "Difference in c-index": estimate_cell(difference, "+.3f"),
        "p, corrected" if cross_validated else "p": p_cell(difference.p, difference.reason),
        "p, Holm": p_cell(comparison.p_holm, difference.reason),
    }
    if cross_validated:
        row["p, plain t-test"] = p_cell(comparison.p_uncorrected, difference.reason)
    return row


def _differences(summary: Summary, name: str, title: str, family: Sequence[Comparison]) -> Table:
    cross_validated = summary.folds.cross_validated
    caption = (
        CORRECTED if cross_validated else "From a bootstrap of patients, paired between models."
    )
    rows = [difference_row(each, cross_validated=cross_validated) for each in family]
    return Table(name, f"{title}, with 95% intervals", caption, rows)


def _forest(summary: Summary) -> Chart:
    cross_validated = summary.folds.cross_validated
    rows = [
        charts.Series(
            model_name(name),
            [model.c_index],
            model_style(name, list(summary.models)),
            [
                f.c_index.value
                for f in model.folds
                if cross_validated and f.c_index.value is not None
            ],
        )
        for name, model in summary.models.items()
    ]
    rows += [
        charts.Series(SHORTCUTS[name], [estimate], {"color": GREY, "marker": "."})
        for name, estimate in summary.shortcuts.items()
        if estimate.value is not None
    ]
    caption = "Bars are 95% intervals, and the dotted line is chance."
    caption += " Small ticks are single outer folds." if cross_validated else ""
    draw = partial(charts.forest, rows=rows, axis="Harrell's c-index")
    return Chart("c-index", "C-index", caption, draw)


def _by_fold(summary: Summary) -> Table:
    rows = []
    for scores in zip(*(model.folds for model in summary.models.values()), strict=True):
        fold = scores[0]
        row: dict[str, Cell | str | int] = {
            "Repeat": str(fold.repeat),
            "Fold": str(fold.fold),
            "Patients": fold.patients,
            "Events": fold.events,
        }
        for name, score in zip(summary.models, scores, strict=True):
            row[f"{model_name(name)} c-index"] = estimate_cell(score.c_index)
        rows.append(row)
    return Table("folds", "Each outer fold", "", rows, folded=True)
