"""The times at which survival is predicted and judged, and the names of their columns."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from slidesurv.settings import TimeUnit

DAYS_IN: dict[str, float] = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}

_UNITS = {"d": "days", "m": "months", "y": "years"}
_YEARS = ("1y", "2y", "3y", "4y", "5y")
_SHORTER = ("1d", "3d", "7d", "14d", "1m", "2m", "3m", "6m", "9m", "18m")
_COLUMN = re.compile(r"survival_(?:(\d+(?:\.\d+)?)([dmy])|at_(\d+(?:\.\d+)?))")


@dataclass(frozen=True, order=True)
class Horizon:
    #: In the unit of the outcomes' table.
    time: float
    #: As in "3 years" or "time 450".
    label: str
    #: The column of survival probabilities, as in ``survival_3y`` or ``survival_at_450``.
    column: str


def choose_horizons(
    time: ArrayLike, event: ArrayLike, unit: TimeUnit | None
) -> tuple[Horizon, ...]:
    """Years 1 to 5 or, where the unit is unknown, the quartiles of follow-up; earliest first.

    A cohort in which under a tenth of the patients reach two years also gets three shorter
    horizons. Horizons may lie past follow-up, where nothing is estimable.
    """
    times = np.asarray(time, np.float64)
    if unit is None:
        quartiles = np.quantile(times, [0.25, 0.5, 0.75])
        names = {f"at_{_two_digits(value)}" for value in quartiles if value > 0}
    else:
        names = set(_YEARS)
        reach_days = np.quantile(times, 0.9) * DAYS_IN[unit]
        if reach_days < 2 * DAYS_IN["years"]:
            names.update([name for name in _SHORTER if _days(name) <= reach_days][-3:])
    horizons = (horizon_of(f"survival_{name}", unit) for name in names)
    return tuple(sorted(horizon for horizon in horizons if horizon))


def is_survival_column(column: str) -> bool:
    return _COLUMN.fullmatch(column) is not None


def horizon_of(column: str, unit: TimeUnit | None) -> Horizon | None:
    """The horizon that a column names. None for other columns, and for years with no unit."""
    match = _COLUMN.fullmatch(column)
    if match is None:
        return None
    count, letter, bare = match.groups()
    if bare:
        return Horizon(float(bare), f"{bare} {unit}" if unit else f"time {bare}", column)
    if unit is None:
        return None
    word = _UNITS[letter].removesuffix("s" if count == "1" else "")
    # Rounded so that 1 year is exactly 12 months, and an event at 12 falls within it.
    return Horizon(round(_days(count + letter) / DAYS_IN[unit], 9), f"{count} {word}", column)


def _days(name: str) -> float:
    return float(name[:-1]) * DAYS_IN[_UNITS[name[-1]]]


def _two_digits(value: float) -> str:
    return np.format_float_positional(value, precision=2, fractional=False, trim="-")
