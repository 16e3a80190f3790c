"""A ResNet and a transformer that are small enough to train in a test."""

import torch

from slidesurv.encoders.presets import EncoderSpec, Preset
from tests.encoders.weight_files import random_network

_VIT = {"depth": 3, "embed_dim": 32, "num_heads": 2, "patch_size": 16, "img_size": 64}
_RESNET = {"channels": (8, 8, 16, 32)}
TINY = {
    "vit": Preset("vit", "none/vit", "vit_tiny_patch16_224", 32, 3.5, "cls", _VIT, patch_px=64),
    "resnet": Preset(
        "resnet", "none/resnet", "resnet18", 32, 3.5, "mean", _RESNET, (2,) * 4, patch_px=64
    ),
}


def tiny_encoder(folder, kind, seed=0):
    """Its spec, and timm's own network with the same weights."""
    preset, path = TINY[kind], folder / f"{kind}-{seed}.safetensors"
    network = random_network(path, preset.architecture, seed, num_classes=0, **preset.arguments)
    return EncoderSpec(preset, path, "imagenet"), network


def normalised(pixels):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((torch.as_tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
