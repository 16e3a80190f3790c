"""Drawing a section that looks like H&E: where each kind of tissue lies, and its cells."""

from enum import IntEnum
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from slidesurv.slides.levels import Pixels

#: Micrometres per pixel of a layout.
LAYOUT_MPP = 8.0

_LAYOUT_SHAPES = ((170, 226), (198, 198), (226, 170))
_TISSUE_SHARE = 0.56
# Optical densities in red, green and blue of a unit of haematoxylin and of eosin.
_STAINS = np.array([[0.62, 0.80, 0.30], [0.07, 0.62, 0.22]])
_SUBPIXEL_BITS = 3


class Kind(IntEnum):
    """The values of a layout. ``SOLID`` is the pattern that the simulator makes prognostic."""

    GLASS = 0
    STROMA = 1
    GLANDS = 2
    LYMPHOID = 3
    FAT = 4
    SOLID = 5


def draw_layout(rng: Generator, solid_share: float) -> Pixels:
    """A map of ``Kind`` over about 2.5 mm², with that share of its tissue solid tumour."""
    shape = _LAYOUT_SHAPES[rng.integers(len(_LAYOUT_SHAPES))]
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
    depth = -((abs(x) ** 2.5 + abs(y) ** 2.5) ** 0.4) + 0.11 * _waves(rng, shape, 45)
    depth += 0.025 * _waves(rng, shape, 10) - np.maximum(abs(x), abs(y)) ** 20
    layout = np.where(depth > np.quantile(depth, 1 - _TISSUE_SHARE), Kind.STROMA, Kind.GLASS)
    n_tissue = np.count_nonzero(layout)
    others = rng.dirichlet([4, 1.5, 1.5, 5])[:3] * (1 - solid_share)
    shares = zip(
        (Kind.SOLID, Kind.GLANDS, Kind.LYMPHOID, Kind.FAT), (solid_share, *others), strict=True
    )
    for kind, share in shares:
        free = np.flatnonzero(layout == Kind.STROMA)
        field = (_waves(rng, shape, 70) + 0.15 * _waves(rng, shape, 12)).flat[free]
        layout.flat[free[np.argsort(field)[: round(share * n_tissue)]]] = kind
    return layout.astype(np.uint8)


def draw_section(rng: Generator, layout: Pixels, mpp: float) -> Pixels:
    """The RGB image of a layout at ``mpp``, with a stain and a glass colour of its own."""
    section = _Section(rng, layout, mpp)
    section.stroma()
    section.fat()
    section.glands()
    section.solid()
    section.lymphocytes()
    return section.stained()


def _waves(rng: Generator, shape: tuple[int, ...], length: float) -> NDArray[Any]:
    """Smooth noise, of a spread near 1, that changes over ``length`` pixels."""
    knots = rng.standard_normal([int(side / length) + 2 for side in shape], np.float32)
    return cv2.resize(knots, shape[::-1], interpolation=cv2.INTER_CUBIC)


