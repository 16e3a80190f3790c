"""Clinical covariates as columns of numbers, coded on training patients alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from slidesurv.stats.arrays import Floats


@dataclass(frozen=True)
class Covariate:
    """A number becomes a z-score and a flag for missing; a category, a flag for each level.

    Columns are centred, so a missing value, and a level that training never saw, count as the
    training patients' average. Only the flag can say otherwise, where training had gaps.
    """

    name: str
    #: None for a number.
    levels: tuple[str, ...] | None
    #: Of each column on the training patients; the last is the flag for missing.
    means: tuple[float, ...]
    spread: float

    def columns(self, values: pd.Series) -> Floats:
        columns = np.nan_to_num(_raw_columns(values, self.levels) - self.means)
        columns[:, 0] /= self.spread
        return columns

    def spreads_away(self, value: object) -> float:
        """How many standard deviations a number lies from the training mean. 0 for the rest."""
        if self.levels is not None or not isinstance(value, float | int) or np.isnan(value):
            return 0.0
        return abs(value - self.means[0]) / self.spread


def learn_coding(table: pd.DataFrame) -> tuple[Covariate, ...]:
    coding = []
    for name, values in table.items():
        numeric = pd.api.types.is_numeric_dtype(values)
        levels = None if numeric else tuple(sorted(values.dropna().unique()))
        means = pd.DataFrame(_raw_columns(values, levels)).mean().fillna(0.0)
        spread = float(values.std(ddof=0)) if numeric and values.nunique() > 1 else 1.0
        coding.append(Covariate(str(name), levels, tuple(means.tolist()), spread))
    return tuple(coding)


def design_matrix(coding: Sequence[Covariate], table: pd.DataFrame) -> Floats:
    parts = [covariate.columns(table[covariate.name]) for covariate in coding]
    return np.hstack([np.empty((len(table), 0)), *parts])


def _raw_columns(values: pd.Series, levels: tuple[str, ...] | None) -> Floats:
    """NaN where the value is unknown, but for the last column, which flags a missing one."""
    seen = values.isin(levels or ())
    flags = [np.where(seen, values.isin([level]), np.nan) for level in levels or ()]
    known = [values] if levels is None else flags
    return np.column_stack([*known, values.isna()]).astype(np.float64)
