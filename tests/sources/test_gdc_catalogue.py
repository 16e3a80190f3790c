import json

import pandas as pd
import pytest

from slidesurv.errors import InputError
from slidesurv.sources.gdc import api
from slidesurv.sources.gdc.catalogue import (
    Case,
    build_catalogue,
    list_project,
    outcome_of,
    project_id,
)
from tests.sources.gdc_server import PROJECT, serving


@pytest.fixture
def gdc(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


def listing(gdc, slide_type="diagnostic", project=PROJECT):
    with api.connect(gdc.url) as client:
        return list_project(client, project, slide_type)


def recorded(data, name):
    return json.loads((data / "gdc" / name).read_text())


def outcome(**case):
    return outcome_of(Case.model_validate(case))


@pytest.mark.parametrize("text", ["blca", "BLCA", "TCGA-BLCA", " tcga_blca "])
def test_project_spellings(text):
    assert project_id(text) == "TCGA-BLCA"


@pytest.mark.parametrize("text", ["", "../x", "CPTAC-3", "bladder cancer"])
def test_other_projects_are_refused(text):
    with pytest.raises(InputError, match="not a TCGA project"):
        project_id(text)


def test_every_page_is_read_even_where_the_server_shortens_pages(gdc):
    gdc.largest_page = 7
    names = {gdc.add_slide(number, b"x")["file_name"] for number in range(23)}
    found = listing(gdc)
    assert {slide.name for slide in found.slides} == names
    assert [query["from"] for kind, query in gdc.searches if kind == "files"] == [0, 7, 14, 21]
    assert list(found.outcomes["time_days"]) == [str(100 + number) for number in range(23)]


@pytest.mark.parametrize(("kind", "count"), [("diagnostic", 1), ("frozen", 2), ("both", 3)])
def test_slide_types_and_only_open_slides_of_primary_tumours(gdc, kind, count):
    for sample in ("01Z-00-DX1", "01A-01-TS1", "01A-01-BSA", "11A-01-TS1", "06Z-00-DX1"):
        gdc.add_slide(1, sample=sample)
    gdc.add_slide(1, access="controlled")
    gdc.add_slide(1, data_type="Clinical Supplement")
    found = listing(gdc, kind)
    assert len(found.slides) == count
    assert len(found.excluded) == 1 + (kind == "both")
    assert all("not a primary tumour" in left.reason for left in found.excluded)


def test_every_patient_and_file_is_fetched_or_listed(gdc):
    gdc.add_slide(1)
    no_status, no_case = gdc.add_slide(2), gdc.add_slide(3)
    recurrence = gdc.add_slide(4, sample="02Z-00-DX1")
    gdc.add_case("TCGA-AB-0002", "Not Reported")
    gdc.add_case("TCGA-AB-0005")
    del gdc.cases["TCGA-AB-0003"]
    found = listing(gdc)
    assert list(found.outcomes["patient_id"]) == ["TCGA-AB-0001"]
    assert [(e.item, e.reason) for e in found.excluded[:4]] == [
        ("TCGA-AB-0002", "patient: vital status Not Reported"),
        ("TCGA-AB-0003", "patient: no clinical record"),
        ("TCGA-AB-0004", "patient: no slide of a primary tumour"),
        ("TCGA-AB-0005", "patient: no slide"),
    ]
    files = [file["file_name"] for file in (no_status, no_case, recurrence)]
    assert [left.item for left in found.excluded[4:]] == files


def test_files_of_one_name_are_kept_apart(gdc):
    name = gdc.add_slide(1)["file_name"]
    gdc.add_slide(1, file_name=name.lower())
    assert len({slide.slide_id.casefold() for slide in listing(gdc).slides}) == 2


@pytest.mark.parametrize(
    "record",
    [
        {"file_id": "../files"},
        {"file_id": "a,b"},
        {"file_size": 10**15},
        {"file_size": None},
        {"md5sum": "../../x"},
        {"file_name": "slide.svs"},
        {"file_name": "TCGA-AB-0009-01Z-00-DX1.svs"},
    ],
)
def test_a_record_that_cannot_be_trusted_fails_alone(gdc, record):
    gdc.add_slide(1)
    gdc.add_slide(2, **record)
    found = listing(gdc)
    assert (len(found.slides), len(found.failed)) == (1, 1)


def test_a_busy_server_is_asked_again(gdc):
    gdc.add_slide(1)
    gdc.faults = {"files": [503, 429], "cases": [500]}
    assert len(listing(gdc).slides) == 1


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([503] * 9, "503"),
        ([400], "400"),
        ([b"<html>Sign in</html>"], "not a page of GDC search results"),
        ([b'{"data": {"hits": [], "pagination": {"total": 5}}}'] * 9, "do not add up"),
        ([b'{"data": {"hits": [{"id": "a"}], "pagination": {"total": 5}}}'] * 20, "do not add up"),
    ],
)
def test_a_listing_that_is_not_whole_is_refused(gdc, faults, message):
    gdc.faults["files"] = faults
    with pytest.raises(InputError, match=message):
        listing(gdc)


