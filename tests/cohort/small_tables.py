"""Tables of a few patients, written in a line."""

import pandas as pd

from slidesurv.cohort.assembly import assemble_cohort
from slidesurv.settings import Settings


def frame(text):
    """Rows are parted by "/" with spaces around it, or by line breaks, and cells by "|"."""
    header, *rows = (line.split("|") for line in text.strip().replace(" / ", "\n").splitlines())
    return pd.DataFrame(rows, columns=header)


def cohort_of(table, slides=None, **options):
    source = frame(table) if isinstance(table, str) else table
    return assemble_cohort(source, slides, Settings(**options))


def outcomes_of(table, slides=None, **options):
    cohort = cohort_of(table, slides, **options)
    pairs = zip(cohort.time.tolist(), cohort.event.astype(int).tolist(), strict=True)
    return dict(zip(cohort.patient_ids, pairs, strict=True))


def plain(*patients, **columns):
    """A table that gives each patient a usable outcome."""
    times = range(10, 10 + len(patients))
    events = [number % 2 for number in times]
    return pd.DataFrame({"patient_id": patients, "time": times, "event": events} | columns)


def reasons(cohort):
    return {left.item: left.reason for left in cohort.excluded}
