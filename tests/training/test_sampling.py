from itertools import islice

import numpy as np
import pytest

from slidesurv.training.sampling import draw_rows, scored_rows, training_blocks
from tests.training.banks import bank_of


def test_each_epoch_is_a_shuffle_and_patches_are_uniform_over_a_patients_slides(tmp_path):
    bags = [[np.zeros((1, 1)), np.zeros((3, 1))], *(np.zeros((n, 1)) for n in range(1, 8))]
    training = np.array([0, 2, 3, 5, 6, 7, 1])
    with bank_of(tmp_path, bags) as bank:
        blocks = training_blocks(bank, training, batch=4, patches=32, regions=False, seed=0)
        patients, rows = map(np.concatenate, zip(*islice(blocks, 7), strict=True))
        owner = np.repeat(np.arange(8), bank.sizes)
    assert (np.sort(patients.reshape(-1, 7)) == np.sort(training)).all()
    assert (owner[rows] == patients[..., None]).all()
    assert np.bincount(rows[patients == 0].ravel()) == pytest.approx([1600] * 4, rel=0.1)


def test_regions_are_compact_and_cover_the_slide_evenly(tmp_path):
    xy = np.argwhere(np.ones((32, 32)))
    with bank_of(tmp_path, [np.zeros((1024, 1))], [xy]) as bank:
        rows = draw_rows(bank, np.zeros(4000, int), 32, True, np.random.default_rng(0))
    assert np.median(np.ptp(xy[rows.reshape(-1, 16)], axis=1).max(1)) <= 6
    assert np.bincount(rows.ravel()) == pytest.approx([125] * 1024, rel=0.4)


@pytest.mark.parametrize("regions", [False, True])
def test_sampled_test_patches_are_distinct_and_repeatable(tmp_path, regions):
    coords = [np.argwhere(np.ones((n, 7))) for n in (1, 30)]
    with bank_of(tmp_path, [np.zeros((7, 1)), np.zeros((210, 1))], coords) as bank:
        assert sorted(scored_rows(bank, 0, 50, regions, 0)) == list(range(7))
        first, again, other = (scored_rows(bank, 1, 50, regions, seed) for seed in (0, 0, 1))
    assert len(set(first)) == 50
    assert set(first) <= set(range(7, 217))
    assert first.tolist() == again.tolist() != other.tolist()
