from dataclasses import replace

import pytest

from slidesurv.errors import InputError
from slidesurv.features.definition import FeatureDefinition, common_definition, differences

OURS = FeatureDefinition(512, "resnet18", "a" * 64, 1.0, 224, "box", "imagenet", "mean", "default")
BARE = FeatureDefinition(512)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"width": 768}, ["feature width 768, not 512"]),
        ({"weights_sha256": "b" * 64}, ["encoder weights bbbbbbbbbbbb, not aaaaaaaaaaaa"]),
        ({"patch_mpp": 0.5}, ["µm per pixel 0.5, not 1.0"]),
        ({"patch_px": 256}, ["patch size 256, not 224"]),
        ({"resize_filter": "bicubic"}, ["resize filter bicubic, not box"]),
        ({"normalisation": "plp-2021"}, ["normalisation plp-2021, not imagenet"]),
        ({"pooling": "cls"}, ["pooling cls, not mean"]),
        ({"encoder": "conch", "weights_sha256": None}, ["encoder conch, not resnet18"]),
        ({"encoder": "another name for the same weights"}, []),
        ({"tissue": "purple"}, []),
    ],
)
def test_differences_are_named(change, expected):
    assert differences(replace(OURS, **change), OURS) == expected


def test_bags_of_unknown_origin_match_by_width_and_cannot_be_reproduced(caplog):
    assert common_definition({"a": OURS, "b": OURS}) == OURS
    assert not caplog.text
    assert common_definition({"a": OURS, "b": OURS, "bare.npy": BARE}) == BARE
    assert "bare.npy: not made by slidesurv" in caplog.text


def test_the_fewer_of_two_encoders_in_a_folder_are_named():
    with pytest.raises(InputError, match=r"^a\.h5: .* those of b\.h5 and 1 more: µm per pixel"):
        common_definition({"a.h5": replace(OURS, patch_mpp=0.5), "b.h5": OURS, "c.h5": OURS})


def test_bare_bags_do_not_hide_two_encoders():
    bags = {"1": BARE, "2": BARE, "3": OURS, "4": FeatureDefinition(512, "conch")}
    with pytest.raises(InputError, match="encoder conch, not resnet18"):
        common_definition(bags)
