"""One patient's risk, patch by patch, with where each patch lies."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from slidesurv.attribution.parts import Parts, Splitter, averaged, sampled_attention
from slidesurv.errors import InputError
from slidesurv.features.bags import describe_bag, read_positions
from slidesurv.features.definition import differences
from slidesurv.features.toolkits import CoordUnit
from slidesurv.stats.arrays import Floats
from slidesurv.training.bank import Bank, open_bank
from slidesurv.training.model_file import SurvivalModel
from slidesurv.training.sampling import scored_rows

_LINEARISED = (
    "This model ends in ReLU layers. Patch risks come from the linear piece of those layers on "
    "which this patient lies, so they sum to the risk but compare only within the patient."
)
#: What a reader of each model's maps has to know.
HOW_SPLIT = {
    "mhattnsurv": "The risk is exactly the sum over heads and patches of attention × patch risk.",
    "avgpool": "AvgPool has no attention: its risk is exactly the mean of the patch risks.",
    "abmil": _LINEARISED,
    "deepattnmisl": f"{_LINEARISED} A cluster's attention is shared among its patches.",
    "patchgcn": f"{_LINEARISED} A patch's values also reflect patches up to three steps away.",
}


@dataclass(frozen=True, eq=False)
class SlidePatches:
    slide_id: str
    #: Its patches, along the last axis of the patient's arrays.
    rows: slice
    #: ``[n, 2]`` top-left corners, or None for a feature file without coordinates.
    xy: Floats | None
    #: A patch's width and height, or None where nothing tells.
    patch_size: tuple[float, float] | None
    #: Of both. It is "um" only for a STAMP file whose slide's scale is unknown.
    unit: CoordUnit
    #: Micrometres per unit.
    mpp: float | None


@dataclass(frozen=True, eq=False)
class Attribution:
    """Patches are in the order of the slides and, within a slide, of its feature file."""

    method: str
    slides: tuple[SlidePatches, ...]
    #: ``[heads, patches]``. Each head's mean over all of the patient's patches is 1.
    attention: Floats
    #: ``[heads, patches]``: log hazard ratios against the average training patient.
    patch_risk: Floats
    #: ``[heads, patches]``: exact attention times patch risk.
    weighted_risk: Floats

    @property
    def contribution(self) -> Floats:
        """``[patches]``, summing to ``image_risk``."""
        return self.weighted_risk.sum(0) / self.weighted_risk.shape[1]

    @property
    def image_risk(self) -> float:
        """The risk that ``predict`` gives, less any ``clinical_risk``."""
        return float(self.contribution.sum())

    @property
    def has_attention(self) -> bool:
        return self.method != "avgpool"

    @property
    def overall(self) -> tuple[Floats, Floats, Floats]:
        """Attention, patch risk and weighted risk ``[patches]`` of all heads together."""
        attention = self.attention.mean(0)
        # Where no head attends at all, the heads count alike.
        weights = self.attention + np.finfo(float).tiny
        risk = (weights / weights.mean(0) * self.patch_risk).sum(0)
        return attention, risk, self.weighted_risk.sum(0)


def attribute(
    model: SurvivalModel,
    feature_files: Mapping[str, Path],
    *,
    slide_mpp: Mapping[str, float] | None = None,
    scratch: Path | None = None,
) -> Attribution:
    """Take apart the risk of one patient, given all of their feature files by slide ID.

    ``slide_mpp`` places the patches of files that are in micrometres. The features are copied to
    ``scratch``, or to the system's temporary folder, and only a few thousand are held at a time.
    """
    with patient_bank(model, feature_files, scratch) as bank:
        return attribute_bank(model, bank, feature_files, slide_mpp or {})


@contextmanager
def patient_bank(
    model: SurvivalModel, feature_files: Mapping[str, Path], scratch: Path | None
) -> Iterator[Bank]:
    bags = {slide_id: describe_bag(path) for slide_id, path in feature_files.items()}
    if unlike := [
        f"{feature_files[slide_id]}: these features are not the model's: {'; '.join(found)}."
        for slide_id, info in bags.items()
        if (found := differences(info.definition, model.card.features))
    ]:
        raise InputError(*unlike)
    graphs = model.method.hops > 0
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        open_bank(
            Path(folder), {"patient": list(bags)}, feature_files, bags, graphs=graphs
        ) as bank,
    ):
        yield bank


def attribute_bank(
    model: SurvivalModel,
    bank: Bank,
    feature_files: Mapping[str, Path],
    slide_mpp: Mapping[str, float],
    *,
    attention: Literal["exact", "sampled"] = "exact",
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Attribution:
    """``attribute`` on an open ``patient_bank``. Sampling changes the attention, and no sum."""
    rows = scored_rows(bank, 0, None, model.method.hops > 0, seed)
    in_file_order = np.argsort(rows)
    sampled = np.zeros(1)

    def members() -> Iterator[Parts]:
        nonlocal sampled
        for parts in Splitter(model, device).members(bank, rows):
            if attention == "sampled":
                sampled = sampled + sampled_attention(parts, seed)
            yield parts

    parts = averaged(members())
    shown = sampled / sampled.mean() if attention == "sampled" else parts.attention
    return Attribution(
        model.card.method,
        tuple(place_patches(feature_files, slide_mpp)),
        *(values[:, in_file_order] for values in (shown, parts.patch_risk, parts.weighted_risk)),
    )


def place_patches(
    feature_files: Mapping[str, Path], slide_mpp: Mapping[str, float]
) -> Iterator[SlidePatches]:
    start = 0
    for slide_id, path in feature_files.items():
        info = describe_bag(path)
        rows, start = slice(start, start + info.n_patches), start + info.n_patches
        mpp = info.slide_mpp or slide_mpp.get(slide_id)
        found = read_positions(path, slide_mpp=mpp)
        if found is None:
            yield SlidePatches(slide_id, rows, None, None, "level0_px", mpp)
            continue
        size = None
        if width := found.patch_size:
            size = float(width), float(info.attributes.get("patch_height_level0", width))
        mpp = 1.0 if found.unit == "um" else mpp
        yield SlidePatches(slide_id, rows, found.xy, size, found.unit, mpp)
