"""Features the plain way, with none of slidesurv's code: OpenSlide, Pillow and timm in fp32."""

import functools

import cv2
import numpy as np
import openslide
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@functools.cache
def plain_resnet18(weights):
    model = timm.create_model("resnet18", num_classes=0)
    assert not model.load_state_dict(load_file(weights), strict=False).missing_keys
    return model.eval().requires_grad_(False)


def plain_patch(slide, xy, side):
    """The square of ``side`` level-0 pixels at ``xy``, from the coarsest level that serves."""
    level = slide.get_best_level_for_downsample(1.02 * side / 224)
    downsample = slide.level_downsamples[level]
    size = round(side / downsample)
    if downsample.is_integer():
        region = slide.read_region(tuple(map(int, xy)), level, (size, size))
    else:
        # OpenSlide would start between two pixels of such a level, and blur it by interpolating.
        x, y = (int(value) // round(downsample) for value in xy)
        region = slide.read_region((0, 0), level, (x + size, y + size))
        region = region.crop((x, y, x + size, y + size))
    if size % 224:  # Pillow's box filter does not weigh pixels that it partly covers.
        return cv2.resize(np.array(region.convert("RGB")), (224, 224), interpolation=cv2.INTER_AREA)
    return np.array(region.convert("RGB").resize((224, 224), Image.Resampling.BOX))


def normalise(pixels, colours=IMAGENET):
    """RGB bytes ``[..., 224, 224, 3]`` to a network's input."""
    mean, std = torch.tensor(colours)
    return ((torch.as_tensor(pixels) / 255 - mean) / std).movedim(-1, -3).contiguous()


def plain_features(path, coords, side, weights):
    with openslide.OpenSlide(path) as slide:
        patches = np.stack([plain_patch(slide, xy, side) for xy in coords])
    model = plain_resnet18(weights)
    return torch.cat([model(batch) for batch in normalise(patches).split(8)]).numpy()


def centred_cosine(features, reference):
    """The mean cosine less the reference's mean, without which it is near 1 whatever happens."""
    a, b = features - reference.mean(axis=0), reference - reference.mean(axis=0)
    return float(np.mean((a * b).sum(axis=1) / np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1))))
