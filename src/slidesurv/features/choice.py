"""From options, or from a model's record of its features, to an encoder and a definition."""

from slidesurv.encoders.presets import NORMALISATIONS, EncoderSpec, find_preset
from slidesurv.encoders.weights import locate_weights, weights_sha256
from slidesurv.errors import InputError
from slidesurv.features.definition import FeatureDefinition, differences
from slidesurv.settings import Settings


def choose_features(
    settings: Settings, wanted: FeatureDefinition | None = None
) -> tuple[EncoderSpec, FeatureDefinition]:
    """The features that the settings ask for, or that reproduce ``wanted``. It may download."""
    if wanted is not None and not wanted.reproducible:
        raise InputError(
            "The model was trained on features that slidesurv did not make, so it cannot score "
            "slides.\nGive it feature files that were made in the same way as those."
        )
    asked = wanted or settings
    preset = find_preset(asked.encoder or "")
    normalisation = asked.normalisation if asked.normalisation in NORMALISATIONS else None
    spec = EncoderSpec(
        preset,
        locate_weights(preset, settings.encoder_weights),
        normalisation or preset.normalisation,
    )
    definition = FeatureDefinition(
        preset.width,
        preset.name,
        weights_sha256(spec.weights),
        asked.patch_mpp or preset.patch_mpp,
        preset.patch_px,
        "box",
        spec.normalisation,
        preset.pooling,
        asked.tissue,
    )
    if wanted is not None and (changes := differences(definition, wanted)):
        raise InputError(
            f"{spec.weights}: would not give the features that the model was trained on: "
            f"{'; '.join(changes)}.\nPass the weights that made those as --encoder-weights."
        )
    return spec, definition
