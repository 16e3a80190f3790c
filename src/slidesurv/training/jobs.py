"""What one model is trained on, and how."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from slidesurv.stats.concordance import harrell_c
from slidesurv.stats.estimates import NotEstimableError
from slidesurv.training.bank import Bank
from slidesurv.training.graph import Rows
from slidesurv.training.methods import Candidate, Method


@dataclass(frozen=True, eq=False)
class TrainingData:
    """A cohort's bags, and its outcomes in the same order."""

    bank: Bank
    time: NDArray[np.float64]
    event: NDArray[np.bool_]

    def c_index(self, patients: Rows, risk: NDArray[np.float64]) -> float:
        """NaN where no pair of these patients can be compared."""
        try:
            return harrell_c(self.time[patients], self.event[patients], risk)
        except NotEstimableError:
            return math.nan


@dataclass(frozen=True, eq=False)
class Job:
    """One model to train. It sees the outcomes of ``train`` and ``held_out`` only."""

    method: Method
    candidate: Candidate
    train: Rows
    held_out: Rows
    #: How many patients make an epoch. It is the same for a whole study, so that jobs can stack.
    epoch_patients: float
    seed: int

    @property
    def batch_patients(self) -> int:
        return min(self.candidate.batch_patients, len(self.train))

    @property
    def shape(self) -> tuple[object, ...]:
        """Jobs of one shape can be trained as a stack."""
        schedule = replace(self.candidate, dropout=0.0)
        return self.method.name, schedule, self.batch_patients, self.epoch_patients
