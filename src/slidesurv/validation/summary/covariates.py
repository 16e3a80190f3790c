"""Covariates as the columns of an adjusted Cox model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from slidesurv.stats.arrays import Flags, Floats

_FEWEST_PATIENTS = 5


@dataclass(frozen=True, eq=False)
class Term:
    label: str
    #: A value for each patient of the cohort.
    values: Floats
    #: Why its own hazard ratio is not shown. It is adjusted for all the same.
    withheld: str | None = None


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "fiub"


def adjustment_terms(covariates: pd.DataFrame, event: Flags) -> list[Term]:
    """A term for each number and each category but one. "Missing" is a category: no one is lost."""
    terms = []
    for name, column in covariates.items():
        missing = column.isna().to_numpy()
        if missing.all():
            continue
        if is_numeric(column):
            terms.append(Term(f"{name}, per unit", column.fillna(column.mean()).to_numpy(float)))
        else:
            members = {
                level: (column == level).to_numpy() for level in sorted(set(column.dropna()))
            }
            # The first category, unless it has too few events to compare anything with.
            reference = max(members, key=lambda level: min(event[members[level]].sum(), 5))
            terms += [
                _indicator(f"{name}: {level} against {reference}", held, event)
                for level, held in members.items()
                if level != reference
            ]
        terms.append(_indicator(f"{name}: missing", missing, event))
    return [term for term in terms if np.ptp(term.values) > 0]


def _indicator(label: str, held: Flags, event: Flags) -> Term:
    withheld = None
    if held.sum() < _FEWEST_PATIENTS:
        withheld = f"fewer than {_FEWEST_PATIENTS} patients in this category"
    elif not event[held].any():
        withheld = "no event in this category"
    return Term(label, held.astype(float), withheld)
