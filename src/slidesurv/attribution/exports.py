"""Patches' values as ``patches.csv``, and as GeoJSON for QuPath.

Both fill one text template per patch, which is several times faster than pandas and ``json``.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from slidesurv import files
from slidesurv.attribution.result import SlidePatches
from slidesurv.stats.arrays import Floats

_ROWS_AT_ONCE = 4096
_WHOLE = "%.10g"


def write_rows(
    table: TextIO, patient_id: str, slide: SlidePatches, values: Mapping[str, Floats]
) -> None:
    """Add a slide to an open ``patches.csv``. What its feature file does not tell stays empty."""
    if not table.tell():
        names = ["slide_id", "x", "y", *values, "width", "height", "xy_unit", "patient_id"]
        table.write(",".join(names) + "\n")
    corners = [] if slide.xy is None else list(slide.xy.T)
    cells = [
        _text(slide.slide_id),
        *[_WHOLE if corners else ""] * 2,
        *("%.12g" if name == "contribution" else "%.7g" for name in values),
        *([_WHOLE % side for side in slide.patch_size] if slide.patch_size else ["", ""]),
        slide.unit if corners else "",
        _text(patient_id),
    ]
    table.writelines(_filled(",".join(cells), "\n", [*corners, *values.values()]))
    table.write("\n")


def write_geojson(path: Path, boxes: Floats, values: Mapping[str, Floats]) -> None:
    """A tile for each of ``boxes [n, 4]``, with the values as its measurements."""
    left, top, right, bottom = boxes.round(2).T
    ring = [left, top, right, top, right, bottom, left, bottom, left, top]
    points = ",".join([f"[{_WHOLE},{_WHOLE}]"] * 5)
    measurements = ",".join(
        f"{json.dumps(name)}:%.{9 if name == 'contribution' else 5}g" for name in values
    )
    template = (
        f'{{"type":"Feature","geometry":{{"type":"Polygon","coordinates":[[{points}]]}},'
        f'"properties":{{"objectType":"tile","measurements":{{{measurements}}}}}}}'
    )
    with files.atomic_path(path) as partial, partial.open("w", encoding="ascii") as file:
        file.write('{"type":"FeatureCollection","features":[\n')
        file.writelines(_filled(template, ",\n", [*ring, *values.values()]))
        file.write("\n]}\n")


def _filled(template: str, between: str, columns: Sequence[Floats]) -> Iterator[str]:
    for start in range(0, len(columns[0]), _ROWS_AT_ONCE):
        block = np.column_stack([column[start : start + _ROWS_AT_ONCE] for column in columns])
        yield between if start else ""
        yield between.join([template] * len(block)) % tuple(block.ravel().tolist())


def _text(cell: str) -> str:
    """Users' text as a CSV cell inside a template."""
    cell = files.quote_formula(cell).replace("%", "%%")
    return '"' + cell.replace('"', '""') + '"' if set(cell) & set(',"\r\n') else cell
