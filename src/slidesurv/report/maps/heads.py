"""The study report's section on MHAttnSurv's heads, with the paper's Figure 5."""

from functools import partial
from itertools import groupby

import numpy as np
from matplotlib.figure import Figure

from slidesurv.attribution.gallery import MOST_HEADS, Column
from slidesurv.attribution.heads import Heads
from slidesurv.report.blocks import Cell, Chart, Section, Table, estimate_cell
from slidesurv.report.drawing import GREY, label
from slidesurv.report.maps.scales import ColourScale, risk_scale
from slidesurv.report.maps.sheet import LEGEND, LINE, MARGIN, Sheet, columns
from slidesurv.report.wording import number

_TITLE = "Attention heads"
_CORRELATION = ColourScale("PuOr_r", -1.0, 1.0)
_MOST_NUMBERED = 10
_GALLERY_COLUMNS = 10


def heads_section(heads: Heads) -> Section:
    text = (
        "MHAttnSurv's risk is the sum of its heads' parts. Each patient is seen here only by the "
        "model of the outer fold that held them out. That model is an ensemble, and its networks "
        f"and those of other folds, {heads.n_networks} in all, were trained apart: a head's number "
        "says which chunk of the features it pools, and not that it has learnt the same thing in "
        "each."
    )
    if heads.sampled_patches:
        text += (
            f" Of a larger bag, {heads.sampled_patches:,} patches were sampled for this section."
        )
    blocks: list[str | Table | Chart] = [text]
    if len(heads.c_index) > 1:
        blocks += [_c_indices(heads), _correlations(heads)]
    if heads.gallery:
        blocks.append(_gallery(heads))
    else:
        blocks.append(
            "There is no gallery of what the heads attend to, since the slides were not at hand. "
            "slidesurv explain maps any slide."
        )
    return Section(_TITLE, blocks)


def _c_indices(heads: Heads) -> Table:
    rows: list[dict[str, Cell | int]] = [
        {"Head": head, "C-index": estimate_cell(each)} for head, each in enumerate(heads.c_index, 1)
    ]
    caption = (
        "A head's part is summed over the networks of a fold's ensemble and scored within that "
        "fold, and the folds are averaged; with 95% intervals. Heads are trained together, so one "
        "that ranks badly alone may still help, and the best of them owes something to chance."
    )
    return Table("heads", "C-index of each head alone", caption, rows, folded=len(rows) > 8)


def _correlations(heads: Heads) -> Chart | str:
    if np.isnan(heads.attention_correlation).all() and np.isnan(heads.risk_correlation).all():
        return "The correlation between heads is not estimable: no head tells any patches apart."
    caption = (
        "Pearson's correlation between the heads of one network, over the patches of its outer "
        "fold's test patients, each patient counting alike; then the mean over the "
        f"{heads.n_networks} networks. Attention is scaled to a mean of 1 in each patient."
    )
    draw = partial(_draw_correlations, heads=heads)
    return Chart("head-correlations", "Correlation between heads", caption, draw)


def _draw_correlations(figure: Figure, heads: Heads) -> None:
    side, top, count = 2.9, 0.45, len(heads.c_index)
    sheet, cell = Sheet(figure, top + side + 0.38), side / count
    panels = {"Attention": heads.attention_correlation, "Patch risk": heads.risk_correlation}
    for left, (title, values) in zip((0.4, 3.9), panels.items(), strict=True):
        sheet.text(left, 0.05, title, size=9)
        colours = np.where(np.isnan(values)[..., None], np.uint8(255), _CORRELATION.rgb(values))
        # Enlarged here, since viewers blur a picture of few pixels.
        zoom = max(1, 512 // count)
        sheet.picture(left, top, side, side, colours.repeat(zoom, 0).repeat(zoom, 1))
        for head in range(0, count, -(-count // _MOST_NUMBERED)):
            middle, name = (head + 0.5) * cell, f"H{head + 1}"
            sheet.text(left + middle, top - 0.15, name, ha="center", size=7)
            sheet.text(left - 0.04, top + middle, name, ha="right", va="center", size=7)
        if np.isnan(values).all():
            text = "not estimable: it does not vary"
            sheet.text(left + side / 2, top + side / 2, text, ha="center", va="center")
        elif count <= _MOST_NUMBERED:
            for row, column in zip(*np.tril_indices(count, -1), strict=True):
                value = values[row, column]
                sheet.text(
                    *(left + (column + 0.5) * cell, top + (row + 0.5) * cell),
                    "–" if np.isnan(value) else number(value, ".2f"),
                    ha="center",
                    va="center",
                    size=6.5,
                    color="white" if abs(value) > 0.75 else "black",
                )
    sheet.legend(2.4, top + side + 0.03, 2.5, _CORRELATION, "", ("−1", "0", "1"))


def _gallery(heads: Heads) -> Chart:
    caption = (
        "Each column is a held-out patient, picked from low to high image risk in their fold, and "
        "each row the patch to which that head attends most. Attention is the mean over the "
        "networks of the fold's ensemble, and the number is how many times uniform it is. The bar "
        "is the head's risk for that patch. Folds are different models, so compare a row across "
        "them with care."
    )
    if len(heads.c_index) > MOST_HEADS:
        caption += f" The first {MOST_HEADS} heads are shown."
    draw = partial(_draw_gallery, gallery=heads.gallery)
    return Chart("head-gallery", "What each head attends to", caption, draw)


def _draw_gallery(figure: Figure, gallery: tuple[Column, ...]) -> None:
    lefts, side = columns(_GALLERY_COLUMNS, left=0.62, gap=0.05)
    n_heads, top, row = len(gallery[0].pixels) - 1, 0.42, side + 0.18
    sheet = Sheet(figure, top + n_heads * row + side + LEGEND + MARGIN)
    scale = risk_scale(np.array([column.favourites.patch_risk for column in gallery]))
    for line, name in enumerate([*(f"Head {head + 1}" for head in range(n_heads)), "At\nrandom"]):
        sheet.text(MARGIN, top + line * row + side / 2, name, va="center", size=7.5)
    for fold, placed in groupby(zip(lefts, gallery, strict=False), lambda pair: pair[1].fold):
        edges = [left for left, _ in placed]
        width = edges[-1] + side - edges[0]
        sheet.text(edges[0] + width / 2, 0.04, label(f"Fold {fold}", 9 * len(edges)), ha="center")
        sheet.box(edges[0], LINE + 0.02, width, 0.008, facecolor=GREY)
    for left, column in zip(lefts, gallery, strict=False):
        patient, middle = column.favourites, left + side / 2
        name = f"risk {number(patient.image_risk, '+.1f')}"
        sheet.text(middle, LINE + 0.09, name, ha="center", size=6.5)
        for line, pixels in enumerate(column.pixels):
            sheet.picture(left, top + line * row, side, side, pixels)
        for line, colour in enumerate(scale.rgb(patient.patch_risk) / 255):
            bottom = top + line * row + side
            sheet.box(left, bottom, side, 0.04, facecolor=colour)
            text = f"×{patient.attention[line]:.1f}"
            sheet.text(middle, bottom + 0.06, text, ha="center", size=5.5)
    sheet.legend(
        2.3, top + n_heads * row + side + 0.03, 2.4, scale, "patch risk (log hazard ratio)"
    )
