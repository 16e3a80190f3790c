"""What a feature vector means, and so which bags and models go together."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FeatureDefinition:
    """Everything that decides a patch's vector, and the tissue rule that chose the patches.

    Bags that slidesurv did not make have a ``width``, perhaps an ``encoder``, and None elsewhere.
    """

    width: int
    encoder: str | None = None
    weights_sha256: str | None = None
    patch_mpp: float | None = None
    patch_px: int | None = None
    resize_filter: str | None = None
    normalisation: str | None = None
    pooling: str | None = None
    tissue: str | None = None
