"""Slides of a few patches, and extraction without the seconds that a worker takes to start."""

import pytest

from slidesurv.execution import Workers
from slidesurv.features import crew
from tests.slides.builders import mottle, write_slide


def small_slide(path, columns=2, rows=1, seed=0, **options):
    """A slide that is all tissue, of so many patches if it is at 0.5 µm/px."""
    size = 448 * columns, 448 * rows
    options = {"downsamples": [1], "box": (0, 0, *size)} | options
    return write_slide(path, size, mottle(seed=seed), **options)


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(crew, "Workers", lambda count: Workers(0))
