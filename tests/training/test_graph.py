import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from slidesurv.training.graph import hilbert_order, nearest_neighbours, subgraph
from tests.training.banks import bank_of, scattered_grid


@given(count=st.integers(1, 60), seed=st.integers(0, 99))
def test_neighbours_are_the_eight_nearest_other_patches(count, seed):
    xy = scattered_grid(count, np.random.default_rng(seed))
    distances = np.linalg.norm(xy[:, None] - xy, axis=-1)
    for patch, near in enumerate(nearest_neighbours(xy)):
        near = near[near >= 0]
        assert patch not in near
        assert sorted(distances[patch, near]) == sorted(distances[patch])[1:9]


def test_each_step_along_the_curve_is_to_an_adjacent_patch():
    xy = np.random.default_rng(0).permutation(np.argwhere(np.ones((16, 16)))) * 448 + 31
    steps = np.abs(np.diff(xy[hilbert_order(xy)], axis=0)).sum(1)
    assert set(steps) == {448}


@given(seed=st.integers(0, 99))
def test_a_subgraph_keeps_exactly_the_edges_inside_it(seed):
    rng = np.random.default_rng(seed)
    neighbours, rows = rng.integers(-1, 12, (12, 8)), rng.integers(0, 12, (3, 5))
    for own, places in zip(rows, subgraph(rows, neighbours), strict=True):
        inside = np.isin(neighbours[own], own)
        assert ((places >= 0) == inside).all()
        assert (own[places][inside] == neighbours[own][inside]).all()


def test_no_edge_joins_two_slides_of_a_patient(tmp_path):
    rng = np.random.default_rng(0)
    xy = scattered_grid(12, rng)
    with bank_of(tmp_path, [[np.zeros((12, 2)), np.zeros((12, 2))]], [xy, xy]) as bank:
        assert bank.neighbours[:12].max() == 11
        assert bank.neighbours[12:].min() == 12
