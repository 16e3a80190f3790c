import numpy as np
import pytest

from slidesurv.errors import InputError
from tests.cohort.small_tables import cohort_of, plain

MANY = [f"p{number:02}" for number in range(40)]


def test_numbers_categories_and_missing_markers():
    table = plain(
        *"abcd",
        Age=["61", "[Not Available]", "47,5", "'--"],
        sex=["Male", "male ", "Male", "Unknown"],
        stage=["1", "3a", "2", "NA"],
        therapy=["None", "chemo", "", "not reported"],
    )
    found = cohort_of(table, covariates="age,sex,stage,therapy").covariates
    np.testing.assert_array_equal(found["age"], [61, np.nan, 47.5, np.nan])
    assert found.drop(columns="age").fillna("?").to_dict("list") == {
        "sex": ["Male", "Male", "Male", "?"],
        "stage": ["1", "3a", "2", "?"],
        "therapy": ["None", "chemo", "?", "?"],
    }


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("time", None, "is the outcome"),
        ("event", None, "is the outcome"),
        ("pfs_months", np.arange(40) % 7, "is the outcome"),
        ("cause_of_death", ["x", "y", "y", "x"] * 10, "is the outcome"),
        ("copy", np.arange(10, 50) / 30.4, "is the outcome"),
        ("copy", ["here", "gone"] * 20, "is the outcome"),
        ("age", [*range(39), ">89"], '">89" in row 40'),
        ("name", MANY, "too many"),
        ("age", ["NA"] * 40, "is empty"),
        ("agee", None, 'no column "agee"'),
    ],
)
def test_covariates_that_are_refused(name, values, message):
    with pytest.raises(InputError, match=message):
        cohort_of(plain(*MANY, **({} if values is None else {name: values})), covariates=name)


def test_a_covariate_that_differs_between_a_patients_rows_is_missing():
    table = "id|time|event|grade / a|1|1|2 / a|1|1|3 / b|2|0|2 / b|2|0|"
    cohort = cohort_of(table, covariates="grade")
    np.testing.assert_array_equal(cohort.covariates["grade"], [np.nan, 2])
    assert "differs between the rows of a" in cohort.warnings[0]


def test_sites_come_from_the_option_then_a_column_then_barcodes():
    ids = ["TCGA-02-0001", "TCGA-NA-0002"]
    assert cohort_of(plain(*ids), group_by="site").groups == ("02", "NA")
    table = plain(*ids, Site=["NA", "02"], centre=["x", "y"])
    assert cohort_of(table).sites == ("NA", "02")
    assert cohort_of(table, site_column="centre", group_by="site").groups == ("x", "y")
    assert cohort_of(table, group_by="centre").groups == ("x", "y")
    assert cohort_of(plain("a", ids[0])).sites is None


def test_groups_are_needed_for_everyone():
    table = plain("a", "b", site=["x", ""])
    assert cohort_of(table).sites is None
    with pytest.raises(InputError, match="no single value for b"):
        cohort_of(table, group_by="site")
    with pytest.raises(InputError, match='no column "site" for --group-by'):
        cohort_of(plain("a"), group_by="site")


def test_the_mpp_column_is_for_a_rows_slide_or_else_its_patients():
    table = "id|slide|mpp|time|event / P|a|0,25|1|1 / P|b||1|1 / Q||0,5|2|0"
    assert cohort_of(table, ["a", "b", "Q/c", "Q/d"]).slide_mpp == {
        "a": 0.25,
        "Q/c": 0.5,
        "Q/d": 0.5,
    }
    with pytest.raises(InputError, match="several scales"):
        cohort_of("id|mpp|time|event / P|0.25|1|1 / P|0.5|1|1", ["P"])
    with pytest.raises(InputError, match="not above 0"):
        cohort_of(plain("P", mpp=[0]), ["P"])