def test_the_wait_is_as_long_as_the_server_asks():
    waits = []

    def busy():
        raise api.TransientError("busy", "5")

    with pytest.raises(api.TransientError):
        api.retrying(waits.append)(busy)
    assert waits == [5, 5, 5, 5, 8, 16]


def test_an_unknown_project_is_named(gdc):
    gdc.add_slide(1)
    with pytest.raises(InputError, match="TCGA-XYZ: the GDC lists no slide"):
        listing(gdc, project="TCGA-XYZ")


def test_the_last_contact_is_the_latest_of_all_records():
    row = outcome(
        demographic={"vital_status": "Alive", "sex_at_birth": "female"},
        diagnoses=[{"days_to_last_follow_up": 30.0}, {"days_to_last_follow_up": None}],
        follow_ups=[{"days_to_follow_up": 900}, {"days_to_follow_up": 400}, {}],
    )
    assert (row["time_days"], row["event"], row["sex"]) == ("900", "0", "female")


def test_a_death_with_no_date_does_not_borrow_the_last_contact():
    case = {"demographic": {"vital_status": "Dead"}, "follow_ups": [{"days_to_follow_up": 9}]}
    assert outcome(**case) == "event with no time"


@pytest.mark.parametrize(
    ("given", "stage"),
    [("Stage IIIB", "III"), ("Stage IVA", "IV"), ("Stage I", "I"), ("Stage X", "")],
)
def test_stage(given, stage):
    dead = {"vital_status": "Dead", "days_to_death": 5}
    assert outcome(demographic=dead, diagnoses=[{"ajcc_pathologic_stage": given}])["stage"] == stage


def test_recorded_cases_of_each_status_and_time(data):
    rows = [outcome(**case) for case in recorded(data, "clinical_export_2019_edge_cases.json")]
    usable = [(row["time_days"], row["event"], row["age"]) for row in rows[:2]]
    assert usable == [("37", "1", "66"), ("3", "0", "21")]
    assert rows[2:] == [
        "vital status not given",
        "negative time",
        "event with no time",
        "time of 0",
        "vital status Not Reported",
        "time of 0",
        "no follow-up time",
    ]


def test_covariates_are_of_the_recorded_primary_diagnosis(data):
    [second] = recorded(data, "cases_reply_multi_diagnosis.json")["data"]["hits"]
    row = outcome(**second, demographic={"vital_status": "Alive"})
    assert (row["time_days"], row["stage"], row["age"]) == ("3065", "III", "60")
    third = recorded(data, "case_2025_three_diagnoses_trimmed.json")
    third["diagnoses"][0]["age_at_diagnosis"] = third["diagnoses"][1]["age_at_diagnosis"] = 30_000
    assert outcome(**third, demographic={"vital_status": "Dead", "days_to_death": 9})["age"] == "61"


def test_recorded_search_replies(data, gdc):
    reply = recorded(data, "files_reply_fields.json")
    reply["data"]["pagination"]["total"] = 10
    gdc.faults["files"] = [json.dumps(reply).encode()]
    gdc.add_case("TCGA-AN-A0FL")
    found = listing(gdc)
    assert [(slide.patient_id, slide.size) for slide in found.slides] == [
        ("TCGA-AN-A0FL", 1055798681)
    ]
    assert len(found.failed) == 9
    gdc.faults["files"] = [(data / "gdc" / "files_reply_paging.json").read_bytes()]
    with pytest.raises(InputError, match="931,947 records"):
        listing(gdc)


def test_the_names_of_a_real_manifest_are_trusted(data):
    manifest = pd.read_csv(data / "gdc" / "manifest_slides_2018.tsv", sep="\t", na_filter=False)
    names = {"filename": "file_name", "md5": "md5sum", "size": "file_size"}
    dead = {"vital_status": "Dead", "days_to_death": 5}
    cases = [{"submitter_id": name[:12], "demographic": dead} for name in manifest["filename"]]
    found = build_catalogue(manifest.rename(columns=names).to_dict("records"), cases)
    assert not found.failed
    assert len(found.slides) + len([e for e in found.excluded if ".svs" in e.item]) == 8
