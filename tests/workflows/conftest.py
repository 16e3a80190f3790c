import pytest

from tests.training.simulated_bags import simulate_bags


@pytest.fixture(scope="session")
def bags(tmp_path_factory):
    """Sixty simulated patients with a clear signal. Tests must not change these files."""
    return simulate_bags(tmp_path_factory.mktemp("bags"), coords=True)


@pytest.fixture
def quick():
    """Options for a study of a second or two."""
    return {"steps": 12, "train_patches": 8, "dropout": 0.5, "workers": 1, "device": "cpu"}


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of a small study's time, and has tests of its own."""
    from slidesurv.report import study

    monkeypatch.setattr(study, "write_page", lambda *args, **options: None)
