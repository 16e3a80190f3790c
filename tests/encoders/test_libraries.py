import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import dynamic_module_utils

from slidesurv.encoders import libraries
from slidesurv.encoders.encoder import load_encoder
from slidesurv.encoders.plain import PlainEncoder
from slidesurv.errors import InputError
from slidesurv.features.choice import choose_features
from slidesurv.settings import Settings, group_of
from tests.encoders.weight_files import change_config, patches, timm_folder, transformers_folder

VIT = {"img_size": 64, "depth": 2}
OWN_CODE = """
from pathlib import Path
from transformers import Dinov2Model

Path({ran!r}).touch()

class Own(Dinov2Model):
    pass
"""


@pytest.fixture(params=["timm", "transformers"])
def folder(request, tmp_path):
    if request.param == "timm":
        timm_folder(tmp_path, "test_vit", **VIT)
    else:
        transformers_folder(tmp_path)
    return tmp_path


@pytest.mark.parametrize("fault", ["missing", "deeper", "reshaped"])
def test_no_weight_is_left_random_or_left_over(folder, fault):
    state = load_file(folder / "model.safetensors")
    name = next(name for name in state if name.endswith(".1.norm1.weight"))
    if fault == "deeper":
        state[name.replace(".1.", ".2.")] = state[name].clone()
    elif fault == "reshaped":
        state[name] = torch.ones(3)
    else:
        del state[name]
    save_file(state, folder / "faulty")
    with pytest.raises(InputError, match=r"faulty: these are not weights for .*\d\.norm1\.weight"):
        choose_features(Settings(encoder=folder, encoder_weights=folder / "faulty"))


def test_the_network_holds_the_files_weights_and_no_copy(folder, monkeypatch):
    spec, _ = choose_features(Settings(encoder=folder))
    mapped = libraries.map_tensors(spec.weights)
    monkeypatch.setattr(libraries, "map_tensors", lambda path: dict(mapped))
    held = {parameter.data_ptr() for parameter in PlainEncoder(spec).parameters()}
    assert held <= {tensor.data_ptr() for tensor in mapped.values()}


def test_a_models_own_code_runs_only_when_the_user_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, ran = tmp_path / "model", tmp_path / "ran"
    transformers_folder(folder).save_pretrained(folder, save_original_format=False)
    (folder / "own.py").write_text(OWN_CODE.format(ran=str(ran)))
    change_config(folder, auto_map={"AutoModel": "own.Own"}, trust_remote_code=True)
    with pytest.raises(InputError, match="add --trust-remote-code"):
        choose_features(Settings(encoder=folder))
    assert not ran.exists()

    trusting = Settings(encoder=folder, trust_remote_code=True)
    spec, definition = choose_features(trusting)
    assert type(PlainEncoder(spec).model).__name__ == "Own"
    assert ran.exists()
    assert choose_features(trusting, definition)[0].trust_remote_code
    assert "trust" not in trusting.to_toml(*set(map(group_of, Settings.model_fields)))
    with pytest.raises(InputError, match="add --trust-remote-code"):
        choose_features(Settings(), definition)
    with pytest.raises(InputError, match="add --trust-remote-code"):
        PlainEncoder(replace(spec, trust_remote_code=False))


def rebuilt(definition, **changes):
    """The encoder of a model whose record of its network says something else."""
    network = json.loads(definition.network)
    changes["arguments"] = network["arguments"] | changes.get("arguments", {})
    altered = replace(definition, network=json.dumps(network | changes, sort_keys=True))
    return load_encoder(choose_features(Settings(), altered)[0], "cpu", "fp32")


def test_a_model_file_cannot_make_timm_load_anything(tmp_path):
    timm_folder(tmp_path, "test_vit", **VIT)
    _, definition = choose_features(Settings(encoder=tmp_path))
    with pytest.raises(InputError, match=r"besides its weights \(checkpoint_path\)"):
        rebuilt(definition, arguments={"checkpoint_path": str(tmp_path / "model.safetensors")})
    with pytest.raises(InputError, match="has no network called local-dir"):
        rebuilt(definition, architecture=f"local-dir:{tmp_path}")


def test_a_model_file_cannot_make_transformers_load_anything(tmp_path):
    transformers_folder(tmp_path)
    _, definition = choose_features(Settings(encoder=tmp_path))
    kernel = dict.fromkeys(["attn_implementation", "_attn_implementation"], "no_such_kernel")
    pixels = [patches(1, 64)]
    assert (rebuilt(definition, arguments=kernel)(pixels) == rebuilt(definition)(pixels)).all()
    with pytest.raises(InputError, match=r"besides its weights \(timm_backbone\)"):
        rebuilt(definition, arguments={"backbone_config": {"model_type": "timm_backbone"}})
    with pytest.raises(InputError, match=r"besides its weights \(timm_wrapper\)"):
        rebuilt(definition, architecture="timm_wrapper")
    with pytest.raises(InputError, match="pip install -U transformers"):
        rebuilt(definition, architecture="from_the_future")
