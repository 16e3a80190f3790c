import errno
import shutil
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pandas as pd
import pytest

from slidesurv.errors import InputError
from slidesurv.features.bags import describe_bag
from slidesurv.sources.gdc import api, downloads
from slidesurv.workflows.check import check
from slidesurv.workflows.tcga import tcga
from tests.slides.builders import write_slide
from tests.sources.gdc_server import serving


@pytest.fixture
def gdc(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "deep" / "down" / "blca"


@pytest.fixture
def fetch(gdc, out):
    return lambda project="blca", **options: tcga(project, out=out, gdc_url=gdc.url, **options)


def holds(gdc, out, file):
    return (out / "slides" / file["file_name"]).read_bytes() == gdc.content[file["file_id"]]


def test_slides_and_outcomes_arrive_and_are_not_fetched_twice(gdc, out, fetch, caplog):
    caplog.set_level("INFO", "slidesurv")
    files = [gdc.add_slide(number) for number in range(1, 7)]
    gdc.cases["TCGA-AB-0001"]["demographic"] |= {"age_at_index": 61, "sex_at_birth": "male"}
    said_first = []
    gdc.on_download = lambda _: said_first.append(
        "6 slides of 6 patients (3 deaths), 1.2 MB" in caplog.text
    )
    assert not fetch().failed
    assert said_first == [True] * 6
    assert all(holds(gdc, out, file) for file in files)
    assert (out / "outcomes.csv").read_text().splitlines()[:3] == [
        "patient_id,time_days,event,age,sex",
        "TCGA-AB-0001,101,1,61,male",
        "TCGA-AB-0002,102,0,,",
    ]
    assert sorted(path.name for path in out.iterdir()) == [
        "excluded.csv", "gdc_manifest.tsv", "outcomes.csv", "slides", "tcga.json",
    ]  # fmt: skip
    fetch()
    assert len(gdc.downloads) == 6


def test_downloads_run_at_once(gdc, fetch):
    for number in range(4):
        gdc.add_slide(number)
    together = threading.Barrier(4, timeout=20)
    gdc.on_download = lambda _: together.wait()
    assert not fetch().failed
    assert not together.broken


def test_list_only_gives_a_manifest(gdc, out, fetch):
    file = gdc.add_slide(1)
    fetch(list_only=True)
    manifest = pd.read_csv(out / "gdc_manifest.tsv", sep="\t")
    fields = [file[name] for name in ("file_id", "file_name", "md5sum", "file_size")]
    assert manifest[["id", "filename", "md5", "size"]].to_numpy().tolist() == [fields]
    assert not gdc.downloads


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    "faults",
    [
        ["reset", "reset", "cut"],
        [503, 429, "cut", 500],
        ["short"],
        ["corrupt"],
        ["cut", "corrupt"],
        ["long"],
        ["cut", "early"],
        ["cut", "late"],
        ["cut", 416],
    ],
    ids=str,
)
def test_passing_faults_end_in_the_right_bytes(gdc, out, fetch, faults, ranges):
    file = gdc.add_slide(1)
    gdc.ranges, gdc.faults[file["file_id"]] = ranges, list(faults)
    assert not fetch().failed
    assert holds(gdc, out, file)


def test_a_download_that_keeps_advancing_is_never_given_up(gdc, out, fetch):
    file = gdc.add_slide(1)
    gdc.faults[file["file_id"]] = ["cut"] * 15
    assert not fetch().failed
    assert holds(gdc, out, file)
    resumed = [f"bytes={10_000 * n}-199999" for n in range(1, 16)]
    assert [asked for _, asked in gdc.downloads] == [None, *resumed]


@pytest.mark.parametrize(
    ("faults", "reason", "requests"),
    [
        (["corrupt"] * 50, "checksum", 2),
        (["long"] * 50, "size", 2),
        ([404] * 50, "404", 1),
        ([302] * 50, "302", 1),
        ([503] * 50, "503", api.ATTEMPTS),
        (["cut"] * 50, "kept failing", api.ATTEMPTS + 1),
    ],
)
def test_a_slide_that_cannot_be_had_fails_alone(gdc, out, fetch, faults, reason, requests):
    bad, good = gdc.add_slide(1), gdc.add_slide(2)
    gdc.ranges, gdc.faults[bad["file_id"]] = False, faults
    [failure] = fetch().failed
    assert failure.item == bad["file_name"]
    assert reason in failure.reason
    assert len(gdc.downloads) == requests + 1
    assert [path.name for path in (out / "slides").iterdir()] == [good["file_name"]]
    assert list(pd.read_csv(out / "excluded.csv")["item"]) == [bad["file_name"]]
    gdc.faults.clear()
    assert not fetch().failed
    assert holds(gdc, out, bad)
    assert pd.read_csv(out / "excluded.csv").empty


def test_a_service_that_is_down_is_not_asked_for_every_slide(gdc, fetch):
    for number in range(30):
        gdc.faults[gdc.add_slide(number, b"x")["file_id"]] = [503] * 50
    assert len(fetch(downloads=1).failed) == 30
    assert len({file_id for file_id, _ in gdc.downloads}) == downloads.GIVE_UP_AFTER


