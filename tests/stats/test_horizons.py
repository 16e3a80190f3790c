import numpy as np
import pytest

from slidesurv.stats.horizons import choose_horizons, horizon_of

EVENTS = np.ones(50)


@pytest.mark.parametrize(("unit", "year"), [("days", 365.25), ("months", 12), ("years", 1)])
def test_years_are_in_the_tables_unit(unit, year):
    horizons = choose_horizons(np.linspace(0.1, 8, 50) * year, EVENTS, unit)
    assert [(h.time, h.column) for h in horizons] == [
        (count * year, f"survival_{count}y") for count in range(1, 6)
    ]


def test_short_follow_up_adds_months():
    horizons = choose_horizons(np.linspace(5, 330, 50), EVENTS, "days")
    assert [h.label for h in horizons[:4]] == ["3 months", "6 months", "9 months", "1 year"]


@pytest.mark.parametrize("scale", [1e-5, 1, 1e9])
def test_an_unknown_unit_is_never_called_a_year(scale):
    horizons = choose_horizons(np.linspace(0, 4, 50) * scale, EVENTS, None)
    assert [h.time for h in horizons] == pytest.approx(np.array([1, 2, 3]) * scale)
    assert all(h.label.startswith("time ") and horizon_of(h.column, None) == h for h in horizons)


def test_only_our_columns_name_a_horizon():
    assert horizon_of("survival_3y", "months").time == 36
    assert horizon_of("survival_3y", None) is horizon_of("survival_days", "days") is None
