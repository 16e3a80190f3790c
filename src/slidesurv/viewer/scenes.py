"""What can be shown of each slide: its image, the places of its patches, and what is missing."""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from slidesurv.attribution.patient import place_patches
from slidesurv.attribution.result import SlidePatches
from slidesurv.errors import InputError
from slidesurv.features.bags import describe_bag
from slidesurv.slides.opening import open_slide
from slidesurv.slides.scale import choose_scale
from slidesurv.stats.arrays import Floats
from slidesurv.viewer.cancelling import require_listener
from slidesurv.viewer.identity import feature_place, same_features, same_image, stamp
from slidesurv.viewer.server import NotFoundError
from slidesurv.viewer.study import StudySlide, ViewedStudy
from slidesurv.viewer.tiles import Tiles

_OPEN_SLIDES = 8
_USUAL_PATCH_PX = 256.0


@dataclass(frozen=True, eq=False)
class Scene:
    """Lengths are in level-0 pixels or, where there is no image, in the feature file's unit."""

    tiles: Tiles | None
    #: None unless it is known where the patches lie. Their size is then known too.
    patches: SlidePatches | None
    #: Micrometres per unit, across.
    mpp: float | None
    notes: tuple[str, ...]

    def describe(self) -> dict[str, Any]:
        image = patches = None
        if self.tiles:
            x, y, width, height = self.tiles.slide.bounds
            image = {"box": [x, y, x + width, y + height], "coarsest": self.tiles.coarsest}
            image["slow"] = self.tiles.slow
        if self.patches:
            corners, size = self.places()
            patches = {"box": [*corners.min(0), *(corners.max(0) + size)], "size": size}
        return {"image": image, "patches": patches, "mpp": self.mpp, "notes": self.notes}

    def places(self) -> tuple[Floats, tuple[float, float]]:
        """The patches' top-left corners ``[n, 2]``, and their width and height."""
        if not self.patches or self.patches.xy is None or not self.patches.patch_size:
            raise NotFoundError
        return self.patches.xy, self.patches.patch_size

    def image(self) -> Tiles:
        if self.tiles is None:
            raise InputError(*self.notes)
        return self.tiles


class Scenes:
    """The study's slides by number. A file that changes meanwhile is judged afresh."""

    def __init__(self, study: ViewedStudy, elsewhere: Mapping[str, Sequence[Path]]) -> None:
        self._study, self._elsewhere = study, elsewhere
        self._lock = threading.Lock()
        self._kept = lru_cache(_OPEN_SLIDES)(partial(_open, study.folder, weakref.WeakSet()))

    def __getitem__(self, number: int) -> Scene:
        slide = self._study.slides[number]
        recorded = [slide.image] if slide.image else []
        images = (*self._elsewhere.get(slide.slide_id, ()), *recorded)
        stamps = tuple(map(stamp, (*images, feature_place(slide, self._study.folder))))
        with self._lock:
            require_listener()
            return self._kept(slide, images, stamps)

    def close(self) -> None:
        self._kept.cache_clear()


def _open(
    study: Path,
    others: weakref.WeakSet[Tiles],
    slide: StudySlide,
    images: Sequence[Path],
    stamps: object,
) -> Scene:
    for other in others:
        other.forget()
    notes: list[str] = []
    features, tiles, stated = None, None, dict[str, Any]()
    with suppress(InputError):  # The patient's maps say what is wrong with it.
        features = same_features(slide, study)
        stated = dict(describe_bag(features).attributes)
    wanted = slide.image_fingerprint
    try:
        distinct = list({path.resolve(): path for path in images}.values())
        tiles = Tiles(open_slide(same_image(slide.slide_id, distinct, wanted)))
        others.add(tiles)
    except InputError as error:
        notes.append(str(error))

    scene = _placed(slide.slide_id, features, tiles)
    if tiles and wanted is None:
        if misfit := _misfit(scene, stated):
            notes.append(f"{tiles.slide.path} is not shown, since {misfit}.")
            scene = _placed(slide.slide_id, features, None)
        else:
            notes.append(
                f"{tiles.slide.path} was matched by name alone: nothing records which scan the "
                "features came from."
            )
    return replace(scene, notes=(*notes, *scene.notes))


def _placed(slide_id: str, features: Path | None, tiles: Tiles | None) -> Scene:
    mpp = None
    with suppress(InputError):
        mpp = choose_scale(slide_id, tiles.slide.recorded_scale).mpp_x if tiles else None
    if features is None:
        return Scene(tiles, None, mpp, ())
    [patches] = place_patches({slide_id: features}, {slide_id: mpp} if mpp else {})
    if patches.xy is None:
        return Scene(tiles, None, mpp, (f"{features} has no coordinates, so there is no map.",))
    notes = []
    if patches.patch_size is None:
        side = describe_bag(features).definition.patch_px or _USUAL_PATCH_PX
        patches = replace(patches, patch_size=(side, side))
        notes.append(f"The size of a patch is not recorded, so each is drawn {side:g} wide.")
    width, height = patches.patch_size or (1, 1)
    # Where pixels are oblong, the recorded scale is that of a square of the same area.
    mpp = patches.mpp and patches.mpp * math.sqrt(height / width)
    return Scene(tiles, patches, mpp, tuple(notes))


def _misfit(scene: Scene, stated: Mapping[str, Any]) -> str | None:
    """Why another toolkit's patches cannot be laid on this image, if that can be told."""
    size = scene.image().slide.level0_size
    recorded = stated.get("level0_width", size[0]), stated.get("level0_height", size[1])
    if recorded != size:
        return f"the features came from a slide of {recorded[0]} × {recorded[1]} pixels"
    if scene.patches is None:
        return None
    if scene.patches.unit == "um":
        return "it records no scale, and the patches' places are in micrometres"
    corners, patch_size = scene.places()
    if (corners > size).any() or (corners < -np.array(patch_size)).any():
        return "some patches lie beyond its edge, so the features came from another scan"
    return None
