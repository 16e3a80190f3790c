"""What ``explain`` works from: each slide's features and, where it is at hand, its image."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from slidesurv import execution, files
from slidesurv.attribution import pairing
from slidesurv.attribution.exposure import study_of
from slidesurv.cohort.unlabelled import SlideGroups
from slidesurv.errors import Exclusion, InputError, first_few
from slidesurv.features.bags import BagInfo
from slidesurv.features.definition import FeatureDefinition
from slidesurv.features.inventory import Inventory
from slidesurv.features.survey import SlideJob, survey_slides
from slidesurv.settings import Settings
from slidesurv.training.model_file import SurvivalModel
from slidesurv.workflows.new_patients import bags_for

_log = logging.getLogger(__name__)

#: For the headers of slides whose features another tool made.
_ANY_GRID = FeatureDefinition(1, patch_mpp=1.0, patch_px=224)


@dataclass(frozen=True, eq=False)
class Sources:
    """By slide ID."""

    features: Mapping[str, Path]
    bags: Mapping[str, BagInfo]
    images: Mapping[str, Path]
    slide_mpp: Mapping[str, float]
    failed: tuple[Exclusion, ...]


def survey(
    model: SurvivalModel,
    inventory: Inventory,
    groups: SlideGroups,
    settings: Settings,
    workers: execution.Workers,
) -> dict[str, SlideJob]:
    """Each input with a hash of its content, and a slide with its scale and size too."""
    jobs = {
        slide_id: SlideJob(slide_id, inventory.files[slide_id], groups.slide_mpp.get(slide_id))
        for slides in groups.slide_ids.values()
        for slide_id in slides
    }
    if inventory.kind == "features":
        return {slide_id: _hashed(job) for slide_id, job in jobs.items()}
    wanted = model.card.features if model.card.features.reproducible else _ANY_GRID
    tasks = [
        execution.Task(slide_id, partial(survey_slides, [job], wanted, settings.mpp, 1))
        for slide_id, job in jobs.items()
    ]
    with execution.progress("Reading headers", len(tasks)) as advance:
        for task, future in workers.run(tasks, advance):
            # A slide that crashes its reader gets no stored features, and extraction reports it.
            if not isinstance(future.exception(), execution.WorkerCrashError):
                [jobs[task.name]] = future.result()
    return jobs


def _hashed(job: SlideJob) -> SlideJob:
    try:
        return replace(job, fingerprint=files.file_digest(job.path))
    except OSError:
        return job  # Reading its features gives the reason.


def gather(
    model: SurvivalModel,
    model_path: Path | None,
    inventory: Inventory,
    groups: SlideGroups,
    jobs: Mapping[str, SlideJob],
    out: Path,
    settings: Settings,
) -> Sources:
    """Reuse stored features where they are the slide's, and extract the rest into ``out``."""
    stored = None
    if inventory.kind == "slides":
        stored = _stored(model, model_path, jobs, out, settings)
    paths, bags, failed = bags_for(model, inventory, groups, out / "features", settings, stored)
    paths = {slide_id: paths[slide_id] for slide_id in bags}
    images = {slide_id: inventory.files[slide_id] for slide_id in bags}
    if inventory.kind == "features":
        likely = pairing.likely_slides(paths, bags)
        images = {s: path for s, path in likely.items() if pairing.is_source(path, bags[s])}
    scales = {
        slide_id: mpp
        for slide_id, job in jobs.items()
        if (mpp := job.scale.mpp if job.scale else job.table_mpp or settings.mpp)
    }
    return Sources(paths, bags, images, scales, failed)


def _stored(
    model: SurvivalModel,
    model_path: Path | None,
    jobs: Mapping[str, SlideJob],
    out: Path,
    settings: Settings,
) -> dict[str, Path]:
    wanted, given = model.card.features, settings.features and settings.features.expanduser()
    if given and not given.is_dir():
        raise InputError(f"--features {given}: there is no such folder.\nCheck the path.")
    if not wanted.reproducible:
        return _of_another_tool(jobs, given)
    beside_model = [study_of(model_path) / "features"] if model_path else []
    folders = [*([given] if given else beside_model), out / "features"]
    found = pairing.stored_features(jobs.values(), folders, wanted)
    if found:
        _log.info("Stored features serve for %d of %d slides.", len(found), len(jobs))
    if given and (missing := [slide_id for slide_id in jobs if slide_id not in found]):
        _log.info(
            "%s holds no features that were made from %s in the model's way, so they are made now.",
            *(given, first_few(missing, 3)),
        )
    return found


def _of_another_tool(jobs: Mapping[str, SlideJob], folder: Path | None) -> dict[str, Path]:
    found = pairing.named_features(jobs.values(), folder) if folder else {}
    if not found:
        raise InputError(
            "This model was trained on features that slidesurv did not make, so it cannot score "
            "slides.\nAdd --features with a folder of feature files that have these slides' names "
            "and coordinates on them, or explain the feature files themselves."
        )
    _log.warning(
        "The features of %s do not record their slide, so they were matched by name alone. Check "
        "that the maps lie on the tissue.",
        first_few(found, 3),
    )
    return found
