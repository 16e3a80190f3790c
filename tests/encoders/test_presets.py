import pytest

from slidesurv.encoders.colours import NORMALISATIONS
from slidesurv.encoders.presets import PRESETS, find_preset
from slidesurv.settings import Settings


@pytest.mark.parametrize(
    "name", ["resnet18", "ResNet18", "resnet18.tv_in1k", "hf-hub:timm/resnet18.tv_in1k"]
)
def test_the_papers_encoder_goes_by_all_its_names(name):
    assert find_preset(name).repository == "timm/resnet18.tv_in1k"


def test_another_training_run_is_not_taken_for_it():
    assert find_preset("resnet18.a1_in1k") is None


def test_every_normalisation_that_can_be_chosen_has_values():
    [choices, _] = Settings.model_json_schema()["properties"]["normalisation"]["anyOf"]
    assert {*choices["enum"], *(preset.normalisation for preset in PRESETS)} <= set(NORMALISATIONS)
