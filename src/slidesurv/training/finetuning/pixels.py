"""The pixels behind rows of a bank, read from the slides again, and their random changes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slidesurv.features.bags import read_positions
from slidesurv.features.definition import FeatureDefinition
from slidesurv.training.graph import Rows

#: The most that brightness, contrast and saturation change by, and hue in turns of the circle.
_JITTER = np.array([0.1, 0.1, 0.1, 0.02])
#: NTSC's luma and two chromas. Turning the chromas changes hue, and scaling them saturation.
_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


@dataclass(frozen=True)
class SlideSource:
    image: Path
    #: Its feature file, which says where each patch lies.
    features: Path
    n_patches: int
    table_mpp: float | None


@dataclass(frozen=True)
class PatientSlides:
    """One patient's slides, in the order of the bank's rows."""

    patient_id: str
    slides: tuple[SlideSource, ...]
    definition: FeatureDefinition
    #: ``--mpp``
    mpp: float | None

    @property
    def n_patches(self) -> int:
        return sum(slide.n_patches for slide in self.slides)

    def read(self, places: Rows, batch: int, threads: int) -> Iterator[NDArray[np.uint8]]:
        """The patches at these places in the bag, ``batch`` at a time, in an order of its own."""
        waiting: list[NDArray[np.uint8]] = []
        for pixels in self._blocks(places, threads):
            waiting.extend(pixels)
            while len(waiting) >= batch:
                yield np.stack(waiting[:batch])
                del waiting[:batch]
        if waiting:
            yield np.stack(waiting)

    def _blocks(self, places: Rows, threads: int) -> Iterator[NDArray[np.uint8]]:
        from slidesurv.slides.grid import lay_grid
        from slidesurv.slides.opening import open_slide
        from slidesurv.slides.patches import read_again
        from slidesurv.slides.scale import choose_scale

        patch_mpp, patch_px, start = self.definition.patch_mpp, self.definition.patch_px, 0
        assert patch_mpp
        assert patch_px
        for source in self.slides:
            own = places[(start <= places) & (places < start + source.n_patches)] - start
            start += source.n_patches
            positions = read_positions(source.features)
            assert positions
            with open_slide(source.image) as slide:
                scale = choose_scale(
                    str(source.image),
                    slide.recorded_scale,
                    mpp=self.mpp,
                    slide_mpp=source.table_mpp,
                )
                grid = lay_grid(slide, scale, patch_mpp, patch_px)
                corners = positions.xy[own].astype(np.int64)
                yield from read_again(slide, grid, corners, patch_px, threads)


def augmented(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Patches ``[n, side, side, 3]``, each flipped and turned at random, with jittered colours."""
    changed = []
    for patch in pixels:
        across, down, diagonal = rng.integers(2, size=3)
        patch = patch.flip([0] * down + [1] * across)
        changed.append(_jittered((patch.transpose(0, 1) if diagonal else patch).float(), rng))
    return torch.stack(changed)


def _jittered(patch: Tensor, rng: np.random.Generator) -> Tensor:
    brightness, contrast, saturation, hue = rng.uniform(-_JITTER, _JITTER)
    cos, sin = ((1 + saturation) * part(2 * math.pi * hue) for part in (math.cos, math.sin))
    colour = np.linalg.solve(_YIQ, np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ _YIQ)
    grey = patch.mean((0, 1)) @ patch.new_tensor(_YIQ[0])
    patch = (1 + contrast) * patch @ patch.new_tensor(colour.T) - contrast * grey
    return patch.mul_(1 + brightness).clamp_(0, 255)
