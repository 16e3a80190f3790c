"""``slidesurv predict``: risk, group and survival probabilities for new patients."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from slidesurv import execution, files
from slidesurv.cohort.tables import TableSource
from slidesurv.cohort.unlabelled import SlideGroups, group_slides
from slidesurv.encoders.devices import resolve_device
from slidesurv.errors import Exclusion, InputError, first_few
from slidesurv.features.bags import BagInfo, describe_bag, read_slices
from slidesurv.features.definition import differences
from slidesurv.features.extraction import extract_slides
from slidesurv.features.inventory import Inventory
from slidesurv.settings import Settings, resolve
from slidesurv.training.bank import open_bank
from slidesurv.training.model_file import SurvivalModel, load_model
from slidesurv.workflows.sources import BagSource, inventory_of

_log = logging.getLogger(__name__)

#: Patients are scored in rounds of about this many feature values, to bound the scratch file.
_ROUND_VALUES = 2**27


@dataclass(frozen=True, eq=False)
class Predictions:
    #: A row per patient: ``patient_id,risk,risk_group``, survival probabilities and notes.
    table: pd.DataFrame
    #: Slides that could not be scored. Their patients are scored from any other slides.
    failed: tuple[Exclusion, ...]


def predict(
    model: str | PathLike[str] | SurvivalModel,
    source: BagSource,
    *,
    out: str | PathLike[str] | None = None,
    patients: TableSource | None = None,
    **options: Any,
) -> Predictions:
    """Score slides, feature files, or a dict of ``[patches, width]`` arrays.

    ``patients`` is a table that ties slides to patients and gives any covariates. The features
    of slides are kept beside ``out``, so that a second call does not extract them again.
    """
    settings = resolve("predict", options)
    model = model if isinstance(model, SurvivalModel) else load_model(Path(model))
    with ExitStack() as stack:
        folder = None if out else stack.enter_context(tempfile.TemporaryDirectory())
        path = Path(out) if out else Path(str(folder), "predictions.csv")
        scratch = stack.enter_context(files.scratch_folder(files.scratch_beside(path)))
        inventory = inventory_of(source, None, scratch)
        groups = patients_of(model, inventory, patients, settings)
        kept_features = path.with_name(f"{path.stem}-features")
        paths, bags, failed = bags_for(model, inventory, groups, kept_features, settings)
        table = _score(model, groups, paths, bags, settings, scratch)
        _write(path, table, scratch, settings.overwrite)
    return Predictions(table, failed)


def patients_of(
    model: SurvivalModel, inventory: Inventory, patients: TableSource | None, settings: Settings
) -> SlideGroups:
    coding = model.card.calibration.covariates
    if coding and patients is None:
        raise InputError(
            f"This model also needs each patient's {first_few(c.name for c in coding)}.\n"
            "Add --patients TABLE, with patient_id and those columns."
        )
    groups = group_slides(
        list(inventory.files),
        patients,
        settings,
        covariates=[covariate.name for covariate in coding],
        categories={c.name: c.levels for c in coding if c.levels is not None},
    )
    unused = [left for left in inventory.skipped if left.item not in inventory.without_features]
    if left_out := [*unused, *groups.excluded]:
        _log.info("Not used: %s.", first_few(f"{each.item} ({each.reason})" for each in left_out))
    return groups


def bags_for(
    model: SurvivalModel,
    inventory: Inventory,
    groups: SlideGroups,
    folder: Path,
    settings: Settings,
) -> tuple[dict[str, Path], dict[str, BagInfo], tuple[Exclusion, ...]]:
    """The feature files that the model can score, extracted into ``folder`` if need be."""
    wanted = model.card.features
    paths = {s: inventory.files[s] for slides in groups.slide_ids.values() for s in slides}
    failed = [Exclusion(*missing) for missing in inventory.without_features.items()]
    if inventory.kind == "slides":
        if not wanted.reproducible:
            raise InputError(
                "This model was trained on features that slidesurv did not make, so it cannot "
                "score slides.\nGive it feature files from the same tool and encoder."
            )
        made = extract_slides(
            paths, folder, settings, slide_mpp=groups.slide_mpp, definition=wanted
        )
        paths, failed = dict(made.files), list(made.failed)

    bags, unlike = {}, dict[str, list[Path]]()
    for slide_id, path in paths.items():
        try:
            info = describe_bag(path)
            if found := differences(info.definition, wanted):
                unlike.setdefault("; ".join(found), []).append(path)
                continue
            if model.method.hops and not info.has_coords:
                raise InputError(f"{path}: has no coordinates, which {model.card.method} needs.")
            for _ in read_slices(path):  # A bad value fails this slide, and not its whole round.
                pass
            bags[slide_id] = info
        except InputError as error:
            failed.append(Exclusion(slide_id, " ".join(str(error).split())))
    if unlike:
        raise InputError(
            *(
                f"{first_few(names)}: these features are not the model's: {found}.\n"
                "Give the slides themselves, or extract them as the training slides were."
                for found, names in unlike.items()
            )
        )
    if not bags:
        raise InputError("No slide can be scored.", *(f"{f.item}: {f.reason}" for f in failed[:20]))
    return paths, bags, tuple(sorted(failed))


def _score(
    model: SurvivalModel,
    groups: SlideGroups,
    paths: Mapping[str, Path],
    bags: Mapping[str, BagInfo],
    settings: Settings,
    scratch: Path,
) -> pd.DataFrame:
    usable = {p: [s for s in slides if s in bags] for p, slides in sorted(groups.slide_ids.items())}
    usable = {patient: slides for patient, slides in usable.items() if slides}
    # Scoring is a small part of the work, and not worth the seconds that waking a GPU takes.
    device = resolve_device("cpu" if settings.device == "auto" else settings.device)
    limit = None if settings.test_patches == "all" else settings.test_patches
    scores, distances = list[float](), list[float]()
    with execution.progress("Scoring", len(usable)) as advance:
        for some in _rounds(usable, bags):
            with open_bank(scratch, some, paths, bags, graphs=model.method.hops > 0) as bank:
                scores.extend(model.score(bank, device, limit=limit, seed=settings.seed))
                distances.extend(model.novelty.distance(bank.slide_means))
            advance(len(some))
    distance = dict(zip((s for slides in usable.values() for s in slides), distances, strict=True))

    covariates = groups.covariates.reindex(list(usable))
    table = model.card.calibration.predictions(np.array(scores), covariates)
    table.insert(0, "patient_id", list(usable))
    table["n_slides"] = [len(slides) for slides in usable.values()]
    table["feature_distance"] = [max(distance[s] for s in slides) for slides in usable.values()]
    table["unusual"] = (table["feature_distance"] > 1).astype(int)
    table["note"] = [
        "; ".join(_notes(model, groups.slide_ids[patient], distance, values))
        for patient, values in covariates.iterrows()
    ]
    if model.card.endpoint in ("dss", "pfi"):
        table["probabilities"] = f"cause-specific ({model.card.endpoint.upper()})"
    if far := [slide for slide, value in distance.items() if value > 1]:
        _log.warning(
            "%d of %d slides have features far from the training cohort's, so their risks may "
            "not hold: %s. Look for another stain, scanner or tissue.",
            *(len(far), len(distance), first_few(far)),
        )
    return table


def _rounds(
    slide_ids: Mapping[str, Sequence[str]], bags: Mapping[str, BagInfo]
) -> Iterator[dict[str, Sequence[str]]]:
    some: dict[str, Sequence[str]] = {}
    values = 0
    for patient, slides in slide_ids.items():
        some[patient] = slides
        values += sum(bags[slide].n_patches * bags[slide].definition.width for slide in slides)
        if values > _ROUND_VALUES:
            yield some
            some, values = {}, 0
    if some:
        yield some


def _notes(
    model: SurvivalModel, slides: Sequence[str], distance: Mapping[str, float], values: pd.Series
) -> Iterator[str]:
    for slide in slides:
        if slide not in distance:
            yield f"scored without {slide}, which failed"
        elif distance[slide] > 1:
            yield f"features of {slide} lie far from the training cohort's"
    for covariate in model.card.calibration.covariates:
        value = values[covariate.name]
        if pd.isna(value):
            yield f"{covariate.name} is missing"
        elif covariate.levels is not None and value not in covariate.levels:
            yield f"no training patient had {covariate.name} {value}"


def _write(path: Path, table: pd.DataFrame, scratch: Path, overwrite: bool) -> None:
    """An existing file is replaced freely only where every one of its lines is kept."""
    fresh = scratch / "predictions.csv"
    files.write_csv(fresh, table)
    old = set(path.read_bytes().splitlines()) if path.exists() and not overwrite else set()
    if not old <= set(fresh.read_bytes().splitlines()):
        fresh.unlink()
        raise InputError(
            f"{path}: already holds other results.\n"
            "Choose another --out, or add --overwrite to replace it."
        )
    fresh.replace(path)
