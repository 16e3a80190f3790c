"""Putting the inner folds' models on one scale.

The Cox loss fixes neither a model's offset nor, in practice, its scale, so raw scores of two
models cannot be averaged or compared.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slidesurv.stats.arrays import Floats
from slidesurv.training.graph import Rows


@dataclass(frozen=True, eq=False)
class Ensemble:
    #: ``weights @ (scores - offsets)`` has a mean near 0 and a spread near 1 on new patients.
    offsets: Floats
    weights: Floats
    #: Each training patient's score, on that scale, by the member that did not train on them.
    out_of_fold: Floats
    #: The spread of the members' mean over that of one member: 1 if they all agree.
    agreement: float

    def standardised(self, scores: Floats) -> Floats:
        """One score per patient from the members' raw ones, ``[members, patients]``."""
        return self.weights @ (scores - self.offsets[:, None])


def join_members(reference: Floats, held_out: Sequence[Floats], inner_fold: Rows) -> Ensemble:
    """``reference [members, n]`` are scores of one set of training patients by every member.

    ``held_out[k]`` are member k's scores of the patients with ``inner_fold == k``.
    """
    centres, spreads = reference.mean(1), reference.std(1)
    # A spread at the level of rounding is no signal, and must not be magnified into one.
    varies = spreads > 1e-6 * np.abs(reference).max(1, initial=1.0)
    if not varies.any():
        return Ensemble(centres, np.zeros(len(centres)), np.zeros(len(inner_fold)), 1.0)
    spreads = np.where(varies, spreads, 1.0)
    gains = varies / spreads

    out_of_fold = np.empty(len(inner_fold))
    for fold, scores in enumerate(held_out):
        out_of_fold[inner_fold == fold] = (scores - centres[fold]) * gains[fold]
    # Members spread their own training patients more widely than new ones.
    shift, spread = out_of_fold.mean(), out_of_fold.std() or 1.0
    # A mean of unrelated members still keeps 1/√k of their spread.
    agreement = max(float((gains @ reference).std()) / len(gains), len(gains) ** -0.5)
    return Ensemble(
        offsets=centres + shift * spreads,
        weights=gains / (len(gains) * spread * agreement),
        out_of_fold=(out_of_fold - shift) / spread,
        agreement=agreement,
    )
