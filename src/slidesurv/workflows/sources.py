"""Bags as the public functions take them: a path, or arrays by slide ID."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from slidesurv.cohort.assembly import assemble_cohort
from slidesurv.cohort.tables import TableSource
from slidesurv.encoders.splitting import split_encoder
from slidesurv.errors import InputError
from slidesurv.features.bags import describe_bag, read_positions
from slidesurv.features.choice import choose_features
from slidesurv.features.extraction import extract_slides
from slidesurv.features.inventory import Inventory, Kind, find_inputs
from slidesurv.files import file_digest
from slidesurv.settings import Settings
from slidesurv.training.workbench import Workbench, open_workbench, usable_methods
from slidesurv.validation.study import StudyFolder
from slidesurv.workflows.check import Audit, audit
from slidesurv.workflows.encoders import warn_if_pretrained_on

_log = logging.getLogger(__name__)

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
    source: BagSource,
    outcomes: TableSource,
    settings: Settings,
    scratch: Path,
    kept_features: Path | None = None,
) -> Iterator[Workbench]:
    """``source`` is features or, for fine-tuning, slides, whose features are kept."""
    inventory = inventory_of(source, None if settings.finetune else "features", scratch)
    require_tunable(inventory, settings)
    checked, slides = audit(inventory, outcomes, settings), None
    if settings.finetune:
        slides, known = checked.files, checked.unusable
        folder = kept_features or scratch / "features"
        checked = extract_cohort(inventory, checked, outcomes, folder, settings)
        for failure in sorted({*checked.unusable} - {*known}):
            _log.warning("Left out: %s: %s", failure.item, failure.reason)
    cohort, paths, bags = checked.cohort, checked.files, checked.bags
    with open_workbench(cohort, paths, bags, settings, scratch, slides) as bench:
        yield bench


def require_apart(source: BagSource, out: Path) -> None:
    if not isinstance(source, Mapping) and Path(source).expanduser().resolve() == out.resolve():
        raise InputError(
            f"{out}: is both the input and the output, so figures would be taken for slides.\n"
            f"Choose another --out, such as {out / 'study'}."
        )


def require_tunable(inventory: Inventory, settings: Settings) -> None:
    """Refuse, before any extraction, what cannot be fine-tuned."""
    if not settings.finetune:
        return
    if inventory.kind != "slides":
        raise InputError(
            f"--finetune {settings.finetune}: the input is features, and an encoder is trained on "
            "pixels.\nGive the folder of slides, or leave out --finetune."
        )
    usable_methods(settings, {})
    split_encoder(choose_features(settings)[0], settings.finetune)


def extract_cohort(
    inventory: Inventory, checked: Audit, outcomes: TableSource, folder: Path, settings: Settings
) -> Audit:
    """The audit of the cohort's features, in which slides that failed are exclusions."""
    made = extract_slides(checked.files, folder, settings, slide_mpp=checked.slide_mpp)
    failed = tuple(sorted({*checked.unusable, *made.failed}))
    remaining = set(inventory.files) - {failure.item for failure in failed}
    cohort = assemble_cohort(outcomes, remaining, settings, skipped=[*inventory.skipped, *failed])
    warn_if_pretrained_on(cohort.patient_ids, made.definition.encoder)
    bags = {slide: describe_bag(path) for slide, path in made.files.items()}
    return replace(checked, cohort=cohort, files=made.files, bags=bags, unusable=failed)


def provenance(study: StudyFolder, bench: Workbench, outcomes: TableSource) -> dict[str, Any]:
    """For the manifest: where each input lay, and its hash."""
    table = Path(outcomes) if isinstance(outcomes, str | PathLike) else None
    bank, slides = bench.data.bank, bench.images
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
