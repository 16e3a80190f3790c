"""Twelve patients' slides of a few patches each, and an encoder to match."""

import numpy as np
import pandas as pd

from slidesurv.encoders import presets
from slidesurv.execution import Workers
from slidesurv.features import crew
from tests.encoders.tiny_encoders import TINY, tiny_encoder
from tests.slides.builders import mottle, write_slide


def write_tiny_cohort(folder):
    """Darker tissue dies sooner. The first patient has two slides."""
    ids = [f"p{number:02d}" for number in range(12)]
    for seed, name in enumerate([*(f"{patient}/a" for patient in ids), "p00/b"]):
        size = 448 * (2 + seed % 2), 448 * 2
        tissue = (mottle(seed=seed) * (0.7 + 0.025 * (seed % 12))).astype(np.uint8)
        write_slide(folder / f"{name}.svs", size, tissue, downsamples=[1], box=(0, 0, *size))
    return pd.DataFrame({"patient_id": ids, "time": np.arange(1, 13), "event": 1})


def encoder_options(folder, kind, monkeypatch):
    """Options that choose a tiny encoder, and timm's own network of it."""
    monkeypatch.setattr(presets, "PRESETS", tuple(TINY.values()))
    monkeypatch.setattr(crew, "Workers", lambda count: Workers(0))
    spec, network = tiny_encoder(folder, kind)
    return {"encoder": kind, "encoder_weights": spec.weights, "tissue": "all"}, network
