"""What a page is made of: sections of paragraphs, tables and charts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from slidesurv.report import wording
from slidesurv.stats.estimates import Estimate
from slidesurv.validation.summary.metrics import NOT_ESTIMABLE


@dataclass(frozen=True)
class Cell:
    """What the page shows, and the unrounded columns that stand for it in the CSV."""

    text: str
    #: Smaller, under the text: an interval, and then a reason.
    detail: str = ""
    note: str = ""
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    #: The file's name in ``tables/``, without the extension.
    name: str
    title: str
    caption: str
    #: Each maps a heading to its cell. A row may lack some headings.
    rows: Sequence[Mapping[str, Cell | str | int]]
    #: Whether the page shows it only on a click.
    folded: bool = False

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.rows for heading in row))

    @property
    def footnotes(self) -> list[str]:
        """Remarks on values. The reason that there is no value stays in its cell."""
        cells = (_as_cell(content) for row in self.rows for content in row.values())
        return list(dict.fromkeys(c.note for c in cells if c.note and c.text != NOT_ESTIMABLE))

    def spans(self) -> list[list[tuple[Cell, int]]]:
        """Each row's cells and their widths: neighbours that give one reason become one cell."""
        rows = []
        for row in self.rows:
            spans: list[tuple[Cell, int]] = []
            for cell in (_as_cell(row.get(heading, "–")) for heading in self.headings):
                last, width = spans[-1] if spans else (Cell(""), 0)
                if cell.text == last.text == NOT_ESTIMABLE and cell.note == last.note:
                    spans[-1] = cell, width + 1
                else:
                    spans.append((cell, 1))
            rows.append(spans)
        return rows

    def frame(self) -> pd.DataFrame:
        parts = []
        for heading in self.headings:
            cells = [_as_cell(row.get(heading, "")).columns for row in self.rows]
            part = pd.DataFrame([dict(columns) for columns in cells], dtype=object)
            parts.append(part.add_prefix(heading))
        return pd.concat(parts, axis=1)


@dataclass(frozen=True)
class Chart:
    #: The files' name in ``figures/``, without the extension.
    name: str
    title: str
    caption: str
    #: Draws on an empty figure and sets its size. It is called with the report's style in force.
    draw: Callable[[Figure], None]
    #: Whether it takes half of the page's width.
    half: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    #: A string is a paragraph.
    blocks: Sequence[str | Table | Chart]


def estimate_cell(estimate: Estimate, form: str = ".3f", scale: float = 1.0) -> Cell:
    """A value over its 95% interval, or "not estimable" over the reason."""
    note = estimate.reason or ""
    if estimate.value is None:
        return Cell(
            NOT_ESTIMABLE, note=note, columns={"": None, " note": f"{NOT_ESTIMABLE}: {note}"}
        )
    value, low, high = (
        None if each is None else each * scale
        for each in (estimate.value, estimate.low, estimate.high)
    )
    columns: dict[str, Any] = (
        {"": value} if low is None else {"": value, " low": low, " high": high}
    )
    return Cell(
        wording.number(estimate.value * scale, form),
        wording.limits(low, high, form),
        note,
        columns | ({" note": note} if note else {}),
    )


def p_cell(p: float | None, reason: str | None) -> Cell:
    if p is None:
        return estimate_cell(Estimate(reason=reason or "no variation to test against"))
    return Cell(wording.p_value(p), columns={"": p})


def _as_cell(content: Cell | str | int) -> Cell:
    if isinstance(content, Cell):
        return content
    return Cell(content if isinstance(content, str) else f"{content:,}", columns={"": content})
