import re
import subprocess
import sys

import pytest

from slidesurv.encoders.presets import PRESETS
from slidesurv.workflows.encoders import warn_if_pretrained_on


def test_the_list_fits_a_terminal_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "slidesurv", "encoders"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    rows = {line.partition(" ")[0]: line.split() for line in done.stdout.splitlines()}
    assert {preset.name for preset in PRESETS} <= set(rows)
    assert rows["virchow2"][1:] == ["112", "2,560", "gated", "no", "CC-BY-NC-ND-4.0"]
    assert rows["midnight"][3:] == ["open", "yes", "MIT"]
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert not re.search(r"\| +(torch|pandas|huggingface_hub)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("patient", "encoder", "told"),
    [
        ("TCGA-2F-A9KO", "phikon", True),
        ("TCGA-2F-A9KO", "midnight12k", True),
        ("TCGA-2F-A9KO", "uni", False),
        ("TCGA-2F-A9KO", None, False),
        ("P1", "phikon", False),
    ],
)
def test_a_tcga_study_is_told_if_its_encoder_saw_tcga(caplog, patient, encoder, told):
    warn_if_pretrained_on([patient, "P2"], encoder)
    assert ("pre-trained on TCGA slides, and 1 of these patients" in caplog.text) == told
