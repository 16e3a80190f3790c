from collections import Counter

import numpy as np
import torch

from slidesurv.features.bags import write_bag
from slidesurv.features.definition import FeatureDefinition
from slidesurv.slides.opening import open_slide
from slidesurv.slides.patches import plan_patches
from slidesurv.slides.scale import choose_scale
from slidesurv.training.finetuning import pixels
from slidesurv.training.finetuning.pixels import PatientSlides, SlideSource, augmented
from tests.slides.builders import mottle, write_slide


def test_places_in_a_bag_give_the_pixels_that_extraction_saw(tmp_path):
    definition, sources, seen = FeatureDefinition(1, patch_mpp=3.5, patch_px=64), [], []
    for number, table_mpp in enumerate([None, 0.62]):
        image, bag = tmp_path / f"{number}.svs", tmp_path / f"{number}.h5"
        write_slide(image, (3000, 1800), mottle(seed=number))
        with open_slide(image) as slide:
            scale = choose_scale("", slide.recorded_scale, slide_mpp=table_mpp)
            plan = plan_patches(slide, scale, patch_mpp=3.5, patch_px=64)
            blocks = list(map(plan.read, plan.blocks))
        corners = np.concatenate([block.level0_xy for block in blocks])
        seen += [patch.tobytes() for block in blocks for patch in block.pixels]
        write_bag(bag, np.zeros((len(corners), 1)), corners, definition)
        sources.append(SlideSource(image, bag, len(corners), table_mpp))
    slides = PatientSlides("p", tuple(sources), definition, None)

    for places in (np.random.default_rng(0).integers(len(seen), size=40), np.array([0])):
        batches = list(slides.read(places, 16, threads=2))
        assert [len(batch) for batch in batches[:-1]] == [16] * (len(places) // 16)
        found = Counter(patch.tobytes() for batch in batches for patch in batch)
        assert found == Counter(seen[place] for place in places)


def test_all_eight_flips_and_turns_occur_and_nothing_else(monkeypatch):
    monkeypatch.setattr(pixels, "_JITTER", np.zeros(4))
    patch = mottle((32, 32))
    changed = augmented(torch.from_numpy(np.stack([patch] * 80)), np.random.default_rng(0))
    turns = {np.rot90(each, k).tobytes() for each in (patch, patch[::-1]) for k in range(4)}
    assert {each.tobytes() for each in changed.round().byte().numpy()} == turns


def test_jitter_moves_colours_a_little_and_keeps_grey_grey():
    patch = torch.tensor([[[180, 90, 160]] * 2, [[128] * 3] * 2], dtype=torch.uint8)
    changed = augmented(patch.expand(200, -1, -1, -1), np.random.default_rng(0)).flatten(1, 2)
    chroma = changed.amax(-1) - changed.amin(-1)
    assert (chroma.amin(1) < 0.01).all()
    stained = changed[torch.arange(200), chroma.argmax(1)]
    torch.testing.assert_close(stained.mean(0), patch[0, 0].float(), atol=3, rtol=0)
    assert ((stained.std(0) > 4) & (stained.std(0) < 16)).all()
