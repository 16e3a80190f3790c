"""Laying pictures out in inches. Matplotlib's own layouts leave gaps around fixed shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Polygon, Rectangle

from slidesurv.report.drawing import GREY, WIDE, drawn
from slidesurv.report.maps.scales import ColourScale, signed
from slidesurv.slides.levels import Pixels

MARGIN, GAP = 0.1, 0.1
#: The heights of a line of text, and of a colour bar with its labels.
LINE, LEGEND = 0.17, 0.5
DPI = 240
_BAR = 0.08


def as_png(draw: Callable[[Figure], None]) -> bytes:
    """OpenCV packs pictures of tissue as small as ``savefig`` does, several times faster."""
    with drawn(draw) as figure:
        figure.set_dpi(DPI)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    pixels = cv2.cvtColor(np.asarray(canvas.buffer_rgba()), cv2.COLOR_RGBA2BGR)
    return cv2.imencode(".png", pixels)[1].tobytes()


def columns(count: int, left: float = MARGIN, gap: float = GAP) -> tuple[list[float], float]:
    """The left edges and the width of equal columns that reach the right margin."""
    width = (WIDE - MARGIN - left - gap * (count - 1)) / count
    return [left + place * (width + gap) for place in range(count)], width


class Sheet:
    """A figure of the report's width. Positions are inches from its top-left corner.

    One pair of axes holds everything, since each further pair or colour bar takes 50 ms.
    """

    def __init__(self, figure: Figure, height: float) -> None:
        figure.set_layout_engine("none")
        figure.set_size_inches(WIDE, height)
        self._axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDE), ylim=(height, 0))
        self._axes.set_axis_off()

    def text(self, x: float, y: float, text: str, va: str = "top", **style: Any) -> None:
        self._axes.text(x, y, text, va=va, **style)

    def picture(self, x: float, y: float, width: float, height: float, pixels: Pixels) -> None:
        shown: np.ndarray = pixels
        if pixels.shape[1] > width * DPI + 1:
            size = max(1, round(width * DPI)), max(1, round(height * DPI))
            shown = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        extent = x, x + width, y + height, y
        self._axes.imshow(shown, extent=extent, aspect="auto", interpolation="none")
        self.box(x, y, width, height, edgecolor="#bbbbbb", linewidth=0.4)

    def box(self, x: float, y: float, width: float, height: float, **style: Any) -> None:
        box = Rectangle((x, y), width, height, facecolor="none", linewidth=0, zorder=2)
        box.set(**style)
        self._axes.add_artist(box)

    def legend(
        self,
        x: float,
        y: float,
        width: float,
        scale: ColourScale,
        title: str,
        ticks: Sequence[str] = (),
    ) -> None:
        """An arrow marks an end that saturates. A scale with ``ticks`` of its own has none."""
        left, length, top = x + 0.12 * width, 0.76 * width, y + 0.07
        colours = scale.rgb(np.linspace(scale.low, scale.high, 256))
        self.picture(left, top, length, _BAR, colours[None])
        arrows = [(left + length, _BAR, colours[-1]), (left, -_BAR, colours[0])]
        if ticks:
            arrows = []
        elif scale.low < 0:
            ticks = f"{signed(scale.low, 'g')}\nlowers", "0", f"{signed(scale.high, 'g')}\nraises"
        else:
            ticks, arrows = ("0", "1 = uniform", "≥2"), arrows[:1]
        for base, reach, colour in arrows:
            corners = [(base, top), (base + reach, top + _BAR / 2), (base, top + _BAR)]
            self._axes.add_artist(Polygon(corners, color=colour / 255, linewidth=0.5, zorder=3))
        for place, tick in zip(left + length * np.array([0, 0.5, 1]), ticks, strict=True):
            self.box(place - 0.004, top + _BAR, 0.008, 0.03, facecolor="black")
            self.text(place, top + _BAR + 0.05, tick, ha="center", size=6.5)
        self.text(x + width / 2, top + 0.25, title, ha="center", size=6.5, color=GREY)
