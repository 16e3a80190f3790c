"""How far a slide's features lie from those of the training cohort."""

from dataclasses import dataclass

import numpy as np

from slidesurv.stats.arrays import Flags, Floats
from slidesurv.training.graph import Rows

_MOST_DIRECTIONS = 16
_MOST_SLIDES = 400
_FOLDS = 5


@dataclass(frozen=True, eq=False)
class Novelty:
    """A Mahalanobis distance between slide means, under a probabilistic PCA of the cohort's.

    It is scaled so that 1 is the bound past which a slide is flagged.
    """

    centre: Floats
    scale: Floats
    #: ``[directions, width]``. Along each, a slide counts for less, as the cohort varies there.
    directions: Floats

    def distance(self, slide_means: Floats) -> Floats:
        z = (slide_means - self.centre) * self.scale
        return np.sqrt(((z**2).sum(1) - ((z @ self.directions.T) ** 2).sum(1)).clip(min=0))


def fit_novelty(slide_means: Floats, slide_patients: Rows) -> Novelty:
    """The bound is a quarter above the 99th percentile of held-out patients' slides."""
    some = slice(None, None, -(-len(slide_means) // _MOST_SLIDES))
    means = slide_means[some]
    fold = np.unique(slide_patients[some], return_inverse=True)[1] % _FOLDS
    held_out = [_fit(means[fold != k]).distance(means[fold == k]) for k in np.unique(fold)]
    bound = 1.25 * np.quantile(np.concatenate(held_out), 0.99) or 1.0
    whole = _fit(means)
    return Novelty(whole.centre, whole.scale / bound, whole.directions)


def floored(spread: Floats, centre: Floats) -> tuple[Floats, Flags]:
    """Spreads that are safe to divide by, and which features vary by more than rounding.

    A feature that is nearly constant in training must not explode on a new patient.
    """
    varies = spread > 1e-6 * np.abs(centre)
    return np.maximum(spread, 0.1 * np.median(spread[varies]) if varies.any() else 1.0), varies


def _fit(means: Floats) -> Novelty:
    centre = means.mean(0)
    scale = 1 / floored(means.std(0), centre)[0]
    z = (means - centre) * scale
    count = min(_MOST_DIRECTIONS, len(z) // 5, z.shape[1] - 1)
    # The slides' Gram matrix is the smaller one for wide features.
    values, vectors = np.linalg.eigh(z @ z.T / len(z))
    top, rest = values[len(z) - count :], values[: len(z) - count].sum() / (z.shape[1] - count)
    rest = max(rest, 1e-6)
    top = top.clip(min=rest)
    directions = vectors[:, len(z) - count :].T @ z / np.sqrt(len(z) * top)[:, None]
    return Novelty(centre, scale / np.sqrt(rest), directions * np.sqrt(1 - rest / top)[:, None])
