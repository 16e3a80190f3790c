import numpy as np
import pytest
from numpy.testing import assert_array_equal

from slidesurv.attribution import clusters
from slidesurv.attribution.clusters import cluster_patches


@pytest.mark.parametrize("offset", [0, 10_000])
def test_eight_tissues_are_found_from_a_sample_and_ordered_by_risk(tmp_path, monkeypatch, offset):
    monkeypatch.setattr(clusters, "_SAMPLE_VALUES", 300 * 12)
    rng = np.random.default_rng(0)
    tissue, noise = rng.integers(8, size=2000), rng.normal(size=(2000, 12))
    np.save(tmp_path / "bag.npy", 30 * np.eye(12)[tissue] + noise + offset)
    found = cluster_patches(tmp_path / "bag.npy", -tissue.astype(float), seed=0)
    assert_array_equal(found.labels, tissue)
    distance = np.linalg.norm(noise, axis=1)
    for label, examples in enumerate(found.examples):
        assert tissue[examples].tolist() == [label] * 5
        assert distance[examples].max() < np.median(distance)


@pytest.mark.parametrize(("distinct", "copies"), [(1, 1), (1, 40), (3, 1), (3, 20)])
def test_there_are_no_more_clusters_than_different_patches(tmp_path, distinct, copies):
    np.save(tmp_path / "bag.npy", np.eye(4)[:distinct].repeat(copies, axis=0))
    found = cluster_patches(tmp_path / "bag.npy", np.zeros(distinct * copies), seed=0)
    assert np.bincount(found.labels).tolist() == [copies] * distinct
