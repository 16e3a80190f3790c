"""What a summary is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from slidesurv.cohort.patients import Cohort
from slidesurv.features.definition import FeatureDefinition
from slidesurv.settings import Settings


@dataclass(frozen=True, eq=False)
class StudyResults:
    """A cohort's predictions and, where slidesurv made them, how they were made."""

    cohort: Cohort
    #: ``patient_id,model,risk`` and any of ``repeat,fold,risk_group,survival_*``. Outcomes are
    #: taken from the cohort. Every model has the same patients in the same folds.
    predictions: pd.DataFrame
    settings: Settings
    #: Each patient's patches and tissue area, in the cohort's order.
    patch_counts: ArrayLike | None = None
    tissue_mm2: ArrayLike | None = None
    #: ``model,repeat,fold,dropout,inner_c_index,outer_c_index,chosen``: a row per candidate.
    tuning: pd.DataFrame | None = None
    features: FeatureDefinition | None = None
    #: For each model, the settings it was trained with, under their names in ``Settings``.
    training: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: Sentences that the reader should see, such as why a model was skipped.
    notes: tuple[str, ...] = ()
