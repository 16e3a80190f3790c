"""Feature files that pass for a slide's own, and models of their kind, made with no encoder."""

import numpy as np

import slidesurv
from slidesurv.features.bags import read_bag, write_bag
from slidesurv.features.definition import FeatureDefinition
from slidesurv.features.survey import fingerprint
from slidesurv.slides.opening import open_slide
from tests.training.simulated_bags import simulate_bags


def kind_of(width, patch_mpp=1.0):
    """No encoder can make these, so whatever works on a slide has used stored ones."""
    return FeatureDefinition(width, "absent", "ab" * 32, patch_mpp, 224, tissue="default")


def store_features(path, slide, features, xy, definition):
    with open_slide(slide) as opened:
        (width, height), bounds, mpp = (
            opened.level0_size,
            opened.bounds,
            opened.recorded_scale.mpp_x,
        )
    side = round(224 * definition.patch_mpp / mpp)
    write_bag(
        *(path, features, np.asarray(xy), definition),
        source_file=slide.name,
        source_fingerprint=fingerprint(slide),
        slide_mpp=mpp,
        mpp_source="slide",
        level0_width=width,
        level0_height=height,
        bounds_x=bounds.x,
        bounds_y=bounds.y,
        patch_size_level0=side,
        patch_height_level0=side,
        lost_patches=0,
    )
    return path


def train_on_stored(folder, width, **options):
    """Write ``model.safetensors``, trained on simulated bags of ``kind_of(width)``."""
    cohort = simulate_bags(folder / "cohort", width=width, coords=True)
    for path in cohort.features.iterdir():
        bag = read_bag(path)
        write_bag(path, bag.features, bag.coords, kind_of(width))
    options = {"steps": 12, "train_patches": 8, "workers": 1, "device": "cpu"} | options
    slidesurv.train(cohort.features, cohort.outcomes, out=folder / "model.safetensors", **options)
    return folder / "model.safetensors"
