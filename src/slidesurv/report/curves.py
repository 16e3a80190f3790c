"""Kaplan-Meier and calibration charts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from slidesurv.cohort.patients import Cohort
from slidesurv.report import wording
from slidesurv.report.drawing import BLUE, GREY, NARROW, ORANGE, WIDE, label, values_and_errors
from slidesurv.validation.summary.hazards import RiskGroups
from slidesurv.validation.summary.timepoints import FEWEST_AT_RISK, AtHorizon

_GROUPS = {"low": (BLUE, "-"), "medium": (ORANGE, "--"), "high": ("#882255", "-.")}
_MOST_MARKS = 300


def kaplan_meier(figure: Figure, *, title: str, risk: RiskGroups, cohort: Cohort) -> None:
    """Curves with bands, over a table of the numbers at risk that is also their legend."""
    clock = wording.clock(cohort)
    last = np.sort(cohort.time)[-min(FEWEST_AT_RISK, len(cohort.time) // 20 + 1)]
    end = last * clock.scale or 1.0
    ticks = np.asarray(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, end))
    ticks = ticks[ticks <= end]
    figure.set_layout_engine(None)
    figure.set_size_inches(NARROW, 3.4)
    axes = figure.add_axes((0.27, 0.335, 0.69, 0.595), xlim=(0, end), ylim=(0, 1.02), xticks=ticks)
    axes.set(xlabel=f"Follow-up ({clock.unit})")
    axes.set_ylabel(wording.endpoint_name(cohort.endpoint).replace(" (", "\n("))
    axes.set_title(label(title, 30))
    under = axes.get_xaxis_transform()
    axes.text(-0.38, -0.27, "At risk", transform=axes.transAxes, va="center")
    for place, (name, group) in enumerate(risk.groups.items()):
        curve, (colour, dashes) = group.curve, _GROUPS[name]
        time = np.append(curve.time, curve.follow_up[-1]) * clock.scale
        survival, low, high = (
            np.append(line, line[-1]) for line in (curve.survival, curve.low, curve.high)
        )
        axes.fill_between(time, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
        axes.step(time, survival, where="post", color=colour, linestyle=dashes)
        if len(curve.censored) <= _MOST_MARKS:
            marks = curve.censored * clock.scale, curve.survival[curve.step_at(curve.censored)]
            axes.plot(*marks, "|", color=colour, markersize=3, markeredgewidth=0.4)
        row = -0.35 - 0.075 * place
        key: dict[str, Any] = {"transform": axes.transAxes, "clip_on": False}
        axes.plot([-0.38, -0.29], [row, row], color=colour, linestyle=dashes, **key)
        axes.text(-0.275, row, name.capitalize(), va="center", fontsize=7, **key)
        # Rounded, so that a patient seen at exactly 24 months is at risk at 2 years.
        for tick, count in zip(ticks, curve.at_risk((ticks / clock.scale).round(9)), strict=True):
            axes.text(tick, row, str(count), transform=under, ha="center", va="center", fontsize=7)
    trend = f"Log-rank trend {wording.p_phrase(risk.trend_p.value)}"
    axes.text(1, -0.27, trend, transform=axes.transAxes, ha="right", va="center", fontsize=7)


def calibration(
    figure: Figure, *, panels: Sequence[tuple[str, AtHorizon, Mapping[str, Any]]]
) -> None:
    """Observed against predicted survival, in a square for each title, horizon and style."""
    columns = 2 if len(panels) == 4 else 3
    rows = -(-len(panels) // columns)
    columns = min(columns, len(panels))
    side = min(WIDE / columns, 2.6)
    figure.set_size_inches(side * columns, side * rows)
    for place, (title, horizon, style) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        predicted = [point.predicted_survival for point in horizon.calibration]
        observed, errors = values_and_errors([p.observed_survival for p in horizon.calibration])
        axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=0.7)
        axes.errorbar(
            predicted, observed, errors, linestyle="", elinewidth=0.7, clip_on=False, **style
        )
        lowest = np.nanmin([*predicted, *observed, *(observed - errors[0]), 0.85])
        start = max(np.floor(lowest * 10 - 0.2) / 10, 0)
        ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(start, 1))
        axes.set(xticks=ticks, yticks=ticks)
        axes.set(xlim=(start, 1), ylim=(start, 1), xlabel="Predicted", ylabel="Observed")
        slope = horizon.calibration_slope
        text = wording.with_interval(slope, ".2f").replace("95% CI ", "")
        text = "not estimable" if slope.value is None else text
        axes.set_title(f"{label(title, 34)}\nSlope {text}", fontsize=7)
