"""The patch that each head attends to most, in a few held-out patients of each fold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from slidesurv import execution
from slidesurv.attribution.cutting import cut_patches
from slidesurv.attribution.pairing import is_source
from slidesurv.attribution.parts import Parts
from slidesurv.attribution.patient import place_patches
from slidesurv.errors import InputError
from slidesurv.slides.levels import Pixels
from slidesurv.stats.arrays import Floats
from slidesurv.training.graph import Rows
from slidesurv.training.workbench import Workbench

MOST_HEADS = 16
_MOST_COLUMNS = 10
_PATCH_PX = 128


@dataclass(frozen=True, eq=False)
class Favourites:
    """Of one patient."""

    image_risk: float
    #: In the bank: each head's most attended patch, and last a patch at random.
    rows: Rows
    #: What each head gives its own.
    attention: Floats
    patch_risk: Floats


@dataclass(frozen=True, eq=False)
class Column:
    fold: int | str
    favourites: Favourites
    #: One for each of its rows.
    pixels: tuple[Pixels, ...]


def favourites(parts: Parts, rows: Rows, seed: int) -> Favourites:
    best = parts.log_attention[:MOST_HEADS].argmax(1)
    own = np.arange(len(best)), best
    anyone = np.random.default_rng([seed, rows[0]]).integers(len(rows))
    risk = float(parts.weighted_risk.mean(1).sum())
    return Favourites(risk, rows[[*best, anyone]], parts.attention[own], parts.patch_risk[own])


def gallery(
    folds: Mapping[int | str, Sequence[Favourites]], bench: Workbench, images: Mapping[str, Path]
) -> tuple[Column, ...]:
    """A patient whose slides have moved, changed or cannot be read is passed over."""
    slide_ids = list(bench.files)
    starts = np.cumsum([0, *(bench.bags[slide].n_patches for slide in slide_ids)])

    def slides_of(patient: Favourites) -> list[str]:
        return [slide_ids[at] for at in starts.searchsorted(patient.rows, "right") - 1]

    def at_hand(slide: str) -> bool:
        return slide in images and bench.bags[slide].has_coords

    def task(name: str, patient: Favourites) -> Iterator[execution.Task[list[Pixels]]]:
        slides = slides_of(patient)
        own = {s: bench.files[s] for s in set(slides) if is_source(images[s], bench.bags[s])}
        boxes = {s.slide_id: s.boxes for s in place_patches(own, {}) if s.boxes is not None}
        if boxes.keys() == set(slides):
            places = [
                (images[slide], boxes[slide][row - starts[slide_ids.index(slide)]])
                for slide, row in zip(slides, patient.rows, strict=True)
            ]
            yield execution.Task(name, partial(cut_patches, places, _PATCH_PX))

    shown = dict(islice(folds.items(), _MOST_COLUMNS // 2))
    chosen = [
        (fold, patient)
        for fold, patients in shown.items()
        for patient in _spread_by_risk(
            [each for each in patients if all(map(at_hand, slides_of(each)))],
            _MOST_COLUMNS // len(shown),
        )
    ]
    tasks = (each for at, (_, patient) in enumerate(chosen) for each in task(str(at), patient))
    pixels = {
        int(done.name): tuple(future.result())
        for done, future in bench.workers.run(tasks)
        if not isinstance(future.exception(), InputError | OSError | execution.WorkerCrashError)
    }
    return tuple(
        Column(fold, patient, pixels[at])
        for at, (fold, patient) in enumerate(chosen)
        if at in pixels
    )


def _spread_by_risk(patients: list[Favourites], count: int) -> list[Favourites]:
    """From low risk to high, without the very ends. Outcomes have no say."""
    ordered = sorted(patients, key=lambda patient: patient.image_risk)
    places = np.linspace(0.15, 0.85, count) * len(ordered)
    return [ordered[at] for at in np.unique(places.astype(int))] if ordered else []
