"""DICOM series."""

from collections import defaultdict
from pathlib import Path


def group_series(files: list[Path]) -> tuple[list[list[Path]], dict[Path, str]]:
    series = defaultdict(list)
    for file in files:
        series[file.parent].append(file)
    return [sorted(s, key=lambda file: -file.stat().st_size) for s in series.values()], {}
