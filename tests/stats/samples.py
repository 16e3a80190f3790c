"""Survival data full of ties, and the stored results of R packages."""

import json

import numpy as np
from hypothesis import strategies

seeds = strategies.integers(0, 2**32 - 1)


def tied_sample(seed, patients=80):
    """Times, events and risks in which all kinds of tie are common."""
    rng = np.random.default_rng(seed)
    risk = rng.normal(size=patients).round(1)
    time = np.ceil(10 * rng.exponential(np.exp(-0.7 * risk)))
    censoring = np.ceil(rng.uniform(0, 30, patients))
    return np.minimum(time, censoring), time <= censoring, risk


def for_sksurv(time, event):
    """Outcomes with each censoring just after the events of its time, which is our rule.

    scikit-survival weighs an event by the censoring curve at its time, and R just before it.
    """
    return np.rec.fromarrays([event, time + 1e-3 * ~event], names="event,time")


def r_cases(data, name):
    cases = json.loads((data / "statistics" / f"benchmark_{name}.json").read_text())
    return [{key: np.array(value) for key, value in case.items()} for case in cases]


def r_outcomes(case, prefix=""):
    return case[f"{prefix}time"].astype(float), case[f"{prefix}status"].astype(bool)
