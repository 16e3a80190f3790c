"""Slides to ResNet-18 features on the CPU: slidesurv beside LazySlide, in patches per second.

    python -m venv lazyslide && lazyslide/bin/pip install "lazyslide==0.13.*"
    python -m benchmarks.extraction --peer lazyslide/bin/python

The slides are Aperio JPEG with levels 1, 4 and 16, built from the real H&E in the folder that
SLIDESURV_TEST_DATA names, or else from a simulated pattern. Each tool warms up on a small slide,
and is timed from opening a slide to its last feature, which slidesurv also writes to disk.
LazySlide has its default settings and the same weights.
"""

import argparse
import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from slidesurv import execution
from slidesurv.encoders.encoder import load_encoder
from slidesurv.features.bags import read_bag
from slidesurv.features.choice import choose_features
from slidesurv.features.extraction import Extractor
from slidesurv.settings import Settings
from tests.features.plain_pipeline import centred_cosine, plain_features
from tests.slides.builders import real_tissue, write_slide

logging.getLogger("slidesurv").setLevel(logging.ERROR)  # It would name the repeated slides.

#: Each case's µm/px, what else ``write_slide`` needs, and how many slides share its patches.
CASES = {
    "20x": (0.5, {}, 1),
    "40x": (0.25, {}, 1),
    "0.2527": (0.2527, {}, 1),
    "jpeg2000": (0.5, {"codec": "jpeg2000"}, 1),
    "no-pyramid": (0.5, {"downsamples": [1]}, 1),
    "tiny-slides": (0.5, {}, 50),
}


def build_slides(folder: Path, case: str, n_patches: int, copies: int = 1) -> dict[str, Path]:
    """Slides with about ``n_patches`` of tissue between them, on a little over half their area."""
    mpp, options, n_slides = CASES[case]
    data = os.environ.get("SLIDESURV_TEST_DATA")
    tissue = real_tissue(Path(data), mpp=mpp) if data else None
    # OpenSlide blurs a level that is no exact fraction of the slide, which would spoil the check.
    side = 16 * round(math.sqrt(n_patches / n_slides) * 224 / mpp * 4 / 3 / 16)
    path = write_slide(folder / f"{case}-{n_patches}.svs", (side, side), tissue, mpp=mpp, **options)
    return {f"{path.stem}-{index}": path for index in range(n_slides * copies)}


def time_extraction(extractor: Extractor, slides: dict[str, Path]) -> tuple[float, Path]:
    """Patches per second, and one of the feature files."""
    start = time.perf_counter()
    result = extractor.extract(slides)
    seconds = time.perf_counter() - start
    assert not result.failed, result.failed
    return sum(row.n_patches for row in result.slides) / seconds, min(result.files.values())


def agreement(features: Path, slide: Path, weights: Path) -> float:
    """The centred cosine of up to 48 patches to their plain reading."""
    bag = read_bag(features)
    some = np.random.default_rng(0).permutation(len(bag.features))[:48]
    plain = plain_features(slide, bag.coords[some], bag.info.patch_level0_px, weights)
    return centred_cosine(bag.features[some], plain)


def encoder_alone(settings: Settings, device: str, streams: int, calls: int) -> tuple[float, str]:
    """Patches per second when they are in memory already, and the precision."""
    torch.set_num_threads(1)
    encoder = load_encoder(choose_features(settings)[0], device, settings.precision)
    batch = [np.random.default_rng(0).integers(0, 256, (encoder.batch, 224, 224, 3), np.uint8)]
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(encoder, [batch] * streams))
        start = time.perf_counter()
        n_patches = sum(map(len, pool.map(encoder, [batch] * streams * calls)))
        return n_patches / (time.perf_counter() - start), encoder.precision


def time_peer(python: str, weights: Path, groups: list[dict[str, Path]]) -> list[float]:
    script = Path(__file__).with_name("extraction_lazyslide.py")
    paths = json.dumps([[str(path) for path in slides.values()] for slides in groups])
    done = subprocess.run([python, script, weights, paths], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def time_command(slide: Path, out: Path, weights: Path) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "slidesurv", "extract", slide, "--out", out, "--device", "cpu"]
    subprocess.run([*command, "--encoder-weights", weights], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has LazySlide")
    parser.add_argument("--patches", type=int, default=1000, help="tissue patches in each case")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["20x", "40x"])
    parser.add_argument("--weights", type=Path, help="a local file, in place of a download")
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    settings = Settings(
        device="cpu", encoder_weights=arguments.weights, precision=arguments.precision
    )
    cores = execution.core_count()
    weights = choose_features(settings)[0].weights
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        groups = [build_slides(folder, "20x", 36)]
        groups += [build_slides(folder, case, arguments.patches) for case in arguments.cases]
        with Extractor(folder / "features", settings) as extractor:
            ours = [time_extraction(extractor, slides) for slides in groups]
        peer = time_peer(arguments.peer, weights, groups) if arguments.peer else None
        cold = time_command(min(groups[0].values()), folder / "cold", weights)
        alone, precision = encoder_alone(settings, "cpu", cores, calls=6)
        print(f"{cores} cores, {precision}. The encoder alone: {alone:.1f} patches/s.")
        print(f"The whole command on a slide of about 36 patches: {cold:.1f} s.")
        print(
            f"{'':12}{'slidesurv':>10}{'LazySlide':>10}{'ratio':>7}{'of encoder':>12}{'cosine':>9}"
        )
        for index, case in enumerate(arguments.cases, start=1):
            (rate, features), theirs = ours[index], peer[index] if peer else math.nan
            cosine = agreement(features, min(groups[index].values()), weights)
            print(
                f"{case:12}{rate:10.1f}{theirs:10.1f}{rate / theirs:7.2f}"
                f"{rate / alone:12.0%}{cosine:9.4f}"
            )


if __name__ == "__main__":
    main()
