from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from slidesurv.encoders import encoder as encoder_module
from slidesurv.encoders.encoder import load_encoder
from slidesurv.encoders.presets import EncoderSpec, find_preset
from slidesurv.errors import InputError
from tests.encoders.weight_files import random_network, real_resnet18
from tests.features.plain_pipeline import centred_cosine, normalise, plain_resnet18

RESNET18 = find_preset("resnet18")


def patches(n):
    """Blotches in colours of their own, so that no two have nearly the same features."""
    rng = np.random.default_rng(0)
    coarse = rng.random((n, 28, 28, 3)) * rng.uniform(30, 255, (n, 1, 1, 3))
    return coarse.astype(np.uint8).repeat(8, axis=1).repeat(8, axis=2)


def relative_error(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def random_spec(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "random.safetensors"
    random_network(path)
    return EncoderSpec(RESNET18, path, "imagenet")


def test_resnet18_equals_timm_whatever_the_batches_and_normalisation():
    encoder = load_encoder(EncoderSpec(RESNET18, real_resnet18(), "plp-2021"), "cpu", "fp32")
    pixels = patches(7)
    colours = (0.66, 0.52, 0.73), (0.17, 0.20, 0.16)
    expected = plain_resnet18(real_resnet18())(normalise(pixels, colours))

    assert relative_error(encoder([pixels[:2], pixels[2:]]), expected) < 1e-4
    assert relative_error(encoder([pixels[3:4]]), expected[3:4]) < 1e-4


def test_resnet50_is_timms_third_stage_averaged(tmp_path):
    model = random_network(tmp_path / "w", "resnet50", layers=(2, 1, 2, 1))
    preset = replace(find_preset("resnet50"), resnet_blocks=(2, 1, 2))
    encoder = load_encoder(EncoderSpec(preset, tmp_path / "w", "imagenet"), "cpu", "fp32")
    [third] = model.forward_intermediates(normalise(patches(3)), [3], intermediates_only=True)
    assert relative_error(encoder([patches(3)]), third.mean((2, 3))) < 1e-4


def test_a_transformer_gives_its_class_token(tmp_path):
    preset = find_preset("dinov2-small")
    preset = replace(preset, arguments={**preset.arguments, "depth": 1, "init_values": 1.0})
    model = random_network(tmp_path / "w", preset.architecture, **preset.arguments)
    encoder = load_encoder(EncoderSpec(preset, tmp_path / "w", "imagenet"), "cpu", "fp32")
    assert relative_error(encoder([patches(2)]), model(normalise(patches(2)))) < 1e-4


def test_auto_is_bf16_where_that_is_native_and_stays_right(monkeypatch):
    monkeypatch.setattr(encoder_module, "cpu_has_bf16", lambda: True)
    encoder = load_encoder(EncoderSpec(RESNET18, real_resnet18(), "imagenet"), "cpu", "auto")
    features = encoder([patches(3)])

    expected = plain_resnet18(real_resnet18())(normalise(patches(3))).numpy()
    assert (encoder.precision, features.dtype) == ("bf16", np.float32)
    assert centred_cosine(features, expected) > 0.998
    assert relative_error(features, expected) > 1e-4


@pytest.mark.parametrize(
    "arguments", [{"layers": (3, 2, 2, 2)}, {"layers": (1, 2, 2, 2)}, {"in_chans": 1}]
)
def test_weights_of_another_network_are_refused(tmp_path, arguments):
    random_network(tmp_path / "other", channels=(8, 8, 8, 512), **arguments)
    with pytest.raises(InputError, match="other: these are not weights for resnet18"):
        load_encoder(EncoderSpec(RESNET18, tmp_path / "other", "imagenet"), "cpu", "fp32")


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "bound"), [("auto", 5e-3), ("fp32", 1e-4)])
def test_cuda_equals_the_cpu_from_many_threads(random_spec, precision, bound):
    pixels = patches(70)
    expected = load_encoder(random_spec, "cpu", "fp32")([pixels])
    encoder = load_encoder(random_spec, "cuda:0", precision)
    spans = [slice(start, 70 - start) for start in range(24)]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda span: encoder([pixels[span]]), spans))

    assert encoder.precision == precision.replace("auto", "fp16")
    for features, span in zip(found, spans, strict=True):
        assert relative_error(features, expected[span]) < bound
    assert centred_cosine(found[0], expected) > 0.999


@pytest.mark.cuda
def test_cuda_takes_smaller_batches_when_memory_runs_out(random_spec):
    encoder = load_encoder(random_spec, "cuda:0", "auto")
    pixels = patches(encoder.batch)
    expected = encoder([pixels])
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (200 << 20)  # The stem's output alone is 411 MB.
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    failures = torch.cuda.memory_stats()["num_ooms"]
    try:
        found = encoder([pixels])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert relative_error(found, expected) < 5e-3
