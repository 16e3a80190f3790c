"""What is learnt by trying a network on a few made-up patches."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from slidesurv.encoders.plain import PlainEncoder, blaming_weights
from slidesurv.encoders.presets import EncoderSpec, Pooling, Preset

_EOSIN, _HAEMATOXYLIN = (0.92, 0.70, 0.82), (0.35, 0.20, 0.55)
#: The least mean centred cosine between features and those of plain float32.
LEAST_COSINE = 0.995


def trial_patches(spec: EncoderSpec, n: int) -> Tensor:
    """Normalised blotches of one stain, as alike as the patches of one slide."""
    noise = torch.rand(n, 1, 40, 40, generator=torch.Generator().manual_seed(0))
    nuclei = functional.interpolate(noise, spec.preset.patch_px, mode="bicubic").clamp(0, 1) ** 3
    pink, purple, mean, std = torch.tensor([_EOSIN, _HAEMATOXYLIN, *spec.colours])[..., None, None]
    return (pink + nuclei * (purple - pink) - mean) / std


def keeps_features(features: Tensor, exact: Tensor) -> bool:
    centre = exact.mean(0)
    cosines = functional.cosine_similarity(features - centre, exact - centre, eps=1e-20)
    return bool(cosines.mean() >= LEAST_COSINE)


@torch.no_grad()
def with_pooling_and_width(spec: EncoderSpec) -> Preset:
    """The network's own pooling if it has one, else its class token, else the mean.

    Its own goes by the plain name, where it is just one of those two.
    """
    network = PlainEncoder(spec)
    patch = trial_patches(spec, 1)
    pooling: Pooling = "cls" if network.has_class_token else "mean"
    with blaming_weights(spec):
        own = network.pooled(patch, "own")
        try:
            plain = network.pooled(patch, pooling)
        except (ValueError, TypeError, AttributeError, RuntimeError):
            if not own.numel():
                raise
            plain = own[:, :0]
    if own.numel() and (own.shape != plain.shape or not torch.allclose(own, plain, atol=1e-6)):
        return replace(spec.preset, pooling="own", width=own.shape[1])
    return replace(spec.preset, pooling=pooling, width=plain.shape[1])
