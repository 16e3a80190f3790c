import shutil

import pytest

from tests.viewer.asking import asking
from tests.viewer.small_study import build_study


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Tests must not change these files."""
    return build_study(tmp_path_factory.mktemp("study"))


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study, tmp_path / "moved")


@pytest.fixture(scope="module")
def ask(study):
    with asking(study) as asker:
        yield asker
