"""The effect of dropout: the paper's Supplementary Table S1."""

from functools import partial

from slidesurv.report import charts
from slidesurv.report.blocks import Cell, Chart, Section, Table, estimate_cell, p_cell
from slidesurv.report.drawing import model_style
from slidesurv.report.wording import model_name
from slidesurv.stats.estimates import Estimate
from slidesurv.validation.summary.summarise import Summary
from slidesurv.validation.summary.tuning import Dropout


def dropout_section(summary: Summary) -> Section:
    tuned = {name: model.dropout for name, model in summary.models.items() if model.dropout}
    if not tuned:
        return Section("Dropout", [])
    if all(len(dropout.rates) == 1 for dropout in tuned.values()):
        text = (
            "The effect of dropout is not estimable: each model was trained at one rate only. To "
            "see it, give several, as in --dropout 0,0.2,0.5,0.8."
        )
        return Section("Dropout", [text])
    rates: list[dict[str, Cell | str | int]] = [
        {
            "Model": model_name(name),
            "Dropout": f"{rate.rate:g}",
            "Inner c-index": estimate_cell(rate.inner_c_index),
            "Folds that chose it": rate.chosen,
            "Outer c-index": estimate_cell(rate.outer_c_index),
        }
        for name, dropout in tuned.items()
        for rate in dropout.rates
    ]
    gains: list[dict[str, Cell | str]] = [
        {
            "Model": model_name(name),
            "Chosen rates − no dropout": estimate_cell(dropout.gain_over_none, "+.3f"),
            "p, corrected": p_cell(dropout.gain_over_none.p, dropout.gain_over_none.reason),
        }
        for name, dropout in tuned.items()
    ]
    caption = "The 95% intervals come from the spread between outer folds (corrected resampled t)."
    return Section(
        "Dropout",
        [
            "Inner folds chose each outer fold's rate. The outer scores of single rates are shown "
            "only to see what dropout does: quoting the best of them would be tuning on test "
            "patients.",
            _chart(summary, tuned, caption),
            Table("dropout", "C-index at each dropout rate", caption, rates, folded=len(rates) > 6),
            Table("no-dropout", "Gain in outer c-index from dropout", caption, gains),
        ],
    )


def _chart(summary: Summary, tuned: dict[str, Dropout], caption: str) -> Chart:
    grid = sorted({rate.rate for dropout in tuned.values() for rate in dropout.rates})
    panels: dict[str, list[charts.Series]] = {}
    for title, score in (("Inner folds", "inner_c_index"), ("Outer folds", "outer_c_index")):
        for name, dropout in tuned.items():
            scores = {rate.rate: getattr(rate, score) for rate in dropout.rates}
            line = [scores.get(rate, Estimate()) for rate in grid]
            style = model_style(name, list(summary.models))
            panels.setdefault(title, []).append(charts.Series(model_name(name), line, style))
    ticks = [f"{rate:g}" for rate in grid]
    draw = partial(charts.profiles, panels=panels, ticks=ticks, axis="Dropout", measure="C-index")
    caption += " Inner scores share their patients between outer folds, and so have none."
    return Chart("dropout", "C-index against dropout rate", caption, draw)
