import json
from dataclasses import replace

import pytest
import timm
import torch
import transformers
from timm.layers import SwiGLUPacked

from slidesurv.encoders import libraries, presets
from slidesurv.encoders.colours import NORMALISATIONS
from slidesurv.encoders.encoder import load_encoder
from slidesurv.encoders.presets import PRESETS, EncoderSpec, find_preset
from slidesurv.features.choice import choose_features
from slidesurv.settings import Settings
from tests.encoders.weight_files import patches, random_network, relative_error, shaken
from tests.features.plain_pipeline import IMAGENET, normalise

OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HALF = (0.5,) * 3, (0.5,) * 3
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
SMALL = {"depth": 2, "embed_dim": 96, "num_heads": 4}
# Each as its makers' instructions or TRIDENT build it, with its millions of parameters.
TIMM = {
    "dinov2-small": ("vit_small_patch14_dinov2", {"dynamic_img_size": True}, 21.6),
    "uni": ("vit_large_patch16_224", {"init_values": 1e-5, "dynamic_img_size": True}, 303.4),
    "uni2-h": (
        "vit_giant_patch14_224",
        {"depth": 24, "num_heads": 24, "init_values": 1e-5, "embed_dim": 1536}
        | {"mlp_ratio": 2.66667 * 2, "no_embed_class": True, "reg_tokens": 8, **SWIGLU},
        681.4,
    ),
    "virchow2": (
        "vit_huge_patch14_224",
        {"init_values": 1e-5, "reg_tokens": 4, "mlp_ratio": 5.3375, "global_pool": "", **SWIGLU},
        631.2,
    ),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, 1134.8),
    "prov-gigapath": (
        "vit_giant_patch14_dinov2",
        {"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334},
        1135.0,
    ),
}


def features_of(monkeypatch, name, weights, width, pixels, **arguments):
    """From a preset whose row is made smaller."""
    row = find_preset(name)
    small = replace(row, width=width, arguments={**row.arguments, **arguments})
    monkeypatch.setattr(presets, "PRESETS", (small,))
    spec, definition = choose_features(Settings(encoder=name, encoder_weights=weights))
    again, _ = choose_features(Settings(encoder_weights=weights), definition)
    assert again.preset.arguments == spec.preset.arguments
    return load_encoder(again, "cpu", "fp32")([pixels])


@pytest.mark.parametrize("name", TIMM)
def test_a_timm_preset_is_built_and_pooled_as_its_makers_say(tmp_path, monkeypatch, name):
    architecture, arguments, _ = TIMM[name]
    model = shaken(timm.create_model(architecture, num_classes=0, **arguments | SMALL))
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    pixels = patches(2, 256 if name == "prov-gigapath" else 224)
    x = normalise(pixels, OPTIMUS if name == "h-optimus-0" else IMAGENET)
    expected = model(x[..., 16:240, 16:240] if name == "prov-gigapath" else x)
    if name == "virchow2":
        expected = torch.cat([expected[:, 0], expected[:, 5:].mean(1)], 1)

    found = features_of(monkeypatch, name, tmp_path, expected.shape[1], pixels, **SMALL)

    assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("name", TIMM)
def test_at_full_size_it_has_the_published_shape(monkeypatch, name):
    architecture, arguments, millions = TIMM[name]
    with torch.device("meta"):
        theirs = timm.create_model(architecture, num_classes=0, **arguments)
    monkeypatch.setattr(libraries, "map_tensors", lambda path: theirs.state_dict())
    row = find_preset(name)

    ours = libraries.build_network(EncoderSpec(row, None, row.normalisation))

    assert round(sum(p.numel() for p in ours.parameters()) / 1e6, 1) == millions
    assert ours.blocks[0].attn.num_heads == theirs.blocks[0].attn.num_heads
    assert row.width == theirs.num_features * (2 if name == "virchow2" else 1)


def test_h0_mini_takes_its_shape_from_its_configuration(tmp_path, monkeypatch):
    name = "vit_base_patch14_reg4_dinov2"
    arguments = SMALL | {"img_size": 224, "mlp_ratio": 5.33334, "global_pool": ""}
    model = random_network(tmp_path / "model.safetensors", name, **arguments, **SWIGLU)
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    found = features_of(monkeypatch, "h0-mini", tmp_path, 96, patches(2))

    assert relative_error(found, model(normalise(patches(2), OPTIMUS))[:, 0]) < 1e-5


@pytest.mark.parametrize("name", ["phikon", "phikon-v2", "midnight"])
def test_a_transformers_preset_is_pooled_as_its_makers_say(tmp_path, monkeypatch, name):
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "phikon":
        config = transformers.ViTConfig(intermediate_size=64, **size)
        model = transformers.ViTModel(config, add_pooling_layer=False)
    else:
        giant = {"use_swiglu_ffn": True, "image_size": 518} if name == "midnight" else {}
        model = transformers.Dinov2Model(transformers.Dinov2Config(**size, **giant))
    shaken(model).save_pretrained(tmp_path)
    tokens = model(normalise(patches(2), HALF if name == "midnight" else IMAGENET))[0]
    expected = tokens[:, 0]
    if name == "midnight":
        expected = torch.cat([expected, tokens[:, 1:].mean(1)], 1)

    found = features_of(monkeypatch, name, tmp_path, expected.shape[1], patches(2))

    assert relative_error(found, expected) < 1e-5


def test_each_has_the_cut_that_is_recommended_for_it():
    cuts = {preset.name: round(preset.patch_px * preset.patch_mpp, 6) for preset in PRESETS}
    wider = {"resnet18": 224, "resnet50": 128, "uni": 128, "uni2-h": 128, "prov-gigapath": 128}
    assert cuts == dict.fromkeys(cuts, 112) | wider


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("ResNet-18", "resnet18"),
        ("resnet18.tv_in1k", "resnet18"),
        ("hf-hub:timm/resnet18.tv_in1k", "resnet18"),
        ("hf_hub:MahmoodLab/uni", "uni"),
        ("hoptimus0", "h-optimus-0"),
        ("phikon_v2", "phikon-v2"),
        ("resnet18.a1_in1k", None),
        ("timm/resnet50.tv_in1k", None),
        ("facebook/dinov2-small", None),
        ("someone/uni", None),
    ],
)
def test_a_preset_goes_by_all_its_names_and_no_other(name, meant):
    assert getattr(find_preset(name), "name", None) == meant


def test_no_name_means_two_presets():
    assert all(find_preset(name) is preset for preset in PRESETS for name in preset.names)


def test_every_normalisation_can_be_chosen():
    [choices, _] = Settings.model_json_schema()["properties"]["normalisation"]["anyOf"]
    assert {preset.normalisation for preset in PRESETS} <= {*choices["enum"]} == {*NORMALISATIONS}
