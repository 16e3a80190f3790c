"""Real processes that are killed, crash, run out of disk or meet one another."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from numpy.testing import assert_array_equal

import slidesurv
from slidesurv.features.bags import read_bag
from slidesurv.features.slide_table import read_slide_table
from tests.features.small_slides import in_process, small_slide  # noqa: F401

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits"),
    pytest.mark.usefixtures("in_process"),
]

# Every process of the job imports this. Only a worker that encodes has imported PyTorch.
FAULTS = """
import os, resource, signal, sys, time

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def on_event(event, arguments):
    if event == "open":
        name, encoding = os.path.basename(str(arguments[0])), "torch" in sys.modules
        if name == "bad-header.svs" or (name == "bad-pixels.svs" and encoding):
            os.kill(os.getpid(), signal.SIGSEGV)
        if name == "fills-disk.svs" and encoding:
            resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
    if event == "import" and arguments[0] == "torch" and "extract" in sys.orig_argv:
        os._exit(99)
    # The preview is written while the feature file is whole but still hidden.
    if event == "os.rename" and str(arguments[1]).endswith("stalls.tissue.jpg"):
        with open(os.environ["STALLED"], "w") as file:
            file.write(str(os.getpid()))
        time.sleep(120)

sys.addaudithook(on_event)
"""


@contextmanager
def job(folder, *names):
    """``slidesurv extract`` on slides of 2 patches, or of 24 if they are to fill the disk."""
    for seed, name in enumerate(names):
        small_slide(folder / f"slides/{name}.svs", rows=12 if "disk" in name else 1, seed=seed)
    (folder / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join([str(folder), *sys.path])
    env = os.environ | {"PYTHONPATH": path, "STALLED": str(folder / "stalled")}
    command = [sys.executable, "-m", "slidesurv", "extract", "slides", "--out", "out"]
    with subprocess.Popen(
        [*command, "--workers", "1", "--device", "cpu"],
        cwd=folder,
        env=env,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(process, *paths):
    while not all(path.exists() for path in paths):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


def ending(process):
    """Its status and messages. The pipe closes only once its workers are gone too."""
    messages = process.communicate(timeout=100)[1]
    assert "Traceback" not in messages
    return process.returncode, messages


def assert_resumes(folder, n_reused):
    resumed = slidesurv.extract(folder / "slides", out=folder / "out", device="cpu")
    fresh = slidesurv.extract(folder / "slides", out=folder / "fresh", device="cpu")
    assert (resumed.n_reused, resumed.failed, resumed.slides) == (n_reused, (), fresh.slides)
    for slide_id, path in fresh.files.items():
        assert_array_equal(read_bag(resumed.files[slide_id]).features, read_bag(path).features)
    assert not list((folder / "out").rglob(".*"))


def test_a_second_job_is_kept_out_and_a_killed_one_resumes(tmp_path):
    with job(tmp_path, "a", "stalls") as process:
        wait_for(process, tmp_path / "out/a.h5", tmp_path / "stalled")
        with pytest.raises(slidesurv.InputError, match="another slidesurv job"):
            slidesurv.extract(tmp_path / "slides", out=tmp_path / "out")
        process.kill()
        assert ending(process)[0] == -signal.SIGKILL

    assert list((tmp_path / "out").glob(".*partial"))
    assert read_slide_table(tmp_path / "out")["stalls"].status == "waiting"
    assert_resumes(tmp_path, n_reused=1)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_slide(tmp_path):
    with job(tmp_path, "a", "stalls") as process:
        wait_for(process, tmp_path / "out/a.h5", tmp_path / "stalled")
        os.killpg(process.pid, signal.SIGINT)
        assert ending(process)[0] == 130
    assert not (tmp_path / "out/.slidesurv.lock").exists()
    assert_resumes(tmp_path, n_reused=1)


def test_a_reader_that_kills_its_process_fails_only_its_slide(tmp_path):
    with job(tmp_path, "a", "bad-header", "bad-pixels") as process:
        status, messages = ending(process)

    assert status == 1
    assert "bad-pixels: reading it crashed" in messages
    rows = read_slide_table(tmp_path / "out")
    assert [row.status for row in rows.values()] == ["done", "failed", "failed"]
    assert [path.name for path in (tmp_path / "out").glob("*.h5")] == ["a.h5"]


@pytest.mark.slow
def test_a_full_disk_stops_the_job_and_leaves_nothing_half_written(tmp_path):
    with job(tmp_path, "a", "fills-disk") as process:
        status, messages = ending(process)

    assert (status, messages.partition(".")[0]) == (1, "The disk is full")
    left = {path.name for path in (tmp_path / "out").iterdir()}
    assert left == {"a.h5", "previews", "slides.csv"}
    assert_resumes(tmp_path, n_reused=1)
