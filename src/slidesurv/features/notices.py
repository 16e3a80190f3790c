"""What users are told about their slides, before and after the work."""

import logging
from collections.abc import Collection, Iterable, Mapping

from slidesurv.errors import Exclusion, first_few
from slidesurv.features.slide_table import SlideRecord

_log = logging.getLogger(__name__)

_MOST_REASONS = 20
#: A little coarser than wanted is the ordinary spread among scanners.
_NOTABLY_COARSER = 1.1


def by_reason(exclusions: Iterable[Exclusion]) -> list[str]:
    """A line for each reason, with the things that share it."""
    items: dict[str, list[str]] = {}
    for exclusion in exclusions:
        items.setdefault(exclusion.reason, []).append(exclusion.item)
    lines = [f"{first_few(names, 10)}: {reason}" for reason, names in items.items()]
    rest = [name for names in list(items.values())[_MOST_REASONS:] for name in names]
    return lines[:_MOST_REASONS] + [f"{first_few(rest)}: for other reasons."] * bool(rest)


def warn_before_work(rows: Collection[SlideRecord]) -> None:
    """Name the slides that will be left out or are in doubt, while it is cheap to stop."""
    for line in by_reason(Exclusion(row.slide_id, row.reason) for row in rows if row.reason):
        _log.warning("Leaving out %s", line)
    waiting = [row for row in rows if row.status == "waiting"]
    if nominal := [row.slide_id for row in waiting if row.mpp_source == "objective"]:
        _log.info("%s: no measured scale, so the objective's power gives it.", first_few(nominal))
    if coarse := [
        row.slide_id
        for row in waiting
        if row.mpp and row.patch_mpp and row.mpp > _NOTABLY_COARSER * row.patch_mpp
    ]:
        _log.warning(
            "%s: scanned more coarsely than the patches' scale, so they are enlarged and blurred.",
            first_few(coarse),
        )


def warn_of_copies(fingerprints: Mapping[str, str | None], new: set[str]) -> None:
    """Name new slides that are in the folder under another ID too, as after a renaming."""
    ids: dict[str | None, list[str]] = {}
    for slide_id, fingerprint in fingerprints.items():
        ids.setdefault(fingerprint, []).append(slide_id)
    copies = [same for key, same in ids.items() if key and len(same) > 1 and new.intersection(same)]
    if copies:
        _log.warning(
            "One slide is here under several names, and would count more than once: %s. Keep one "
            "of each, among both the slides and the feature files.",
            first_few(f"({first_few(same)})" for same in copies),
        )


def warn_of_lost_patches(rows: Iterable[SlideRecord]) -> None:
    damaged = [row for row in rows if row.status == "done" and row.lost_patches]
    if damaged:
        counts = first_few(f"{row.slide_id} ({row.lost_patches:,})" for row in damaged)
        _log.warning("Patches on damaged tiles were left out of %s.", counts)
