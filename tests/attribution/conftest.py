import functools

import pytest

import slidesurv
from tests.attribution.stored_slides import train_on_stored


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives a model of 16 features for any options, and trains each once."""

    @functools.cache
    def model(**options):
        folder = tmp_path_factory.mktemp("model")
        return slidesurv.load_model(train_on_stored(folder, 16, inner_folds=2, **options))

    return model
