"""K-means clusters of a slide's patches, which give names to what a map shows."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from slidesurv.features.bags import read_slices
from slidesurv.stats.arrays import Floats, Indices

CLUSTERS = 8
EXAMPLES = 5
#: The centres are fitted to about this many feature values, and then every patch is assigned.
_SAMPLE_VALUES = 2**21
_STOP = (cv2.TERM_CRITERIA_MAX_ITER + cv2.TERM_CRITERIA_EPS, 30, 0.0)


@dataclass(frozen=True, eq=False)
class Clusters:
    """Numbered from 0, by falling mean contribution. There are fewer where patches repeat."""

    #: Each patch's cluster.
    labels: Indices
    #: For each cluster, the patches nearest to its centre.
    examples: tuple[Indices, ...]


def cluster_patches(feature_file: Path, contribution: Floats, seed: int) -> Clusters:
    centres = _fit(feature_file, len(contribution), seed)
    # About the centres' mean, so that features with a large offset keep their precision.
    middle = centres.mean(0)
    centres = centres - middle
    nearest, distances = [], []
    for features in read_slices(feature_file):
        features -= middle
        squares = (centres**2).sum(1) - 2 * features @ centres.T
        nearest.append(squares.argmin(1))
        distances.append(squares.min(1) + np.einsum("ij,ij->i", features, features))
    _, found, sizes = np.unique(np.concatenate(nearest), return_inverse=True, return_counts=True)
    labels = np.argsort(np.argsort(-np.bincount(found, contribution) / sizes))[found]
    typical = np.argsort(np.concatenate(distances), kind="stable")
    examples = (typical[labels[typical] == label][:EXAMPLES] for label in range(len(sizes)))
    return Clusters(labels, tuple(examples))


def _fit(feature_file: Path, n_patches: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    sample = np.concatenate(
        [
            features[rng.random(len(features)) * n_patches * features.shape[1] < _SAMPLE_VALUES]
            for features in read_slices(feature_file)
        ]
    )
    if len(sample) <= CLUSTERS:
        return np.unique(sample, axis=0)
    cv2.setRNGSeed(int(rng.integers(2**31)))
    labels = np.empty((len(sample), 1), np.int32)
    return np.unique(
        cv2.kmeans(sample, CLUSTERS, labels, _STOP, 3, cv2.KMEANS_PP_CENTERS)[2], axis=0
    )
