"""Slides to a folder of feature files: what needs doing, who does it, and what became of each."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from slidesurv import execution, files
from slidesurv.encoders.devices import resolve_devices
from slidesurv.errors import Exclusion, InputError, first_few
from slidesurv.execution import Task, WorkerCrashError, Workers
from slidesurv.features import notices, provenance
from slidesurv.features.choice import choose_features
from slidesurv.features.definition import FeatureDefinition
from slidesurv.features.slide_table import (
    SLIDE_TABLE,
    SlideRecord,
    read_slide_table,
    write_slide_table,
)
from slidesurv.features.streaming import Setup, encode_slides
from slidesurv.features.survey import SlideJob, survey_slides
from slidesurv.settings import Settings

_log = logging.getLogger(__name__)

T = TypeVar("T")

#: Beyond this, threads wait for Python's lock, and a second process does better.
THREADS_PER_WORKER = 16
_GROUP_SLIDES = 100
_GROUP_CELLS_PER_THREAD = 2000
_CRASHED = (
    "reading it crashed the reader or used up the memory. Copy or export it again, or use fewer "
    "--workers."
)


@dataclass(frozen=True)
class Extraction:
    folder: Path
    definition: FeatureDefinition
    #: The feature file of each slide that has one, by slide ID.
    files: dict[str, Path]
    #: These slides' rows of ``slides.csv``.
    slides: tuple[SlideRecord, ...]
    #: Slides that have no features, blank ones too.
    failed: tuple[Exclusion, ...]
    #: How many of the files were there already.
    n_reused: int

    @property
    def findings(self) -> tuple[str, ...]:
        n_patches = sum(row.n_patches or 0 for row in self.slides if row.status == "done")
        reused = f" ({self.n_reused:,} done before)" if self.n_reused else ""
        return (f"Slides with features: {len(self.files):,}{reused}. Patches: {n_patches:,}.",)


def extract_slides(
    slides: Mapping[str, Path],
    out: Path,
    settings: Settings,
    *,
    slide_mpp: Mapping[str, float] | None = None,
    definition: FeatureDefinition | None = None,
    others: Iterable[SlideRecord] = (),
) -> Extraction:
    """Extract what can be extracted. It is an ``InputError`` if that is nothing.

    ``definition`` takes the place of the settings' own, to reproduce a model's features. See
    ``Extractor.extract`` for the rest.
    """
    with Extractor(out, settings, definition) as extractor:
        result = extractor.extract(slides, slide_mpp, others)
    if not result.files:
        raise InputError("No slide could be used.", *notices.by_reason(result.failed))
    return result


class Extractor:
    """Owns a features folder and warm workers, for as many calls of ``extract`` as needed."""

    def __init__(
        self, out: Path, settings: Settings, definition: FeatureDefinition | None = None
    ) -> None:
        self._folder, self._settings = Path(out), settings
        self._encoder, self.definition = choose_features(settings, definition)
        self._cores = execution.core_count(settings.workers)
        self._devices: tuple[str, ...] = ()
        self._records: dict[str, SlideRecord] = {}
        self._stale: dict[str, str] = {}
        self._n_workers = 0
        self._processes = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(files.own_folder(self._folder))
            stack.enter_context(self._processes)
            self._take_stock()
            self._held = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        self._held.close()
        if self._stale and kind is None:
            _log.warning(
                "%s: made with other settings, and not redone because their slides were not "
                "given. Move them out of %s before training on it.",
                first_few(f"{slide_id}.h5" for slide_id in self._stale),
                self._folder,
            )

    def _take_stock(self) -> None:
        """Take over what earlier jobs finished. Their failures are tried again or forgotten."""
        earlier = read_slide_table(self._folder)
        table = self._folder / SLIDE_TABLE
        if earlier is None and table.exists() and not self._settings.overwrite:
            raise InputError(
                f"{table}: is not slidesurv's, and would be replaced.\n"
                "Choose another --out, or add --overwrite."
            )
        rule = self.definition.patch_mpp, self.definition.tissue
        for slide_id, row in (earlier or {}).items():
            found = provenance.find_existing(self._folder, slide_id, self.definition)
            if found.stale_because:
                self._stale[slide_id] = found.stale_because
            blank = row.status == "blank" and (row.patch_mpp, row.tissue_rule) == rule
            if found.reusable or found.stale_because or blank:
                self._records[slide_id] = found.reusable or row
        self._refuse_stale()

    def _refuse_stale(self) -> None:
        if self._stale and not self._settings.overwrite:
            stale = [
                Exclusion(str(provenance.feature_path(self._folder, slide_id)), f"{why}.")
                for slide_id, why in self._stale.items()
            ]
            remedy = "Add --overwrite to redo these, or choose another --out."
            raise InputError("\n".join([*notices.by_reason(stale), remedy]))

    def is_done(self, slide_id: str) -> bool:
        """Whether a slide has features, or is blank, under these settings. It may be gone."""
        row = self._records.get(slide_id)
        if row is None or row.status not in ("done", "blank") or slide_id in self._stale:
            return False
        return row.mpp_source != "--mpp" or self._settings.mpp in (None, row.mpp)

    def extract(
        self,
        slides: Mapping[str, Path],
        slide_mpp: Mapping[str, float] | None = None,
        others: Iterable[SlideRecord] = (),
    ) -> Extraction:
        """Give each slide a feature file or a reason. Only what is missing or stale is done.

        ``slide_mpp`` overrides single slides' scales. ``others`` are rows for ``slides.csv`` about
        files that were left out before this.
        """
        if unsafe := [slide_id for slide_id in slides if _leaves_folder(slide_id)]:
            raise InputError(f"{first_few(unsafe)}: a slide's ID must be a path below a folder.")
        others = [row for row in others if row.slide_id not in slides]
        own_mpp = slide_mpp or {}
        jobs = self._survey([SlideJob(key, Path(slides[key]), own_mpp.get(key)) for key in slides])
        rows = {job.slide_id: self._first_row(job) for job in jobs}
        self._refuse_stale()
        n_reused = sum(row.status == "done" for row in rows.values())
        waiting = [job for job in jobs if rows[job.slide_id].status == "waiting"]
        # A feature file outlives its slide's turning into something unreadable.
        self._note([row for row in others if row.slide_id not in self._records])
        self._note(rows.values())
        if waiting:
            notices.warn_before_work(rows.values())
            self._encode(waiting)
        final = (*(self._records[slide_id] for slide_id in sorted(slides)), *others)
        notices.warn_of_lost_patches(final)
        done = [row.slide_id for row in final if row.status == "done"]
        return Extraction(
            self._folder,
            self.definition,
            {slide_id: provenance.feature_path(self._folder, slide_id) for slide_id in done},
            final,
            tuple(
                Exclusion(row.slide_id, row.reason or "")
                for row in final
                if row.status in ("failed", "blank")
            ),
            n_reused,
        )

    def _first_row(self, job: SlideJob) -> SlideRecord:
        found = provenance.find_existing(self._folder, job.slide_id, self.definition, job)
        if found.stale_because:
            self._stale[job.slide_id] = found.stale_because
        return found.reusable or provenance.record(job, self.definition, job.problem)

    def _note(self, rows: Iterable[SlideRecord]) -> None:
        for row in rows:
            self._records[row.slide_id] = row
            ended = row.status != "waiting"
            if ended and self._stale.pop(row.slide_id, None) and row.status != "done":
                # Left there, the old features would pass for this slide's.
                provenance.feature_path(self._folder, row.slide_id).unlink(missing_ok=True)
        write_slide_table(self._folder, self._records.values())

    def _survey(self, jobs: list[SlideJob]) -> list[SlideJob]:
        threads = min(self._cores, THREADS_PER_WORKER)
        mpp = self._settings.mpp
        work = partial(survey_slides, definition=self.definition, mpp=mpp, threads=threads)
        groups = [jobs[at : at + _GROUP_SLIDES] for at in range(0, len(jobs), _GROUP_SLIDES)]
        self._use_workers(1)
        ended = self._run(
            "Reading headers", groups, work, lambda _: 1, lambda job: replace(job, problem=_CRASHED)
        )
        return [job for group in ended for job in group]

    def _encode(self, jobs: list[SlideJob]) -> None:
        if not self._devices:  # A worker is asked, so that this process never imports PyTorch.
            asking = Task("Finding the device", partial(resolve_devices, self._settings.device))
            [(_, answer)] = self._workers.run([asking])
            self._devices = answer.result()
        wanted = max(len(self._devices), math.ceil(self._cores / THREADS_PER_WORKER))
        count = min(wanted, len(jobs), self._cores)
        self._use_workers(count)
        threads, precision = self._cores // count, self._settings.precision
        setup = Setup(
            self._folder, self.definition, self._encoder, self._devices, precision, threads
        )
        cells = _GROUP_CELLS_PER_THREAD * threads
        if count > 1:  # Small groups let the workers end together.
            cells = min(cells, sum(job.n_cells for job in jobs) // (4 * count))

        def finished(job: SlideJob) -> SlideRecord | None:
            found = provenance.find_existing(self._folder, job.slide_id, self.definition, job)
            return found.reusable

        for rows in self._run(
            "Extracting features",
            _grouped(jobs, cells),
            partial(encode_slides, setup=setup),
            lambda job: job.n_cells,
            lambda job: provenance.record(job, self.definition, _CRASHED),
            finished,
        ):
            self._note(rows)

    def _use_workers(self, count: int) -> None:
        if count > self._n_workers:
            self._processes.close()
            self._workers, self._n_workers = self._processes.enter_context(Workers(count)), count

    def _run(
        self,
        label: str,
        groups: Sequence[Sequence[SlideJob]],
        work: Callable[[Sequence[SlideJob]], list[T]],
        weight: Callable[[SlideJob], float],
        crashed: Callable[[SlideJob], T],
        finished: Callable[[SlideJob], T | None] = lambda _: None,
    ) -> Iterator[list[T]]:
        """Run groups of slides. Those of a group that crashes run again alone, to find the one."""
        while groups:
            tasks = [
                Task(str(index), partial(work, group), sum(map(weight, group)))
                for index, group in enumerate(groups)
            ]
            suspects = []
            with execution.progress(label, sum(task.weight for task in tasks)) as advance:
                for task, future in self._workers.run(tasks, advance):
                    group = groups[int(task.name)]
                    if not isinstance(future.exception(), WorkerCrashError):
                        yield future.result()
                    elif len(group) == 1:
                        yield [crashed(group[0])]
                    else:
                        results = [(job, finished(job)) for job in group]
                        suspects += [[job] for job, result in results if result is None]
                        yield [result for _, result in results if result is not None]
            groups = suspects


def _grouped(jobs: Iterable[SlideJob], most_cells: int) -> list[list[SlideJob]]:
    """Small slides go to a worker together, so that they can fill its cores."""
    groups: list[list[SlideJob]] = []
    room = 0
    for job in jobs:
        if job.n_cells > room or len(groups[-1]) == _GROUP_SLIDES:
            groups.append([])
            room = most_cells
        groups[-1].append(job)
        room -= job.n_cells
    return groups


def _leaves_folder(slide_id: str) -> bool:
    path = Path(slide_id)
    return not slide_id or bool(path.anchor) or ".." in path.parts
