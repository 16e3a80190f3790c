"""``slidesurv explain``: maps of what a model looked at, which add up to its risk."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from slidesurv import execution, files
from slidesurv.attribution.clusters import cluster_patches
from slidesurv.attribution.exports import write_rows
from slidesurv.attribution.exposure import Exposure, exposure_of
from slidesurv.attribution.patient import attribute_bank, patient_bank
from slidesurv.attribution.result import Attribution, SlidePatches
from slidesurv.cohort.tables import TableSource
from slidesurv.cohort.unlabelled import SlideGroups
from slidesurv.encoders.devices import resolve_device
from slidesurv.errors import Exclusion, InputError, first_few
from slidesurv.features.survey import SlideJob, reason_for
from slidesurv.report.maps.folder import MapsFolder
from slidesurv.report.maps.page import PAGE, PatientEntry, slide_entry, write_maps_page
from slidesurv.report.maps.slide import SlideOrder, slide_values, top_patches, write_slide_files
from slidesurv.settings import Settings, resolve
from slidesurv.training.model_file import SurvivalModel, load_model
from slidesurv.workflows.explain_inputs import Sources, gather, survey
from slidesurv.workflows.new_patients import notes_on, patients_of, warn_of_unusual
from slidesurv.workflows.sources import BagSource, inventory_of

_log = logging.getLogger(__name__)

PATCHES, RISKS = "patches.csv", "risks.csv"
_MOST_FINDINGS = 5


@dataclass(frozen=True, eq=False)
class Explanation:
    folder: Path
    #: A row per patient: ``patient_id,risk,risk_group,image_risk`` and any ``clinical_risk``.
    risks: pd.DataFrame
    findings: tuple[str, ...]
    #: Slides that could not be explained. Their patients are explained from any other slides.
    failed: tuple[Exclusion, ...]

    @property
    def report(self) -> Path:
        return self.folder / PAGE

    @property
    def patches(self) -> pd.DataFrame:
        text = dict.fromkeys(["slide_id", "patient_id"], files.unquote_formula)
        return pd.read_csv(self.folder / PATCHES, converters=text)


def explain(
    model: str | PathLike[str] | SurvivalModel,
    slide: BagSource,
    *,
    out: str | PathLike[str],
    patients: TableSource | None = None,
    **options: Any,
) -> Explanation:
    """Map each patch's part in the risk, for a slide, a feature file, or a folder of either.

    ``patients`` is as in ``predict``. Features that are stored beside the model, in ``features``
    or in ``out`` are reused if they were made from these very slides.
    """
    settings, folder = resolve("explain", options), Path(out)
    model_path = None if isinstance(model, SurvivalModel) else Path(model)
    model = model if isinstance(model, SurvivalModel) else load_model(Path(model))
    if not isinstance(slide, Mapping) and Path(slide).resolve() == folder.resolve():
        raise InputError(
            f"{folder}: is both the input and the output, so maps would be taken for slides.\n"
            f"Choose another --out, such as {folder / 'explained'}."
        )
    with ExitStack() as stack:
        stack.enter_context(files.own_folder(folder))
        scratch = stack.enter_context(files.scratch_folder(folder / ".slidesurv-explaining"))
        stack.callback(_empty, scratch)  # Nothing in it would serve a second attempt.
        _empty(scratch)
        inventory = inventory_of(slide, None, scratch)
        if unsafe := [s for s in inventory.files if Path(s).anchor or ".." in Path(s).parts]:
            raise InputError(f"{first_few(unsafe)}: a slide's ID must be a path below a folder.")
        groups = patients_of(model, inventory, patients, settings)
        count = min(execution.core_count(settings.workers), len(inventory.files))
        # Slides are read only in workers, where a reader's crash costs one slide.
        apart = inventory.kind == "slides" or count > 1
        workers = stack.enter_context(execution.Workers(count if apart else 0))

        jobs = survey(model, inventory, groups, settings, workers)
        made_from = _fingerprints(model, groups, jobs, settings)
        result = MapsFolder(folder, settings.overwrite)
        result.require_replaceable(
            made_from, [PATCHES, RISKS, PAGE, *(f"{s}.geojson" for s in jobs)]
        )
        sources = gather(model, model_path, inventory, groups, jobs, folder, settings)
        exposure = exposure_of(model_path, model.card)
        job = _Job(model, groups, sources, exposure, settings, scratch)
        failed = tuple(sorted([*sources.failed, *job.write(workers)]))

        risks = pd.DataFrame(entry.row for entry in job.entries)
        files.write_csv(job.stage / RISKS, risks)
        notes = [*job.notes(), *(f"{each.item} failed: {each.reason}" for each in failed)]
        write_maps_page(job.stage, model.card.method, job.entries, notes)
        result.publish(job.stage, {slide_id: made_from[slide_id] for slide_id in sources.bags})
    findings = [f"{entry.patient_id}: {entry.headline}." for entry in job.entries]
    if len(findings) > _MOST_FINDINGS:
        findings = [f"Explained {len(sources.bags):,} slides of {len(findings):,} patients."]
    return Explanation(folder, risks, tuple(findings), failed)


def _empty(scratch: Path) -> None:
    for entry in scratch.iterdir():
        shutil.rmtree(entry, ignore_errors=True)


def _fingerprints(
    model: SurvivalModel, groups: SlideGroups, jobs: Mapping[str, SlideJob], settings: Settings
) -> dict[str, str]:
    digest = hashlib.sha256(model.card.model_dump_json().encode())
    for weights in model.weights:
        for name in sorted(weights):
            digest.update(weights[name].numpy().tobytes())
    shared = [digest.hexdigest(), settings.attention, settings.seed, settings.top_patches]
    return {
        slide: files.digest(
            [
                shared,
                patient,
                repr(groups.covariates.loc[patient].tolist()),
                jobs[slide].fingerprint,
            ]
        )
        for patient, slides in groups.slide_ids.items()
        for slide in slides
    }


@dataclass(eq=False)
class _Job:
    """Patients are taken apart here, one by one, while workers draw the slides of earlier ones."""

    model: SurvivalModel
    groups: SlideGroups
    sources: Sources
    exposure: Exposure
    settings: Settings
    scratch: Path
    entries: list[PatientEntry] = field(default_factory=list)
    _distance: dict[str, float] = field(default_factory=dict)
    _trained_on: list[str] = field(default_factory=list)
    _lacks: dict[str, list[str]] = field(default_factory=dict)

    @property
    def stage(self) -> Path:
        return self.scratch / "result"

    def write(self, workers: execution.Workers) -> list[Exclusion]:
        """Write ``patches.csv`` and each slide's files. Gives the slides that were not drawn."""
        failed = []
        with (
            execution.progress("Explaining", len(self.sources.bags)) as advance,
            files.atomic_path(self.stage / PATCHES) as path,
            path.open("w", encoding="utf-8", errors="replace", newline="") as table,
        ):
            for task, future in workers.run(self._tasks(table, advance), advance):
                if isinstance(error := future.exception(), InputError | execution.WorkerCrashError):
                    reason = reason_for(
                        InputError(str(error)), self.sources.images.get(task.name, Path())
                    )
                    failed.append(
                        Exclusion(task.name, f"is in {PATCHES}, but has no maps: {reason}")
                    )
                else:
                    future.result()
        warn_of_unusual(self._distance)
        if self._trained_on:
            more = len(self._trained_on) - 1
            _log.warning(
                self._trained_on[0] + (f" The same holds for {more:,} more." if more else "")
            )
        for note in self.notes():
            _log.info(note)
        return failed

    def notes(self) -> list[str]:
        return [f"{first_few(slides, 3)}: {lack}" for lack, slides in self._lacks.items()]

    def _tasks(self, table: TextIO, advance: execution.Advance) -> Iterator[execution.Task[None]]:
        settings, sources = self.settings, self.sources
        for patient_id, slides in sorted(self.groups.slide_ids.items()):
            paths = {slide: sources.features[slide] for slide in slides if slide in sources.bags}
            if not paths:
                continue
            patient, notes = self._attribute(paths)
            contribution = patient.contribution
            tops = [top_patches(contribution[s.rows], settings.top_patches) for s in patient.slides]
            entry = self._entry(patient_id, patient, tops, notes)
            self.entries.append(entry)
            for slide, top, listed in zip(patient.slides, tops, entry.slides, strict=True):
                slide_id = slide.slide_id
                clusters = cluster_patches(paths[slide_id], contribution[slide.rows], settings.seed)
                stated = sources.bags[slide_id].attributes
                order = SlideOrder(
                    *(patient, slide, clusters, top, entry.headline_of(listed)),
                    sampled=settings.attention == "sampled",
                    image=sources.images.get(slide_id),
                    bounds_xy=(stated.get("bounds_x", 0), stated.get("bounds_y", 0)),
                )
                if lack := _lack(slide, order.image is not None, "bounds_x" in stated):
                    self._lacks.setdefault(lack, []).append(slide_id)
                write_rows(table, patient_id, slide, slide_values(patient, slide, clusters))
                if slide.boxes is None:
                    advance(1)
                else:
                    yield execution.Task(slide_id, partial(write_slide_files, order, self.stage))

    def _attribute(self, paths: Mapping[str, Path]) -> tuple[Attribution, list[str]]:
        model, settings = self.model, self.settings
        # As in predict, this is not worth the seconds that waking a GPU takes.
        device = resolve_device("cpu" if settings.device == "auto" else settings.device)
        with patient_bank(model, paths, self.scratch) as bank:
            self._distance.update(zip(paths, model.novelty.distance(bank.slide_means), strict=True))
            notes = list(filter(None, map(self.exposure.note, paths, bank.slide_digests)))
            self._trained_on += notes
            patient = attribute_bank(
                *(model, bank, paths, self.sources.slide_mpp),
                attention=settings.attention,
                seed=settings.seed,
                device=device,
            )
        return patient, notes

    def _entry(
        self, patient_id: str, patient: Attribution, tops: Sequence[Any], notes: list[str]
    ) -> PatientEntry:
        calibration, covariates = self.model.card.calibration, self.groups.covariates
        score = np.array([patient.image_risk / calibration.slope])
        predicted = calibration.predictions(score, covariates.loc[[patient_id]]).iloc[0]
        slides = self.groups.slide_ids[patient_id]
        doubts = notes_on(self.model, slides, self._distance, covariates.loc[patient_id])
        return PatientEntry(
            patient_id,
            predicted["risk"],
            predicted["risk_group"],
            patient.image_risk,
            predicted.get("clinical_risk"),
            tuple(patient.weighted_risk.mean(1)),
            tuple(map(partial(slide_entry, patient), patient.slides, tops)),
            (*notes, *(f"Note: {doubt}." for doubt in doubts)),
        )


def _lack(slide: SlidePatches, has_image: bool, knows_bounds: bool) -> str | None:
    """What a feature file alone cannot give."""
    if slide.boxes is None:
        return f"the features do not say where their patches lie, so there is {PATCHES} but no map."
    if slide.unit == "um":
        return "coordinates are in micrometres. Add --mpp, the slide's own, to get GeoJSON."
    if has_image:
        return None
    text = "the slide is not at hand, so the maps show no tissue. Give the slide, and --features."
    if knows_bounds:
        return text
    return f"{text} Until then, the GeoJSON of a MIRAX or Leica slide is shifted in QuPath."