@pytest.mark.parametrize(
    "name",
    ["../{}", "../../../{}", "..\\{}", "a/{}", "C:{}", ".{}", "{}\n", "{}\0", "{}.exe", "ROOT"],
)
def test_a_name_from_the_server_cannot_leave_the_folder(gdc, out, fetch, tmp_path, name):
    plain = "TCGA-AB-0001-01Z-00-DX1.svs"
    gdc.add_slide(1, file_name=str(tmp_path / plain) if name == "ROOT" else name.format(plain))
    good = gdc.add_slide(2)
    assert len(fetch().failed) == 1
    assert list(tmp_path.rglob("*.svs*")) == [out / "slides" / good["file_name"]]


def test_too_small_a_disk_is_refused_before_any_download(gdc, fetch, monkeypatch):
    for number in range(10):
        gdc.add_slide(number)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_500_000))
    with pytest.raises(InputError, match=r"1.5 MB free, and 2.0 MB is needed.\nAdd --extract"):
        fetch()
    assert not gdc.downloads


def test_a_disk_that_fills_stops_the_job_and_keeps_the_bytes(gdc, out, fetch, monkeypatch):
    def full(part, slide):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = gdc.add_slide(1)
    with monkeypatch.context() as patch:
        patch.setattr(downloads, "_is_whole", full)
        with pytest.raises(OSError, match="No space"):
            fetch()
    fetch()
    assert holds(gdc, out, file)
    assert len(gdc.downloads) == 1


def test_other_work_in_the_folder_is_not_replaced(gdc, out, fetch, caplog):
    gdc.add_slide(1)
    frozen = gdc.add_slide(1, sample="01A-01-TS1")
    out.mkdir(parents=True)
    (out / "outcomes.csv").write_text("mine")
    with pytest.raises(InputError, match="is not from slidesurv tcga"):
        fetch()
    fetch(overwrite=True)
    fetch(slide_type="both")
    for other in ({"project": "lgg"}, {"slide_type": "diagnostic"}):
        with pytest.raises(InputError, match="holds TCGA-BLCA with --slide-type both"):
            fetch(**other)
    fetch(overwrite=True)
    assert f"also holds {frozen['file_name']}" in caplog.text


def test_outcomes_follow_the_gdc_unless_the_user_edited_them(gdc, out, fetch):
    gdc.add_slide(1)
    table = fetch().outcomes
    gdc.add_case("TCGA-AB-0001", "Dead", 555)
    fetch()
    assert "555" in table.read_text()
    table.write_text("edited")
    fetch()
    fetch()
    assert table.read_text() == "edited"


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(("stop", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_job_stopped_on_a_silent_server_resumes(gdc, out, fetch, stop, status):
    first, second = gdc.add_slide(1), gdc.add_slide(2)
    gdc.faults[second["file_id"]] = ["hang"]
    arguments = ["tcga", "blca", "--out", out, "--gdc-url", gdc.url, "--downloads", "1"]
    command = [sys.executable, "-m", "slidesurv"]
    with subprocess.Popen([*command, *arguments]) as job:
        try:
            assert gdc.hanging.wait(60)
            while job.poll() is None and not any(p.stat().st_size for p in out.rglob("*.part")):
                time.sleep(0.02)
            with pytest.raises(InputError, match="another slidesurv job"):
                fetch()
            job.send_signal(getattr(signal, stop))
            assert job.wait(30) == status  # The read itself would take 60 s to time out.
        finally:
            job.kill()
    assert [path.name for path in (out / "slides").iterdir()] == [first["file_name"]]
    assert not fetch().failed
    assert holds(gdc, out, second)
    assert gdc.downloads[2:] == [(second["file_id"], "bytes=10000-199999")]


@pytest.fixture
def slide_bytes(tmp_path):
    def make(**options):
        write_slide(tmp_path / "made.svs", (1400, 1400), downsamples=(1, 4), **options)
        return (tmp_path / "made.svs").read_bytes()

    return make


def test_extract_keeps_few_slides_on_disk_and_fetches_each_once(gdc, out, fetch, slide_bytes):
    content = slide_bytes()
    files = [gdc.add_slide(number, content) for number in range(9)]
    no_scale, blank = (
        gdc.add_slide(9, slide_bytes(mpp=None)),
        gdc.add_slide(10, slide_bytes(regions=[])),
    )
    on_disk = []
    gdc.on_download = lambda _: on_disk.append(len([*out.rglob("*.svs"), *out.rglob("*.part")]))
    options = {"extract": True, "downloads": 2}

    result = fetch(**options)
    assert [failure.item for failure in result.failed] == [
        no_scale["file_name"],
        blank["file_name"],
    ]
    assert "--mpp" in result.failed[0].reason
    # Downloads went on while earlier slides awaited the encoder, but only so far.
    assert 2 <= max(on_disk) <= 3
    assert not list(out.rglob("*.svs"))
    assert describe_bag(result.folder / files[0]["file_name"].replace(".svs", ".h5")).n_patches
    assert len(check(result.folder, result.outcomes).cohort.patient_ids) == 9

    assert fetch(**options).failed == result.failed
    assert len(gdc.downloads) == 11

    assert [failure.item for failure in fetch(**options, mpp=0.5).failed] == [blank["file_name"]]
    assert gdc.downloads[11:] == [(no_scale["file_id"], None)]


def test_extract_uses_and_keeps_slides_that_were_fetched_before(gdc, out, fetch, slide_bytes):
    file = gdc.add_slide(1, slide_bytes())
    fetch()
    assert len(list(fetch(extract=True).folder.glob("*.h5"))) == 1
    assert holds(gdc, out, file)
    assert len(gdc.downloads) == 1
