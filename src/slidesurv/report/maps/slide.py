"""One slide's files: its figures, its top patches and its GeoJSON."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import simplejpeg

from slidesurv import files
from slidesurv.attribution.clusters import Clusters
from slidesurv.attribution.cutting import cut_patch
from slidesurv.attribution.exports import write_geojson
from slidesurv.attribution.result import Attribution, SlidePatches
from slidesurv.report.maps.canvas import Canvas
from slidesurv.report.maps.figures import SlideMaps
from slidesurv.report.maps.sheet import as_png
from slidesurv.slides.opening import open_slide
from slidesurv.stats.arrays import Floats, Indices

PICTURES = "maps"
_TOP_PX, _EXAMPLE_PX = 512, 224


@dataclass(frozen=True, eq=False)
class SlideOrder:
    """A slide whose patches can be placed, and all that is known of its patient."""

    patient: Attribution
    slide: SlidePatches
    clusters: Clusters
    top: Mapping[str, Indices]
    headline: str
    warning: str
    sampled: bool
    image: Path | None
    #: Where QuPath's pixels begin, if the slide is not there to tell.
    bounds_xy: tuple[float, float]


def top_patches(contribution: Floats, count: int) -> dict[str, Indices]:
    """Up to ``count`` that raise the risk and that lower it, the strongest first."""
    signed = {"raises": contribution, "lowers": -contribution}
    return {
        way: np.argsort(-values, kind="stable")[: min(count, int((values > 0).sum()))]
        for way, values in signed.items()
    }


def slide_values(
    patient: Attribution, slide: SlidePatches, clusters: Clusters
) -> dict[str, Floats]:
    values = {name: column[slide.rows] for name, column in patient.columns().items()}
    return values | {"cluster": clusters.labels.astype(np.float64) + 1}


def write_slide_files(order: SlideOrder, out: Path) -> None:
    slide, boxes = order.slide, order.slide.boxes
    assert boxes is not None
    values = slide_values(order.patient, slide, order.clusters)
    cut, bounds_xy = {}, order.bounds_xy
    with open_slide(order.image) if order.image else nullcontext() as image:
        canvas = Canvas.of(boxes, np.abs(values["contribution"]), image)
        if image:
            bounds_xy = image.bounds[:2]
            sizes = {patch: _EXAMPLE_PX for each in order.clusters.examples for patch in each}
            sizes |= {patch: _TOP_PX for each in order.top.values() for patch in each}
            cut = {patch: cut_patch(image, boxes[patch], size) for patch, size in sizes.items()}
    if slide.unit == "level0_px":
        write_geojson(out / f"{slide.slide_id}.geojson", boxes - np.tile(bounds_xy, 2), values)

    folder = out / PICTURES / slide.slide_id
    for way, patches in order.top.items() if cut else ():
        for rank, patch in enumerate(patches, 1):
            content = simplejpeg.encode_jpeg(cut[patch], quality=95)
            files.write_bytes(folder / f"{way}-{rank}.jpg", content)
    name = "in samples of 1,000 patches" if order.sampled else "attention"
    maps = SlideMaps(
        order.patient,
        slide,
        order.headline,
        order.warning,
        name,
        canvas,
        order.clusters,
        order.top,
        cut,
    )
    for figure, draw in maps.figures().items():
        files.write_bytes(folder / f"{figure}.png", as_png(draw))
