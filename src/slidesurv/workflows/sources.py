"""Bags as the public functions take them: a path, or arrays by slide ID."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from slidesurv.cohort.tables import TableSource
from slidesurv.errors import InputError
from slidesurv.features.bags import read_positions
from slidesurv.features.inventory import Inventory, Kind, find_inputs
from slidesurv.files import file_digest
from slidesurv.settings import Settings
from slidesurv.training.workbench import Workbench, open_workbench
from slidesurv.validation.study import StudyFolder
from slidesurv.workflows.check import audit

BagSource = str | PathLike[str] | Mapping[str, ArrayLike]


def inventory_of(source: BagSource, kind: Kind | None, scratch: Path) -> Inventory:
    """Arrays are saved in ``scratch``, so that they pass the same checks as files."""
    if not isinstance(source, Mapping):
        return find_inputs(source, kind)
    if not source:
        raise InputError("No bags were given.")
    folder = scratch / "arrays"
    folder.mkdir(exist_ok=True)
    paths = {}
    for number, (slide_id, bag) in enumerate(source.items()):
        readable = "".join(c if c.isalnum() else "_" for c in str(slide_id))[:60]
        paths[str(slide_id)] = folder / f"{number}-{readable}.npy"
        try:
            np.save(paths[str(slide_id)], np.asarray(bag), allow_pickle=False)
        except ValueError:
            raise InputError(f"{slide_id}: its bag is not an array of numbers.") from None
    return Inventory(folder, "features", dict(sorted(paths.items())))


@contextmanager
def workbench_of(
    features: BagSource, outcomes: TableSource, settings: Settings, scratch: Path
) -> Iterator[Workbench]:
    checked = audit(inventory_of(features, "features", scratch), outcomes, settings)
    with open_workbench(checked.cohort, checked.files, checked.bags, settings, scratch) as bench:
        yield bench


def provenance(
    study: StudyFolder,
    bench: Workbench,
    outcomes: TableSource,
    slides: Mapping[str, Path] | None = None,
) -> dict[str, Any]:
    """For the manifest: where each input lay, and its hash. ``slides`` are the images, if known."""
    table = Path(outcomes) if isinstance(outcomes, str | PathLike) else None
    bank = bench.data.bank
    return {
        "outcomes": table and {"path": study.place_of(table), "sha256": file_digest(table)},
        "slides": {
            slide_id: {
                "patient_id": bank.patient_ids[patient],
                "features": None if study.scratch in path.parents else study.place_of(path),
                "features_sha256": digest,
                "positions_sha256": _positions_digest(path),
                "image": study.place_of(slides[slide_id]) if slides else None,
                "image_fingerprint": bench.bags[slide_id].attributes.get("source_fingerprint"),
            }
            for (slide_id, path), digest, patient in zip(
                bench.files.items(), bank.slide_digests, bank.slide_patients, strict=True
            )
        },
    }


def _positions_digest(path: Path) -> str | None:
    try:
        positions = read_positions(path)
    except InputError:  # Most models need no coordinates, so bad ones do not stop a study.
        return None
    return hashlib.sha256(positions.xy.tobytes()).hexdigest() if positions else None
