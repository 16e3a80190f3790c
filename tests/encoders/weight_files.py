"""Weights for tests."""

import functools
import json

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from slidesurv.encoders.presets import find_preset
from slidesurv.encoders.weights import locate_weights

ODD_COLOURS = (0.7, 0.55, 0.72), (0.2, 0.23, 0.18)


@functools.cache
def real_resnet18():
    """ImageNet's weights, from the Hub or its cache."""
    return locate_weights(find_preset("resnet18"), None)


def random_network(path, architecture="resnet18", seed=0, **arguments):
    """timm's network with random weights and BatchNorm statistics, which are saved at ``path``."""
    torch.manual_seed(seed)
    model = timm.create_model(architecture, **arguments).eval().requires_grad_(False)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.uniform_(0.3, 1)
            norm.running_var.uniform_(0.5, 2)
            norm.bias.normal_(0, 0.1)
            norm.running_mean.normal_(0, 0.1)
    save_file(model.state_dict(), path)
    return model


def shaken(model):
    """With every weight moved from where it starts, so that none can be lost unnoticed."""
    torch.manual_seed(0)
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model


def patches(n, side=224):
    """Blotches in colours of their own, so that no two have nearly the same features."""
    rng = np.random.default_rng(0)
    coarse = rng.random((n, side // 8, side // 8, 3)) * rng.uniform(30, 255, (n, 1, 1, 3))
    return coarse.astype(np.uint8).repeat(8, axis=1).repeat(8, axis=2)


def relative_error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


def transformers_folder(folder, kind="dinov2", processor=None, **changes):
    """A small network for 64-pixel images, saved as transformers does."""
    import transformers

    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    size |= {"image_size": 64, "patch_size": 16, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(kind, **size | changes)
    model = shaken(transformers.AutoModel.from_config(config))
    model.save_pretrained(folder)
    mean, std = ODD_COLOURS
    processor = processor or {
        "size": {"height": 64, "width": 64},
        "image_mean": mean,
        "image_std": std,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def timm_folder(folder, architecture, side=64, **arguments):
    """A network saved as timm publishes one, less its classifier in what is returned."""
    folder.mkdir(exist_ok=True)
    model = shaken(timm.create_model(architecture, **arguments))
    save_file({n: t.clone() for n, t in model.state_dict().items()}, folder / "model.safetensors")
    stated = {"input_size": [3, side, side], "mean": ODD_COLOURS[0], "std": ODD_COLOURS[1]}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": stated}
    (folder / "config.json").write_text(json.dumps(config))
    model.reset_classifier(0)
    return model.eval()


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
