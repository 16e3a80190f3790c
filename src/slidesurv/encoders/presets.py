"""The encoders that go by name. A new one is a new row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from slidesurv.errors import InputError

Colour = tuple[float, float, float]

#: The mean and standard deviation of red, green and blue, on a scale of 0 to 1.
NORMALISATIONS: dict[str, tuple[Colour, Colour]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    # From two studies by the paper's laboratory. The paper does not say which it used.
    "plp-2021": ((0.66, 0.52, 0.73), (0.17, 0.20, 0.16)),
    "maskhit-2023": ((0.7968, 0.6492, 0.7542), (0.1734, 0.2409, 0.1845)),
}


@dataclass(frozen=True)
class Preset:
    name: str
    #: Where the weights are on the Hugging Face Hub.
    repository: str
    #: timm's name for the network, and what else ``timm.create_model`` needs.
    architecture: str
    width: int
    patch_mpp: float
    #: Over the last feature map, or of a transformer's class token.
    pooling: Literal["mean", "cls"]
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    #: For a plain ResNet, which needs no timm: the blocks in each stage that is used.
    resnet_blocks: tuple[int, ...] = ()
    normalisation: str = "imagenet"
    patch_px: int = 224
    weights_file: str = "model.safetensors"

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, self.repository, self.repository.partition("/")[2]


PRESETS = (
    Preset(
        "resnet18", "timm/resnet18.tv_in1k", "resnet18", 512, 1.0, "mean", resnet_blocks=(2,) * 4
    ),
    # As in CLAM: three stages, on 128 µm of tissue.
    Preset(
        "resnet50",
        "timm/resnet50.tv_in1k",
        "resnet50",
        1024,
        128 / 224,
        "mean",
        resnet_blocks=(3, 4, 6),
    ),
    Preset(
        "dinov2-small",
        "timm/vit_small_patch14_dinov2.lvd142m",
        "vit_small_patch14_dinov2",
        384,
        0.5,
        "cls",
        {"dynamic_img_size": True},
    ),
)


@dataclass(frozen=True)
class EncoderSpec:
    """All that a worker needs to build an encoder."""

    preset: Preset
    weights: Path
    normalisation: str


def find_preset(name: str) -> Preset:
    wanted = name.strip().lower().removeprefix("hf-hub:")
    for preset in PRESETS:
        if wanted in map(str.lower, preset.names):
            return preset
    raise InputError(
        f"--encoder {name}: there is no such encoder.\n"
        f"Choose from {', '.join(preset.name for preset in PRESETS)}. "
        "A file of weights for one of these goes in --encoder-weights."
    )
