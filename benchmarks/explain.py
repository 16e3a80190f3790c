"""Time and peak memory of ``slidesurv explain`` on a huge slide whose features are stored.

    python -m benchmarks.explain

The slide is 150,000 × 80,000 pixels at 0.5 µm/px, or as large as its patches need. Its features
and the model's training cohort are simulated. The command runs from a cold start, and memory is
the sum over its processes (Linux only). Each figure is the median of the runs.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

import slidesurv
from tests.attribution.stored_slides import kind_of, store_features, train_on_stored
from tests.slides.builders import mottle, write_slide

_PATCH_PX = 448


def build(folder: Path, n_patches: int, width: int, method: str) -> tuple[Path, Path]:
    model = train_on_stored(folder, width, models=method, steps=20)
    columns = math.ceil(math.sqrt(n_patches * 15 / 8))
    xy = _PATCH_PX * np.column_stack(np.divmod(np.arange(n_patches), columns))[:, ::-1]
    size = np.maximum(xy.max(0) + _PATCH_PX, (150_000, 80_000) if n_patches > 5e4 else 0).tolist()
    # Smooth tissue keeps the file at a few hundred megabytes.
    tissue, levels = cv2.blur(mottle(), (61, 61)), (1, 4, 16, 32)
    slide = write_slide(folder / "huge.svs", size, tissue, box=(0, 0, *size), downsamples=levels)
    rng = np.random.default_rng(0)
    features = rng.standard_normal((n_patches, width), np.float32)
    waves = np.sin(xy @ rng.normal(size=(2, 6)) * 8 / size[0]).astype(np.float32)
    features += waves @ rng.standard_normal((6, width), np.float32) / 2
    store_features(folder / "features" / "huge.h5", slide, features, xy, kind_of(width))
    return model, slide


def resident_bytes(pid: int) -> int:
    with suppress(OSError):
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = " ".join(
            each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children")
        )
        return 4096 * pages + sum(resident_bytes(int(child)) for child in children.split())
    return 0


def measure(*arguments: object) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and gigabytes."""
    start, cpu, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    command = [sys.executable, "-m", slidesurv.__name__, "explain", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.02)
        if process.returncode:
            sys.exit(process.communicate()[1].decode())
    return time.perf_counter() - start, sum(os.times()[2:4]) - cpu, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patches", type=int, nargs="+", default=[100_000])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--model", default="mhattnsurv")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    for n_patches in options.patches:
        with tempfile.TemporaryDirectory() as name:
            model, slide = build(Path(name), n_patches, options.width, options.model)
            runs = [measure(model, slide, "--out", Path(name, str(n))) for n in range(options.runs)]
        seconds, cpu, gigabytes = np.median(runs, axis=0)
        print(f"{n_patches:>9,} patches: {seconds:.1f} s ({cpu:.1f} s of CPU), {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
