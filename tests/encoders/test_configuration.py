import json
import logging
from dataclasses import replace

import numpy as np
import openslide
import pytest
import timm
import torch
import transformers

import slidesurv
from slidesurv.encoders.encoder import load_encoder
from slidesurv.encoders.plain import PlainEncoder
from slidesurv.errors import InputError
from slidesurv.features.bags import read_bag
from slidesurv.features.choice import choose_features
from slidesurv.features.definition import differences
from slidesurv.settings import Settings
from tests.encoders.weight_files import (
    ODD_COLOURS,
    change_config,
    patches,
    relative_error,
    timm_folder,
    transformers_folder,
)
from tests.features.plain_pipeline import IMAGENET, centred_cosine, normalise, plain_patch
from tests.features.small_slides import in_process  # noqa: F401
from tests.slides.builders import real_tissue, write_image


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def encoded(folder, side=64):
    """Through the definition, as predict builds an encoder."""
    _, definition = choose_features(Settings(encoder=folder))
    spec, again = choose_features(Settings(), definition)
    assert (again, definition.patch_px, definition.patch_mpp) == (definition, side, 0.5)
    return load_encoder(spec, "cpu", "fp32")([patches(2, side)]), spec


@pytest.mark.parametrize(
    ("architecture", "arguments", "pooling", "n_blocks"),
    [
        ("test_vit", {"img_size": 64}, "cls", 6),
        ("test_vit3", {"img_size": 64}, "own", 9),
        ("test_convnext", {}, "own", 9),
        ("test_efficientnet", {}, "mean", 5),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "embed_dim": 24}, "own", 12),
        ("eva02_tiny_patch14_224", {"img_size": 64, "patch_size": 16, "depth": 2}, "own", 2),
        slow("resnet34", {}, "mean", 16),
        slow("deit_tiny_distilled_patch16_224", {"img_size": 64, "depth": 2}, "own", 2),
        slow("beit_base_patch16_224", {"img_size": 64, "depth": 1}, "own", 1),
        slow("mobilenetv3_small_050", {}, "own", 12),
        slow("xcit_nano_12_p16_224", {"depth": 2}, "cls", 2),
        slow("test_nfnet", {}, "mean", 4),
        slow("densenet121", {"block_config": (2, 2)}, "mean", 0),
        slow("maxvit_rmlp_pico_rw_256", {"img_size": 64}, "mean", 11),
    ],
)
def test_a_timm_folder_gives_what_timm_does(tmp_path, architecture, arguments, pooling, n_blocks):
    model = timm_folder(tmp_path, architecture, **arguments)
    found, spec = encoded(tmp_path)
    assert relative_error(found, model(normalise(patches(2, 64), ODD_COLOURS))) < 1e-4
    assert (spec.preset.pooling, len(PlainEncoder(spec).blocks)) == (pooling, n_blocks)


TOWER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
TOWERS = {"text_config": TOWER, "vision_config": TOWER | {"image_size": 64, "patch_size": 16}}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 4}


@pytest.mark.parametrize(
    ("kind", "changes", "pooling"),
    [
        ("vit", {}, "cls"),
        ("dinov2_with_registers", {}, "cls"),
        ("convnext", STAGES, "own"),
        ("resnet", STAGES, "mean"),
        ("clip", TOWERS, "own"),
        slow("dinov3_vit", {"num_register_tokens": 4}, "cls"),
        slow("deit", {}, "cls"),
        slow("beit", {"use_relative_position_bias": True}, "own"),
        slow(
            "swin",
            {"embed_dim": 16, "depths": [1, 1], "num_attention_heads": [2, 2], "patch_size": 4},
            "mean",
        ),
        slow("siglip_vision_model", {}, "own"),
        slow("ijepa", {}, "mean"),
        slow("vit_mae", {}, "cls"),
    ],
)
def test_a_transformers_folder_gives_what_transformers_does(tmp_path, kind, changes, pooling):
    model = transformers_folder(tmp_path, kind, **changes)
    model.config.mask_ratio = 0.0
    x = normalise(patches(2, 64), ODD_COLOURS)
    output = model.get_image_features(x) if kind == "clip" else model(x)
    if pooling == "cls":
        expected = output.last_hidden_state[:, 0]
    else:
        expected = output[0].mean(1) if kind == "ijepa" else output.pooler_output.flatten(1)

    found, spec = encoded(tmp_path)

    assert relative_error(found, expected) < 1e-4
    assert (spec.preset.pooling, len(PlainEncoder(spec).blocks)) == (pooling, 2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Bit", {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}}),
        ("ViT", {"size": 64, "do_normalize": False}),
        ("ViT", {"size": 64, "do_rescale": False, "image_mean": [99] * 3, "image_std": [50] * 3}),
        (
            "EfficientNet",
            {
                "size": {"height": 64, "width": 64},
                "rescale_offset": True,
                "rescale_factor": 1 / 127.5,
            },
        ),
    ],
)
def test_colours_are_prepared_as_the_models_own_processor_does(tmp_path, kind, options):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    model = transformers_folder(tmp_path, processor=json.loads(processor.to_json_string()))
    expected = model(**processor(list(patches(2, 64)), return_tensors="pt")).pooler_output
    assert relative_error(encoded(tmp_path)[0], expected) < 1e-4


