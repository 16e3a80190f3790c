"""Weights for tests."""

import functools

import timm
import torch
from safetensors.torch import save_file

from slidesurv.encoders.presets import find_preset
from slidesurv.encoders.weights import locate_weights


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
