import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slidesurv import InputError, Settings, files
from slidesurv.cohort.assembly import assemble_cohort
from slidesurv.validation.splits import make_splits, splits_table


def cohort_of(event, settings, ids=None, **columns):
    ids = ids or [f"p{n:03}" for n in range(len(event))]
    table = pd.DataFrame({"patient_id": ids, "time": np.arange(len(event)) + 1, "event": event})
    return assemble_cohort(table.assign(**columns), None, settings)


@given(events=st.integers(7, 40), censored=st.integers(5, 40), seed=st.integers(0, 99))
def test_folds_cover_everyone_once_and_share_out_events(events, censored, seed):
    settings = Settings(seed=seed)
    cohort = cohort_of([1] * events + [0] * censored, settings)
    parts = [split.partition for split in make_splits(cohort, settings)]
    assert sorted(np.concatenate([part.test for part in parts])) == list(range(events + censored))
    assert np.ptp([cohort.event[part.test].sum() for part in parts]) <= 1
    for part in parts:
        assert sorted([*part.train, *part.test]) == list(range(events + censored))
        assert np.ptp(np.bincount(part.inner_fold, cohort.event[part.train], 4)) <= 1


def test_groups_stay_whole_in_outer_and_inner_folds():
    settings, site = Settings(group_by="site"), np.arange(120) % 15
    for split in make_splits(cohort_of(np.arange(120) % 2, settings, site=site), settings):
        part = split.partition
        assert not set(site[part.train]) & set(site[part.test])
        assert pd.Series(part.inner_fold).groupby(site[part.train]).nunique().max() == 1


@pytest.mark.parametrize(
    ("event", "site", "message"),
    [
        (np.arange(60) < 3, np.arange(60), "3 events are too few for 5 outer folds"),
        (np.arange(60) % 2, np.arange(60) % 3, "3 groups cannot fill 5 outer folds"),
        (np.arange(60) < 20, np.arange(60) // 10, r"would hold .*0.* events"),
    ],
)
def test_folds_short_of_events_or_groups_are_refused(event, site, message):
    settings = Settings(group_by="site")
    with pytest.raises(InputError, match=message):
        make_splits(cohort_of(event.astype(int), settings, site=site), settings)


def test_a_studys_own_splits_read_back_with_odd_ids(tmp_path):
    ids = ["007", "7", "1.10", "1E5", "NA", "=1+1", *(f"p{n}" for n in range(24))]
    cohort = cohort_of(np.arange(30) % 3 > 0, Settings(), ids)
    drawn = make_splits(cohort, Settings(repeats=2))
    files.write_csv(tmp_path / "splits.csv", splits_table(drawn, cohort))
    read = make_splits(cohort, Settings(folds=tmp_path / "splits.csv"))
    for one, other in zip(drawn, read, strict=True):
        assert (one.repeat, one.fold) == (other.repeat, other.fold)
        assert one.partition.test.tolist() == other.partition.test.tolist()
        assert one.partition.inner_fold.tolist() == other.partition.inner_fold.tolist()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda folds: folds[1:], {}, "no fold for p000"),
        (lambda folds: pd.concat([folds, folds[:1].assign(fold="b")]), {}, "p000 stand in two"),
        (lambda folds: folds.assign(fold="a"), {}, "in 1 folds"),
        (lambda folds: folds.assign(fold=["a", "b"] * 19 + ["a", "c"]), {}, "smallest of 1"),
        (lambda folds: folds.assign(fold=["train", "Test"] * 20), {}, "the fold train, Test"),
        (lambda folds: folds.assign(fold=[0, 1, 2, -1] * 10), {}, "the fold -1"),
        (lambda folds: folds.assign(fold=["0", "1", "2", "NA"] * 10), {}, "no fold for p003"),
        (lambda folds: folds, {"repeats": 3}, "--repeats 3"),
        (lambda folds: folds, {"group_by": "site"}, "over several folds"),
    ],
)
def test_faulty_fold_tables_are_refused(tmp_path, change, options, message):
    settings = Settings(folds=tmp_path / "folds.csv", **options)
    cohort = cohort_of(np.arange(40) % 3 > 0, settings, site=np.arange(40) // 4)
    folds = pd.DataFrame({"patient_id": cohort.patient_ids, "fold": ["a", "b"] * 20})
    change(folds).to_csv(settings.folds, index=False)
    with pytest.raises(InputError, match=message):
        make_splits(cohort, settings)
