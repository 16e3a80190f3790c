"""Laying pictures out in inches. Matplotlib's own layouts leave gaps around fixed shapes."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from slidesurv.report.drawing import GREY, WIDE
from slidesurv.report.maps.scales import ColourScale
from slidesurv.report.wording import number
from slidesurv.slides.levels import Pixels

MARGIN, GAP = 0.1, 0.1
#: The heights of a line of text, and of a colour bar with its labels.
LINE, LEGEND = 0.17, 0.55


def columns(count: int, left: float = MARGIN, gap: float = GAP) -> tuple[list[float], float]:
    """The left edges and the width of equal columns that reach the right margin."""
    width = (WIDE - MARGIN - left - gap * (count - 1)) / count
    return [left + place * (width + gap) for place in range(count)], width


class Sheet:
    """A figure of the report's width. Positions are inches from its top-left corner."""

    def __init__(self, figure: Figure, height: float) -> None:
        figure.set_layout_engine("none")
        figure.set_size_inches(WIDE, height)
        self._figure, self._height = figure, height
        #: One pair of axes holds everything, since each further pair takes 20 ms to draw.
        self.axes = self._axes(0, 0, WIDE, height)
        self.axes.set(xlim=(0, WIDE), ylim=(height, 0), autoscale_on=False)
        self.axes.set_axis_off()

    def text(self, x: float, y: float, text: str, va: str = "top", **style: Any) -> None:
        self.axes.text(x, y, text, va=va, **style)

    def picture(self, x: float, y: float, width: float, height: float, pixels: Pixels) -> None:
        extent = x, x + width, y + height, y
        self.axes.imshow(pixels, extent=extent, aspect="auto", interpolation="none")
        self.box(x, y, width, height, edgecolor="#bbbbbb", linewidth=0.4)

    def box(self, x: float, y: float, width: float, height: float, **style: Any) -> None:
        box = Rectangle((x, y), width, height, facecolor="none", linewidth=0, zorder=2)
        box.set(**style)
        self.axes.add_artist(box)

    def legend(
        self,
        x: float,
        y: float,
        width: float,
        scale: ColourScale,
        title: str,
        ticks: Sequence[str] = (),
    ) -> None:
        """A scale with ``ticks`` of its own has no values beyond its ends."""
        signed = scale.low < 0
        bar = self._figure.colorbar(
            ScalarMappable(Normalize(scale.low, scale.high), scale.colours),
            self._axes(x + 0.08 * width, y + 0.07, 0.84 * width, 0.08),
            orientation="horizontal",
            extend="neither" if ticks else "both" if signed else "max",
        )
        low, high = number(scale.low, "g"), number(scale.high, "+g")
        labels = (
            [f"{low}\nlowers", "0", f"{high}\nraises"] if signed else ["0", "1 = uniform", "≥2"]
        )
        bar.set_ticks([scale.low, (scale.low + scale.high) / 2, scale.high], labels=ticks or labels)
        bar.ax.tick_params(labelsize=6.5, length=2, pad=1)
        bar.ax.spines["outline"].set_linewidth(0.4)
        self.text(x + width / 2, y + 0.41, title, ha="center", size=6.5, color=GREY)

    def _axes(self, x: float, y: float, width: float, height: float) -> Axes:
        whole = self._height
        return self._figure.add_axes(
            (x / WIDE, 1 - (y + height) / whole, width / WIDE, height / whole)
        )
