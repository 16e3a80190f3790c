import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real slides, tables and cohorts, which are not ours to distribute."""
    folder = os.environ.get("SLIDESURV_TEST_DATA")
    if not folder:
        pytest.skip("set SLIDESURV_TEST_DATA to the folder of real test data")
    return Path(folder)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
