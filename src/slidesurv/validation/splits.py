"""The outer folds of a study: drawn, or read from the user's table."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from slidesurv.cohort.patients import Cohort
from slidesurv.cohort.tables import read_table
from slidesurv.errors import InputError, first_few
from slidesurv.settings import Settings
from slidesurv.training.partitions import Partition, deal, partition

_NO_FOLD = r"train(ing)?|val(id|idation)?|test(ing)?|hold[ _-]?out|-\d+(\.0*)?"


@dataclass(frozen=True, eq=False)
class Split:
    #: From 1.
    repeat: int
    #: From 1, or as the user's table names it.
    fold: int | str
    partition: Partition


def make_splits(cohort: Cohort, settings: Settings) -> list[Split]:
    """Every outer fold of every repeat, each with its inner folds."""
    if settings.folds:
        repeats = _read_folds(settings.folds, cohort, settings)
    else:
        everyone = np.arange(len(cohort.time))
        repeats = [
            deal(cohort, everyone, "outer_folds", settings, repeat) + 1
            for repeat in range(settings.repeats)
        ]
    return [
        Split(
            repeat,
            fold,
            partition(
                f"repeat{repeat}-fold{place}", cohort, np.flatnonzero(folds == fold), settings
            ),
        )
        for repeat, folds in enumerate(repeats, 1)
        for place, fold in enumerate(np.unique(folds).tolist(), 1)
    ]


def splits_table(splits: list[Split], cohort: Cohort) -> pd.DataFrame:
    """``patient_id,repeat,fold``, which ``--folds`` reads back."""
    ids = np.array(cohort.patient_ids, object)
    return pd.concat(
        pd.DataFrame({"patient_id": ids[s.partition.test], "repeat": s.repeat, "fold": s.fold})
        for s in splits
    ).sort_values(["repeat", "patient_id"])


def _read_folds(path: Path, cohort: Cohort, settings: Settings) -> list[np.ndarray]:
    # Options about the outcomes' table say nothing of this one, except the name of its IDs.
    table = read_table(path, Settings())
    own_ids = settings.id_column and table.find(settings.id_column)
    rows = pd.DataFrame(
        {
            "patient": table[own_ids or table.id_column(Settings())],
            "fold": table.present(table.require("fold", option="--folds")),
            "repeat": table[column] if (column := table.find("repeat")) else "",
        }
    ).drop_duplicates()
    rows = rows[rows["patient"].isin(cohort.patient_ids) & rows["fold"].notna()]
    repeats = [part for _, part in rows.groupby("repeat", sort=False)] or [rows]
    if settings.repeats not in (1, len(repeats)):
        raise InputError(
            f"--repeats {settings.repeats}: {path} fixes the folds of {len(repeats)}.\n"
            'Give the table a column "repeat" with new folds for each, or leave out --repeats.'
        )
    return [_checked(path, part, cohort, settings) for part in repeats]


def _checked(path: Path, rows: pd.DataFrame, cohort: Cohort, settings: Settings) -> np.ndarray:
    if len(twice := rows["patient"][rows["patient"].duplicated()].unique()):
        raise InputError(f"{path}: {first_few(twice)} stand in two folds.\nGive each patient one.")
    folds = rows.set_index("patient")["fold"].reindex(list(cohort.patient_ids))
    if folds.isna().any():
        raise InputError(
            f"{path}: gives no fold for {first_few(folds.index[folds.isna()])}.\n"
            "Add them, or take them out of the outcomes."
        )
    if len(roles := folds[folds.str.fullmatch(_NO_FOLD, case=False)].unique()):
        raise InputError(
            f"{path}: has the fold {first_few(roles)}, but every fold is tested in its turn.\n"
            "Number the folds from 0 or 1, and take patients who are to have none out of the "
            "outcomes. For one fixed test set, use train, predict and evaluate."
        )
    if folds.str.fullmatch(r"\d{1,9}(\.0*)?").all():
        folds = folds.astype(float).astype(int)
    if folds.nunique() < 2 or folds.value_counts().min() < 2:
        raise InputError(
            f"{path}: puts {len(folds)} patients in {folds.nunique()} folds, the smallest of "
            f"{folds.value_counts().min()}.\n"
            "Cross-validation needs two folds or more, with two patients or more in each."
        )
    if cohort.groups is not None:
        spans = folds.groupby(np.array(cohort.groups)).nunique()
        if (spans > 1).any():
            raise InputError(
                f"{path}: splits {first_few(spans.index[spans > 1])} over several folds, against "
                f"--group-by {settings.group_by}.\nChange the folds, or leave out --group-by."
            )
    return folds.to_numpy()