def test_a_normalisation_is_never_guessed_and_the_scale_is_stated(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    transformers_folder(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="add --normalisation"):
        choose_features(Settings(encoder=tmp_path))
    assert (
        choose_features(Settings(encoder=tmp_path, normalisation="half"))[1].normalisation == "half"
    )
    assert "64 pixels at 0.5 µm/px. It states no scale of its own: --patch-mpp" in caplog.text


def test_the_same_weights_in_another_network_are_other_features(tmp_path):
    transformers_folder(tmp_path)
    _, first = choose_features(Settings(encoder=tmp_path))
    change_config(tmp_path, _name_or_path="elsewhere", transformers_version="4.0")
    assert choose_features(Settings(encoder=tmp_path))[1] == first
    change_config(tmp_path, hidden_act="relu")
    [difference] = differences(choose_features(Settings(encoder=tmp_path))[1], first)
    assert difference.startswith("network configuration")
    with pytest.raises(InputError, match="record of its encoder"):
        choose_features(Settings(), replace(first, network='{"library": "other"}'))


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("virchow", {}, "Did you mean virchow2"),
        ("resnet18.no_such_tag", {}, "is not a preset, a timm model"),
        ("./gone", {}, "or a folder"),
        ("", {}, "or a folder"),
        ("m/w.pt", {"w.pt": ""}, "is a file"),
        ("m", {"w.pt": ""}, "has no config.json"),
        ("m", {"config.json": "<html>"}, "is not a JSON object"),
        ("m", {"config.json": "{}"}, "does not describe a network"),
        ("m", {"config.json": '{"model_type": "bert"}'}, "takes no images"),
        ("m", {"config.json": '{"architecture": 5}'}, "cannot be understood"),
        ("m", {"config.json": '{"architecture": "resnet18"}'}, "are not there"),
    ],
)
def test_what_is_no_encoder_gets_a_reason(tmp_path, monkeypatch, name, files, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()
    for file, text in files.items():
        (tmp_path / "m" / file).write_text(text)
    with pytest.raises(InputError, match=message):
        choose_features(Settings(encoder=name))


@pytest.mark.usefixtures("in_process")
def test_predict_needs_only_the_model_and_the_weights_wherever_they_are(tmp_path):
    transformers_folder(tmp_path / "encoder")
    (tmp_path / "slides").mkdir()
    for number in range(12):
        write_image(tmp_path / f"slides/p{number}.svs", patches(12, 256)[number], mpp=0.5)
    options = {"encoder": tmp_path / "encoder", "patch_mpp": 1, "tissue": "all"}
    slidesurv.extract(tmp_path / "slides", out=tmp_path / "features", **options)
    rows = "".join(f"p{number},{number + 1},1\n" for number in range(12))
    (tmp_path / "outcomes.csv").write_text(f"patient_id,time,event\n{rows}")
    inputs = tmp_path / "features", tmp_path / "outcomes.csv"
    model = slidesurv.train(
        *inputs, out=tmp_path / "m.safetensors", steps=3, workers=1, inner_folds=2
    )
    expected = slidesurv.predict(model, tmp_path / "features").table.risk

    moved = (tmp_path / "encoder/model.safetensors").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--encoder-weights FILE"):
        slidesurv.predict(model, tmp_path / "slides")
    found = slidesurv.predict(model, tmp_path / "slides", encoder_weights=moved).table.risk
    assert expected.nunique() == 12
    np.testing.assert_allclose(found, expected, atol=1e-6)


def their_reading(name, pixels):
    """The features that the model's own library gives, from its own download."""
    if name == "resnet50":
        model = timm.create_model("resnet50.tv_in1k", True, features_only=True, out_indices=[3])
        return model.eval()(normalise(pixels))[0].mean((2, 3))
    if name in ("dinov2-small", "resnet18.a1_in1k"):
        own = {"dinov2-small": "vit_small_patch14_dinov2"}.get(name, name)
        size = {"dynamic_img_size": True} if own != name else {}
        return timm.create_model(own, True, num_classes=0, **size).eval()(normalise(pixels))
    colours = ((0.5,) * 3,) * 2 if name.startswith("google") else IMAGENET
    output = transformers.AutoModel.from_pretrained(name, use_kernels=False)(
        normalise(pixels, colours)
    )
    return output.pooler_output.flatten(1) if "resnet" in name else output.last_hidden_state[:, 0]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("resnet50", 256),
        ("facebook/dinov2-small", 224),
        slow("dinov2-small", 224),
        slow("resnet18.a1_in1k", 224),
        slow("microsoft/resnet-50", 224),
        slow("google/vit-base-patch16-224", 224),
    ],
)
def test_real_weights_on_real_tissue_agree_with_their_own_library(data, tmp_path, name, side):
    slide = write_image(tmp_path / "s.svs", real_tissue(data)[: 2 * side, : 3 * side], mpp=0.5)
    bag = read_bag(
        slidesurv.extract(slide, out=tmp_path / "f", encoder=name, tissue="all").files["s"]
    )
    with openslide.OpenSlide(slide) as opened, torch.no_grad():
        pixels = np.stack([plain_patch(opened, xy, side) for xy in bag.coords])
        expected = their_reading(name, pixels).numpy()
    assert (len(pixels), bag.info.patch_level0_px) == (6, side)
    assert centred_cosine(bag.features, expected) >= 0.995
