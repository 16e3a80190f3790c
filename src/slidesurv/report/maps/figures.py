"""The paper's Figure 4 for one slide, as four figures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from slidesurv.attribution.clusters import EXAMPLES, Clusters
from slidesurv.attribution.result import Attribution, SlidePatches
from slidesurv.report.drawing import GREY, RED, WIDE, label
from slidesurv.report.maps.canvas import Canvas
from slidesurv.report.maps.scales import ATTENTION, ColourScale, risk_scale, signed
from slidesurv.report.maps.sheet import DPI, GAP, LEGEND, LINE, MARGIN, Sheet, columns
from slidesurv.slides.levels import Pixels
from slidesurv.stats.arrays import Floats, Indices

#: Of more heads than these, the figures show those that move the risk most.
_HEADS_IN_GRID, _HEADS_IN_ROWS = 32, 8
_TOP_SHOWN = 8
_HEADER = 0.5
#: Okabe and Ito's colours, with grey for black.
_CLUSTER_COLOURS = (
    "#D55E00",
    "#E69F00",
    "#F0E442",
    "#CC79A7",
    "#555555",
    "#009E73",
    "#56B4E9",
    "#0072B2",
)
_HALO = [withStroke(linewidth=1.4, foreground="white")]
_RISK, _WEIGHTED = "log hazard ratio", "attention × risk"


@dataclass(frozen=True, eq=False)
class SlideMaps:
    """What one slide's figures show. Colour scales cover all of the patient's slides."""

    patient: Attribution
    slide: SlidePatches
    #: The patient's risk, in words.
    headline: str
    #: Why the maps may mislead, if there is a reason.
    warning: str
    attention_name: str
    canvas: Canvas
    clusters: Clusters
    #: The patches that raise risk most and that lower it most, under "raises" and "lowers".
    top: Mapping[str, Indices]
    #: Pixels of those and of the clusters' examples. Empty without the slide.
    cut: Mapping[int, Pixels]

    def figures(self) -> dict[str, Callable[[Figure], None]]:
        drawings = {"overview": _overview, "clusters": _clusters}
        if len(self.patient.attention) > 1:
            drawings["attention"] = _attention
        if self.patient.has_attention:
            drawings["risk"] = _risk
        return {name: partial(draw, maps=self) for name, draw in drawings.items()}

    def painted(self, canvas: Canvas, values: Floats, scale: ColourScale) -> Pixels:
        return canvas.painted(scale.rgb(values[self.slide.rows]))

    def panel(self, width: float, tallest: float) -> tuple[Canvas, float, float]:
        """A map that fits a column, with its width and height."""
        rows, across = self.canvas.owner.shape
        height = min(width * rows / across, tallest)
        width = height * across / rows
        # Patches smaller than a pixel are averaged after painting, so that none is dropped.
        patches_across = across * self.canvas.downsample / min(self.slide.patch_size or (1,))
        return self.canvas.reduced(round(max(width * DPI, patches_across + 1))), width, height

    def heads(self, most: int) -> list[int]:
        shares = np.abs(self.patient.weighted_risk.mean(1))
        return sorted(np.argsort(-shares, kind="stable")[:most].tolist())


def _start(figure: Figure, maps: SlideMaps, height: float) -> Sheet:
    sheet = Sheet(figure, _HEADER + height + MARGIN)
    sheet.text(
        MARGIN,
        0.07,
        label(maps.slide.slide_id, 48 if maps.warning else 68),
        size=9.5,
        weight="bold",
    )
    sheet.text(WIDE - MARGIN, 0.09, maps.warning, ha="right", size=7.5, color=RED)
    sheet.text(MARGIN, 0.26, maps.headline, size=7.5, color=GREY)
    return sheet


def _overview(figure: Figure, maps: SlideMaps) -> None:
    attention, contribution = maps.patient.attention.mean(0), maps.patient.contribution
    scale = risk_scale(contribution)
    panels: list[tuple[str, Floats, ColourScale, str]] = [
        ("Contribution to risk", contribution, scale, "per patch")
    ]
    if maps.patient.has_attention:
        title = "Attention" + (", mean of heads" if len(maps.patient.attention) > 1 else "")
        panels.insert(0, (title, attention, ATTENTION, maps.attention_name))
    lefts, column = columns(len(panels) + bool(maps.cut))
    canvas, width, height = maps.panel(column, 3.4)
    places, side = columns(_TOP_SHOWN, gap=0.05)
    strips = {way: patches[:_TOP_SHOWN] for way, patches in maps.top.items() if maps.cut}
    heights = [LINE + GAP + (side + LINE if len(patches) else 0) for patches in strips.values()]
    sheet = _start(figure, maps, LINE + height + LEGEND + (sum(heights) or LINE))
    y, inset = _HEADER + LINE, (column - width) / 2
    for left, (title, values, colours, unit) in zip(lefts[-len(panels) :], panels, strict=True):
        sheet.text(left + column / 2, _HEADER, title, ha="center")
        sheet.picture(left + inset, y, width, height, maps.painted(canvas, values, colours))
        sheet.legend(left + max(0, column - 2.4) / 2, y + height, min(column, 2.4), colours, unit)
    if canvas.image is not None:
        sheet.text(lefts[0] + column / 2, _HEADER, "Slide", ha="center")
        sheet.picture(lefts[0] + inset, y, width, height, canvas.image)
    inch = width / canvas.owner.shape[1] / canvas.downsample
    if maps.slide.mpp:
        below = height + (0.1 if maps.cut else LEGEND + 0.02)
        _scale_bar(sheet, lefts[0] + inset + 0.05, y + below, width, 1000 * inch / maps.slide.mpp)
    _mark(sheet, maps, strips, np.array([lefts[0] + inset, y]), inch)

    y += height + LEGEND
    for (way, patches), strip in zip(strips.items(), heights, strict=True):
        sheet.text(MARGIN, y + GAP, _strip_title(maps, way, len(patches)))
        for rank, (left, patch) in enumerate(zip(places, patches, strict=False), 1):
            top, value = y + GAP + LINE, contribution[maps.slide.rows][patch]
            sheet.picture(left, top, side, side, maps.cut[patch])
            colour = scale.rgb(np.array(value)) / 255
            sheet.box(left, top + side, side, 0.04, facecolor=colour)
            caption = f"{way[0].upper()}{rank}   {signed(value, '#.2g')}"
            sheet.text(left + side / 2, top + side + 0.07, caption, ha="center", size=6.5)
        y += strip


def _strip_title(maps: SlideMaps, way: str, count: int) -> str:
    if not count:
        return f"No patch {way} risk"
    size, mpp = maps.slide.patch_size, maps.slide.mpp
    across = f" ({size[0] * mpp:.0f} µm wide)" if size and mpp else ""
    return f"Patches that {way[:-1]} risk most{across}"


def _mark(
    sheet: Sheet, maps: SlideMaps, strips: Mapping[str, Indices], corner: Floats, inch: float
) -> None:
    """Outline the top patches on the slide, and name each whose name has room."""
    assert maps.slide.xy is not None
    size = np.array(maps.slide.patch_size) * inch
    drawn = np.maximum(size, 0.04)
    named: list[Floats] = []
    for way, patches in strips.items():
        colour = "#b40426" if way == "raises" else "#2238b8"
        for rank, patch in enumerate(patches, 1):
            middle = corner + (maps.slide.xy[patch] - maps.canvas.origin) * inch + size / 2
            shrunk = drawn - 0.015
            sheet.box(
                *(middle - shrunk / 2), *shrunk, edgecolor=colour, linewidth=0.7, path_effects=_HALO
            )
            place = middle if size[0] > 0.17 else middle - (0, drawn[1] / 2 + 0.05)
            if all((abs(place - other) > (0.14, 0.085)).any() for other in named):
                named.append(place)
                name, (x, y) = f"{way[0].upper()}{rank}", place
                sheet.text(
                    x, y, name, "center", ha="center", size=6, color=colour, path_effects=_HALO
                )


def _scale_bar(sheet: Sheet, x: float, y: float, room: float, inch_per_mm: float) -> None:
    most = 0.35 * room / inch_per_mm
    decade = 10 ** np.floor(np.log10(most))
    mm = max(step * decade for step in (1, 2, 5) if step * decade <= most * 1.001)
    sheet.box(x, y, mm * inch_per_mm, 0.025, facecolor="black")
    text = f"{mm:g} mm" if mm >= 1 else f"{1000 * mm:g} µm"
    sheet.text(x, y + 0.06, text, size=6.5)


def _clusters(figure: Figure, maps: SlideMaps) -> None:
    labels, examples = maps.clusters.labels, maps.clusters.examples
    side = 0.52 if maps.cut else 0.3
    row = side + 0.04
    right = WIDE - MARGIN - (EXAMPLES * row - 0.04 if maps.cut else 0)
    canvas, width, height = maps.panel(right - 1.2 - MARGIN, 8 * 0.56)
    sheet = _start(figure, maps, LINE + max(height, len(examples) * row))
    y, key = _HEADER + LINE, right - 1.1 if maps.cut else MARGIN + width + GAP
    colours = to_rgba_array(_CLUSTER_COLOURS)[:, :3]
    sheet.text(MARGIN, _HEADER, "K-means clusters of this slide's patches")
    picture = canvas.painted((255 * colours).astype(np.uint8)[labels])
    sheet.picture(MARGIN, y, width, height, picture)
    if maps.cut:
        sheet.text(right, _HEADER, "Patches nearest to each centre")
    contribution = maps.patient.contribution[maps.slide.rows]
    for cluster, patches in enumerate(examples):
        top, inside = y + cluster * row, labels == cluster
        sheet.box(key, top, 0.1, side, facecolor=colours[cluster])
        share = f"{inside.mean():.0%}" if inside.mean() >= 0.01 else "<1%"
        text = f"C{cluster + 1}: {share}\nadds {signed(contribution[inside].sum())}"
        sheet.text(key + 0.16, top + side / 2, text, va="center", size=7.5)
        for place, patch in enumerate(patches if maps.cut else ()):
            sheet.picture(right + place * row, top, side, side, maps.cut[patch])


def _attention(figure: Figure, maps: SlideMaps) -> None:
    attention = maps.patient.attention
    panels = {f"Head {head + 1}": attention[head] for head in maps.heads(_HEADS_IN_GRID)}
    rows, across = maps.canvas.owner.shape
    lefts, column = columns(min(len(panels), 4 if len(panels) > 6 or rows > across else 3))
    canvas, width, height = maps.panel(column, 2.6)
    row = LINE + height + GAP
    bottom = _HEADER + row * -(-len(panels) // len(lefts)) - GAP
    sheet = _start(figure, maps, bottom - _HEADER + LEGEND)
    for place, (title, values) in enumerate(panels.items()):
        line, slot = divmod(place, len(lefts))
        x, y = lefts[slot] + (column - width) / 2, _HEADER + line * row
        sheet.text(x, y, title)
        sheet.picture(x, y + LINE, width, height, maps.painted(canvas, values, ATTENTION))
    sheet.legend(WIDE / 2 - 1.2, bottom, 2.4, ATTENTION, maps.attention_name)


def _risk(figure: Figure, maps: SlideMaps) -> None:
    patient = maps.patient
    by_head = patient.attention, patient.patch_risk, patient.weighted_risk
    groups = [({"All heads" if len(by_head[0]) > 1 else "Model": patient.overall}, patient.overall)]
    if len(by_head[0]) > 1:
        heads = {
            f"Head {head + 1}": (by_head[0][head], by_head[1][head], by_head[2][head])
            for head in maps.heads(_HEADS_IN_ROWS)
        }
        groups.append((heads, by_head))
    lefts, column = columns(3, left=0.95)
    canvas, width, height = maps.panel(column, 1.45)
    n_rows = sum(len(lines) for lines, _ in groups)
    sheet = _start(figure, maps, n_rows * (height + 0.05) + len(groups) * (LINE + LEGEND + GAP))
    y = _HEADER
    for lines, (_, risk, weighted) in groups:
        scales = ATTENTION, risk_scale(risk), risk_scale(weighted)
        for left, title in zip(lefts, ("Attention", "Patch risk", "Weighted risk"), strict=True):
            sheet.text(left + column / 2, y, title, ha="center")
        y += LINE
        for name, line in lines.items():
            added = line[2][maps.slide.rows].sum() / len(line[2])
            sheet.text(MARGIN, y + height / 2, f"{name}\nadds {signed(added)}", va="center")
            for left, values, scale in zip(lefts, line, scales, strict=True):
                picture = maps.painted(canvas, values, scale)
                sheet.picture(left + (column - width) / 2, y, width, height, picture)
            y += height + 0.05
        for left, scale, unit in zip(
            lefts, scales, (maps.attention_name, _RISK, _WEIGHTED), strict=True
        ):
            sheet.legend(left, y - 0.05, column, scale, unit)
        y += LEGEND + GAP
