"""Dividing patients into folds, stratified by event."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slidesurv.cohort.patients import Cohort
from slidesurv.errors import InputError
from slidesurv.settings import Settings, flag
from slidesurv.training.graph import Rows
from slidesurv.training.sampling import seed_of

#: Training patients whom every member scores, to put the members on one scale.
_REFERENCE_PATIENTS = 100
#: A fold made of whole groups can be short of events by accident, and is refused below this.
_FEWEST_GROUPED_EVENTS = 2


@dataclass(frozen=True, eq=False)
class Partition:
    """Training patients, each in an inner fold counted from 0, and the patients to be tested."""

    name: str
    train: Rows
    inner_fold: Rows
    test: Rows

    @property
    def reference(self) -> Rows:
        count = min(len(self.train), _REFERENCE_PATIENTS)
        return self.train[np.linspace(0, len(self.train) - 1, count).round().astype(int)]


def partition(
    name: str, cohort: Cohort, test: Sequence[int] | Rows, settings: Settings
) -> Partition:
    """Set ``test`` aside, and deal the others into inner folds without looking at it."""
    train = np.setdiff1d(np.arange(len(cohort.time)), test)
    inner_fold = deal(cohort, train, "inner_folds", settings, name)
    return Partition(name, train, inner_fold, np.asarray(test, np.int64))


def deal(cohort: Cohort, patients: Rows, option: str, settings: Settings, stream: object) -> Rows:
    """Each patient's fold, from 0. ``option`` names the setting that says how many there are."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    count: int = getattr(settings, option)
    event = cohort.event[patients]
    kind = option.replace("_", " ")
    if len(patients) < 2 * count or event.sum() < count:
        raise InputError(
            f"{len(patients)} patients with {event.sum()} events are too few for {count} {kind}: "
            "each needs two patients and an event.\n"
            f"Add patients, check that events were read rightly, or lower {flag(option)}."
        )
    groups = None if cohort.groups is None else np.array(cohort.groups)[patients]
    remedy = f"Lower {flag(option)}, merge small groups, or leave out --group-by."
    if groups is not None and len(set(groups)) < count:
        raise InputError(
            f"--group-by {settings.group_by}: {len(set(groups))} groups cannot fill {count} "
            f"{kind}.\n{remedy}"
        )
    splitter = StratifiedKFold if groups is None else StratifiedGroupKFold
    seed = seed_of(settings.seed, option, stream) % 2**32
    fold = np.empty(len(patients), np.int64)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # Few censored is fine.
        splits = splitter(count, shuffle=True, random_state=seed).split(event, event, groups)
        for number, (_, inside) in enumerate(splits):
            fold[inside] = number
    events = np.bincount(fold[event], minlength=count)
    if groups is not None and events.min() < _FEWEST_GROUPED_EVENTS:
        raise InputError(
            f"--group-by {settings.group_by}: the {kind} would hold "
            f"{', '.join(map(str, events))} events, and each needs {_FEWEST_GROUPED_EVENTS} or "
            f"more.\n{remedy}"
        )
    return fold