class _Section:
    """A canvas of (haematoxylin, eosin) from 0 to 255. Places and sizes are in micrometres."""

    def __init__(self, rng: Generator, layout: Pixels, mpp: float) -> None:
        self._rng, self._layout, self._mpp = rng, layout, mpp
        self._size = (
            round(layout.shape[1] * LAYOUT_MPP / mpp),
            round(layout.shape[0] * LAYOUT_MPP / mpp),
        )
        self._grain = 0.7 * _waves(rng, layout.shape, 30) + rng.uniform(0, np.pi)
        outline = cv2.GaussianBlur((layout > 0).astype(np.uint8) * 255, (0, 0), 0.8)
        self._inside = cv2.threshold(cv2.resize(outline, self._size), 127, 1, cv2.THRESH_BINARY)[1]
        eosin = (62 + 12 * _waves(rng, layout.shape, 8)).clip(20, 120)
        ground = np.dstack([np.full_like(eosin, 9), eosin]).astype(np.uint8)
        self._canvas = cv2.resize(ground, self._size)

    def stroma(self) -> None:
        """Wavy collagen with clefts in it, and spindle cells, all along one grain."""
        rng = self._rng
        path = [self._scatter(15, Kind.STROMA, Kind.GLANDS, Kind.LYMPHOID)]
        for _ in range(5):
            angle = self._direction(path[-1]) + rng.normal(0, 0.3, len(path[0]))
            path.append(path[-1] + 11 * np.column_stack([np.cos(angle), np.sin(angle)]))
        fibres = self._fixed_point(np.stack(path, axis=1))
        for index, (eosin, width) in enumerate([(95, 4), (125, 3), (25, 2), (105, 2), (6, 1.5)]):
            thickness = max(1, round(width / self._mpp))
            lines = list(fibres[index::5])
            cv2.polylines(
                self._canvas, lines, False, (eosin // 8, eosin), thickness, shift=_SUBPIXEL_BITS
            )
        cells = self._scatter(38, Kind.STROMA, Kind.GLANDS)
        self._blobs(cells, 6.5, 1.7, (150, 60), angle=self._direction(cells))

    def fat(self) -> None:
        cells = self._scatter(46, Kind.FAT, jitter=0.15)
        self._blobs(cells + 20, 4, 1.8, (150, 50))
        self._blobs(cells, 24, 22, (0, 0), rim=(14, 95))

    def glands(self) -> None:
        """Rings of epithelium, their nuclei at the base, around a lumen."""
        rng = self._rng
        centres = self._scatter(88, Kind.GLANDS, jitter=0.13)
        long, short = rng.uniform(32, 46, len(centres)), rng.uniform(25, 33, len(centres))
        angle = self._direction(centres)
        self._blobs(centres, long, short, (38, 72), angle=angle, vary=0.02, rim=(4, 15))
        self._blobs(centres, long - 19, short - 18, (1, 3), angle=angle, vary=0.12)
        nuclei = _ellipses(centres, long - 6, short - 6, angle, np.ones((1, 26)))
        outwards = np.arctan2(*(nuclei - centres[:, None]).reshape(-1, 2).T[::-1])
        places = nuclei.reshape(-1, 2) + rng.normal(0, 0.9, (len(outwards), 2))
        self._blobs(places, 4.2, 2.4, (150, 50), angle=outwards)

    def solid(self) -> None:
        """Crowded sheets of large cells with vesicular, uneven nuclei and nucleoli."""
        cells = self._scatter(16, Kind.SOLID, jitter=0.22)
        self._blobs(cells, 12, 10, (48, 84), rim=(30, 58))
        radius = 5.0 * self._rng.lognormal(0, 0.2, len(cells))
        self._blobs(cells, 1.2 * radius, 0.9 * radius, (112, 45), rim=(170, 50))
        self._blobs(cells + self._rng.normal(0, 1, cells.shape), 1.4, 1.2, (200, 110))

    def lymphocytes(self) -> None:
        self._blobs(self._scatter(9.5, Kind.LYMPHOID, jitter=0.3), 3.0, 2.7, (205, 50))
        self._blobs(self._scatter(60, Kind.STROMA, Kind.GLANDS), 3.0, 2.7, (205, 50))

    def stained(self) -> Pixels:
        """Beer and Lambert's law, after chromatin's speckle and the lens's blur."""
        rng = self._rng
        width, height = self._size
        speckle = (200 + 22 * _waves(rng, (509, 509), 1.2 / self._mpp)).clip(0, 255)
        repeated = np.tile(speckle.astype(np.uint8), (height // 509 + 1, width // 509 + 1))
        gain = repeated[:height, :width] * self._inside
        amounts = cv2.multiply(self._canvas, cv2.merge([gain, gain]), scale=1 / 200)
        amounts = cv2.GaussianBlur(amounts, (3, 3), 0)
        stains = _STAINS * rng.lognormal(0, 0.1, (2, 1)) * rng.lognormal(0, 0.04, (2, 3))
        haematoxylin, eosin = cv2.split(amounts)
        glass = rng.uniform(238, 246) + rng.uniform(-1, 1, 3)
        channels = [
            cv2.LUT(
                cv2.addWeighted(haematoxylin, dark, eosin, pink, 0),
                (white * 10 ** (-np.arange(256) / 260)).astype(np.uint8),
            )
            for white, (dark, pink) in zip(glass, stains.T, strict=True)
        ]
        return np.asarray(cv2.merge(channels))

    def _scatter(self, spacing: float, *kinds: Kind, jitter: float = 0.5) -> NDArray[np.float64]:
        """Points ``[n, 2]`` of a shaken honeycomb that fall on some kinds of tissue."""
        height, width = np.array(self._layout.shape) * LAYOUT_MPP
        x, y = np.meshgrid(np.arange(0, width, spacing), np.arange(0, height, 0.87 * spacing))
        x[::2] += spacing / 2
        points = np.column_stack([x.ravel(), y.ravel()])
        points += self._rng.normal(0, jitter * spacing, points.shape)
        return self._rng.permutation(points[np.isin(self._at(self._layout, points), kinds)])

    def _direction(self, points: NDArray[np.float64]) -> NDArray[Any]:
        return self._at(self._grain, points)

    @staticmethod
    def _at(field: NDArray[Any], points: NDArray[np.float64]) -> NDArray[Any]:
        x, y = (points / LAYOUT_MPP).astype(int).clip(0, np.array(field.shape[::-1]) - 1).T
        return field[y, x]

    def _fixed_point(self, points: NDArray[np.float64]) -> NDArray[np.int32]:
        return (points / self._mpp * 2**_SUBPIXEL_BITS).astype(np.int32)

    def _blobs(
        self,
        centres: NDArray[np.float64],
        long: Any,
        short: Any,
        stain: tuple[int, int],
        *,
        angle: Any = None,
        vary: float = 0.07,
        rim: tuple[int, int] | None = None,
    ) -> None:
        """Uneven ellipses with half-axes ``long`` and ``short``, each of its own shade."""
        rng, count = self._rng, len(centres)
        angle = rng.uniform(0, np.pi, count) if angle is None else angle
        corners = 16 if np.max(long, initial=0) > 12 else 9
        bumps = rng.normal(1, vary, (count, 1)) + rng.normal(0, vary, (count, corners))
        outlines = self._fixed_point(_ellipses(centres, long, short, angle, bumps))
        shades = (rng.normal(1, 0.14, (count, 1)) * stain).tolist()
        thickness = 2 if corners == 16 else 1
        for outline, shade in zip(outlines, shades, strict=True):
            cv2.fillConvexPoly(self._canvas, outline, shade, cv2.LINE_8, _SUBPIXEL_BITS)
            if rim:
                cv2.polylines(
                    self._canvas, [outline], True, rim, thickness, cv2.LINE_8, _SUBPIXEL_BITS
                )


def _ellipses(
    centres: NDArray[np.float64], long: Any, short: Any, angle: Any, bumps: NDArray[np.float64]
) -> NDArray[np.float64]:
    """The corners ``[n, k, 2]`` of ellipses, each pushed out by its factor in ``bumps [n, k]``."""
    turn = np.linspace(0, 2 * np.pi, bumps.shape[1], endpoint=False)
    flat = np.multiply.outer(long, np.cos(turn)) + 1j * np.multiply.outer(short, np.sin(turn))
    corners = flat * bumps * np.exp(1j * angle)[:, None]
    return centres[:, None] + np.stack([corners.real, corners.imag], axis=2)
