"""Charts of estimates with their intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from slidesurv.report import wording
from slidesurv.report.drawing import GREY, WIDE, label, reference_line, values_and_errors
from slidesurv.stats.estimates import Estimate
from slidesurv.validation.summary.metrics import NOT_ESTIMABLE

_ARROW = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.8, "shrinkA": 0, "shrinkB": 0}


@dataclass(frozen=True)
class Series:
    """One line of a chart, or one row of a forest plot."""

    name: str
    estimates: Sequence[Estimate]
    style: Mapping[str, Any]
    #: In a forest plot, single folds' values.
    dots: Sequence[float] = ()


def forest(figure: Figure, *, rows: Sequence[Series], axis: str) -> None:
    """A c-index and its interval in each row, with the numbers at the right."""
    figure.set_size_inches(WIDE, 0.65 + 0.27 * len(rows))
    axes = figure.subplots()
    reference_line(axes, 0.5, vertical=True)
    for place, row in enumerate(rows):
        (estimate,) = row.estimates
        value, errors = values_and_errors(row.estimates)
        axes.plot(row.dots, [place + 0.25] * len(row.dots), "|", color=GREY, markersize=3.5)
        axes.errorbar(value, [place], xerr=errors, capsize=2, linestyle="", **row.style)
        text = wording.with_interval(estimate).replace("95% CI ", "")
        text = NOT_ESTIMABLE if estimate.value is None else text
        axes.text(1.02, place, text, transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(rows)), [label(row.name, 34) for row in rows])
    low, high = axes.get_xlim()
    axes.set(xlabel=axis, xlim=(min(low, 0.45), max(high, 0.7)), ylim=(len(rows) - 0.4, -0.6))
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)


def profiles(
    figure: Figure,
    *,
    panels: Mapping[str, Sequence[Series]],
    ticks: Sequence[str],
    axis: str,
    measure: str,
    chance: bool = True,
    legend: bool = True,
) -> None:
    """Estimates along evenly spaced ticks, in titled panels that share their scale."""
    entries: dict[str, Any] = {}
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, lines) in zip(all_axes, panels.items(), strict=True):
        entries |= _profile(axes, lines, ticks)
        axes.set(title=title, xlabel=axis)
        if chance:
            reference_line(axes, 0.5)
    all_axes[0].set_ylabel(measure)
    columns = 3 if max(map(len, entries)) > 18 else 5
    figure.set_size_inches(WIDE, 2.7 + legend * 0.2 * -(-len(entries) // columns))
    if legend:
        names = [label(name) for name in entries]
        figure.legend(entries.values(), names, loc="outside lower center", ncols=columns)


def flow(figure: Figure, *, steps: Sequence[str], excluded: Mapping[str, int]) -> None:
    """Boxes from top to bottom, with the exclusions branching off after the first."""
    reasons = [f"{label(why, 44, 2)}: {count:,}" for why, count in excluded.items()]
    aside = "\n".join([f"{sum(excluded.values()):,} excluded", *reasons])
    figure.set_layout_engine(None)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()

    def box(x: float, top: float, width: float, text: str) -> float:
        """Lengths are in inches, downwards. Returns the box's bottom."""
        height = _box_height(text)
        axes.add_patch(Rectangle((x, top), width, height, fill=False, linewidth=0.8))
        axes.text(x + 0.12, top + height / 2, text, va="center", linespacing=1.3)
        return top + height

    def arrow(start: tuple[float, float], end: tuple[float, float]) -> None:
        axes.annotate("", end, start, arrowprops=_ARROW)

    bottom = box(0.4, 0.05, 2.8, steps[0])
    middle = (bottom + 0.05 + box(3.5, bottom + 0.05, 3.3, aside)) / 2
    arrow((1.8, middle), (3.5, middle))
    for step, gap in zip(steps[1:], chain([_box_height(aside) + 0.1], repeat(0.3)), strict=False):
        arrow((1.8, bottom), (1.8, bottom + gap))
        bottom = box(0.4, bottom + gap, 2.8, step)
    figure.set_size_inches(WIDE, bottom + 0.05)
    axes.set(xlim=(0, WIDE), ylim=(bottom + 0.05, 0))


def _box_height(text: str) -> float:
    return 0.18 + 0.15 * (text.count("\n") + 1)


def _profile(axes: Axes, lines: Sequence[Series], ticks: Sequence[str]) -> dict[str, Any]:
    entries = {}
    for place, line in enumerate(lines):
        value, errors = values_and_errors(line.estimates)
        shift = (place - (len(lines) - 1) / 2) * min(0.09, 0.6 / len(lines))
        x = np.arange(len(ticks)) + shift
        entries[line.name] = axes.errorbar(x, value, errors, elinewidth=0.7, **line.style)[0]
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set_xlim(-0.5, len(ticks) - 0.5)
    return entries
