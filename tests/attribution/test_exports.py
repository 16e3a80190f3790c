import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from slidesurv.attribution import exports
from slidesurv.attribution.result import SlidePatches
from slidesurv.files import unquote_formula


@given(st.text(st.sampled_from("%s,\"'=é \n-7"), min_size=1))
def test_any_id_stays_text_and_comes_back(name):
    table = io.StringIO(newline="")
    placed = SlidePatches(name, slice(2), np.array([[3.0, 4], [5, 6]]), (7, 8), "level0_px", None)
    unplaced = SlidePatches("b", slice(1), None, None, "level0_px", None)
    exports.write_rows(table, name, placed, {"contribution": np.array([0.5, -1e-9])})
    exports.write_rows(table, name, unplaced, {"contribution": np.array([2.0])})
    table.seek(0)
    rows = list(csv.reader(table))
    assert not rows[1][0].startswith(("=", "-"))
    assert [[unquote_formula(cell) for cell in row] for row in rows] == [
        ["slide_id", "x", "y", "contribution", "width", "height", "xy_unit", "patient_id"],
        [name, "3", "4", "0.5", "7", "8", "level0_px", name],
        [name, "5", "6", "-1e-09", "7", "8", "level0_px", name],
        ["b", "", "", "2", "", "", "", name],
    ]


@pytest.mark.parametrize("count", [1, 4, 9])
def test_geojson_is_closed_tiles_with_measurements(tmp_path, monkeypatch, count):
    monkeypatch.setattr(exports, "_ROWS_AT_ONCE", 4)
    boxes = np.array([999_000.25, 20, 999_010.25, 50]) + np.arange(count)[:, None]
    values = {"contribution": np.geomspace(-1e-12, -1e6, count), "attention": np.ones(count)}
    exports.write_geojson(tmp_path / "a.geojson", boxes, values)
    content = json.loads((tmp_path / "a.geojson").read_text())
    assert content["type"] == "FeatureCollection"
    for feature, (x0, y0, x1, y1) in zip(content["features"], boxes, strict=True):
        ring = [[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]]
        assert feature["geometry"] == {"type": "Polygon", "coordinates": [ring]}
        assert feature["properties"]["objectType"] == "tile"
    found = [each["properties"]["measurements"]["contribution"] for each in content["features"]]
    assert_allclose(found, values["contribution"], rtol=1e-8)
