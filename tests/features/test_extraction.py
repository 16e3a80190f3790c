import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from slidesurv.errors import InputError
from slidesurv.features import crew, survey
from slidesurv.features.bags import read_bag, write_bag
from slidesurv.features.definition import FeatureDefinition
from slidesurv.features.extraction import Extractor, extract_slides
from slidesurv.features.slide_table import read_slide_table
from slidesurv.features.streaming import _rebatch
from slidesurv.settings import Settings
from tests.encoders.weight_files import random_network, real_resnet18
from tests.features.plain_pipeline import centred_cosine, plain_features
from tests.features.small_slides import in_process, small_slide  # noqa: F401
from tests.slides.builders import real_tissue, spoil_tile, write_image

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def slides(tmp_path):
    return {name: small_slide(tmp_path / f"{name}.svs", seed=ord(name)) for name in "ab"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def write_times(result):
    return {slide_id: path.stat().st_mtime_ns for slide_id, path in result.files.items()}


def assert_agrees_with_the_plain_reading(slide, out, side, **options):
    [path] = extract_slides({"slide": slide}, out, Settings(**options)).files.values()
    bag = read_bag(path)
    some = np.linspace(0, len(bag.coords) - 1, min(len(bag.coords), 12), dtype=int)
    plain = plain_features(slide, bag.coords[some], side, real_resnet18())
    assert bag.info.patch_level0_px == side
    assert len(some) >= 4
    assert centred_cosine(bag.features[some], plain) >= 0.995


@pytest.mark.parametrize(
    ("name", "mpp", "side"),
    [("cmu_small_region.svs", None, 448), ("tcga-cr-7395-01a-01-ts1.svs", 0.5, 448)],
    ids=["jpeg", "jpeg2000"],
)
def test_real_slides_agree_with_openslide_and_timm(data, out, name, mpp, side):
    assert_agrees_with_the_plain_reading(data / "slides" / name, out, side, mpp=mpp)


@pytest.mark.parametrize(
    ("mpp", "codec", "side"),
    [(0.25, "jpeg", 896), (0.46, "jpeg-ycbcr", 487), (0.5, "jpeg2000-ycbcr", 448)],
)
def test_pyramids_of_real_tissue_agree_too(data, tmp_path, out, mpp, codec, side):
    image = real_tissue(data, "lobules", mpp)[: 2 * side, : 3 * side]
    slide = write_image(tmp_path / "s.svs", image, mpp=mpp, codec=codec, downsamples=[1, 4])
    assert_agrees_with_the_plain_reading(slide, out, side)


def test_features_do_not_depend_on_cores_or_company(tmp_path, slides):
    slides["large"] = small_slide(tmp_path / "large.svs", 9, 4)
    alone = extract_slides({"large": slides["large"]}, tmp_path / "1", Settings(workers=1))
    together = extract_slides(slides, tmp_path / "40", Settings(workers=40))

    one, other = (read_bag(result.files["large"]) for result in (alone, together))
    assert len(one.features) == 36
    assert_array_equal(one.features, other.features)
    assert_array_equal(one.coords, other.coords)


def test_a_corrupt_tile_costs_only_its_patches_and_the_rest_stay_in_place(tmp_path, out, caplog):
    paths = {name: small_slide(tmp_path / f"{name}.svs", 3, 2) for name in ("whole", "torn")}
    spoil_tile(paths["torn"], 2, 0)

    result = extract_slides(paths, out, Settings())

    whole, torn = read_bag(result.files["whole"]), read_bag(result.files["torn"])
    kept = (whole.coords != (448, 0)).any(axis=1)
    assert_array_equal(torn.coords, whole.coords[kept])
    np.testing.assert_allclose(torn.features, whole.features[kept], atol=0.05)
    assert read_slide_table(out)["torn"].lost_patches == 1
    assert "left out of torn (1)" in caplog.text


def test_copying_or_touching_a_slide_leaves_its_features_good(tmp_path, slides, out):
    first = extract_slides(slides, out, Settings())
    before, table = write_times(first), (out / "slides.csv").read_bytes()
    (tmp_path / "moved").mkdir()
    slides["a"] = shutil.copy(slides["a"], tmp_path / "moved")
    os.utime(slides["b"], (0, 0))

    again = extract_slides(slides, out, Settings(precision="fp32", overwrite=True))

    assert (write_times(again), again.n_reused, again.slides) == (before, 2, first.slides)
    assert (out / "slides.csv").read_bytes() == table


def test_a_replaced_slide_is_refused_by_name_and_only_it_is_redone(slides, out):
    before = write_times(extract_slides(slides, out, Settings()))
    small_slide(slides["b"], seed=1)

    with pytest.raises(InputError, match=r"^\S+b\.h5: made from another slide.*\nAdd --overwrite"):
        extract_slides(slides, out, Settings())
    after = write_times(extract_slides(slides, out, Settings(overwrite=True)))

    assert (after["a"] == before["a"], after["b"] == before["b"]) == (True, False)


def test_a_renamed_slide_is_noticed_beside_its_old_features(slides, out, caplog):
    extract_slides(slides, out, Settings())
    assert not caplog.text
    extract_slides({"a": slides["a"], "c": slides["b"]}, out, Settings())
    assert "would count more than once: (b, c)" in caplog.text


def test_old_features_go_when_their_slide_is_replaced_by_a_blank(slides, out):
    extract_slides(slides, out, Settings())
    small_slide(slides["b"], regions=[])
    extract_slides(slides, out, Settings(overwrite=True))
    assert [path.name for path in out.glob("*.h5")] == ["a.h5"]


@pytest.mark.parametrize("slip", [{"patch_mpp": 100}, {"patch_mpp": 0.5, "device": "gpu"}])
def test_a_slip_with_overwrite_loses_nothing(slides, out, slip):
    before = write_times(extract_slides(slides, out, Settings()))
    with pytest.raises(InputError):
        extract_slides(slides, out, Settings(overwrite=True, **slip))
    assert write_times(extract_slides(slides, out, Settings())) == before


def test_features_are_not_taken_on_trust_for_a_slide_that_cannot_be_read(slides, out):
    extract_slides(slides, out, Settings())
    slides["b"].unlink()
    assert list(extract_slides(slides, out, Settings()).files) == ["a"]
    assert (out / "b.h5").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patch_mpp": 2}, "µm per pixel 1.0, not 2.0"),
        ({"normalisation": "plp-2021"}, "normalisation imagenet, not plp-2021"),
        ({"recipe": "paper"}, "tissue rule default, not purple"),
    ],
)
def test_other_settings_are_refused_even_for_other_slides(slides, out, options, message):
    extract_slides({"a": slides["a"]}, out, Settings())
    with pytest.raises(InputError, match=rf"a\.h5: made with {message}"):
        extract_slides({"b": slides["b"]}, out, Settings(**options))
    assert not (out / "b.h5").exists()


def test_overwriting_warns_of_other_settings_that_remain(slides, out, caplog):
    extract_slides(slides, out, Settings())
    extract_slides({"a": slides["a"]}, out, Settings(tissue="all", overwrite=True))
    assert "b.h5: made with other settings" in caplog.text
    with pytest.raises(InputError, match=r"^\S+b\.h5: made with tissue rule default"):
        extract_slides(slides, out, Settings(tissue="all"))


def test_a_table_gives_one_slides_scale_and_a_change_of_scale_is_noticed(tmp_path, out):
    paths = {name: small_slide(tmp_path / f"{name}.svs", mpp=None) for name in "ab"}
    result = extract_slides(paths, out, Settings(mpp=0.5), slide_mpp={"b": 1.0})

    stated = [(row.mpp, row.mpp_source, row.n_patches) for row in result.slides]
    assert stated == [(0.5, "--mpp", 2), (1.0, "table", 8)]
    assert extract_slides(paths, out, Settings()).n_reused == 2
    with pytest.raises(InputError, match=r"b\.h5: made with the slide at 1 µm/px, not 0.5"):
        extract_slides(paths, out, Settings(mpp=0.5))


def test_a_damaged_feature_file_is_redone(slides, out):
    expected = read_bag(extract_slides(slides, out, Settings()).files["a"]).features
    os.truncate(out / "a.h5", 3000)
    assert extract_slides(slides, out, Settings()).n_reused == 1
    assert_array_equal(read_bag(out / "a.h5").features, expected)


@pytest.mark.parametrize("name", ["a.h5", "slides.csv"])
def test_a_file_of_the_users_own_is_not_replaced(slides, out, name):
    write_bag(out / name, np.ones((1, 4)), None, FeatureDefinition(4))
    before = (out / name).read_bytes()
    with pytest.raises(InputError, match=rf"{name}: .*not .*slidesurv"):
        extract_slides(slides, out, Settings())
    assert (out / name).read_bytes() == before


def test_a_models_features_are_reproduced_or_refused(tmp_path, slides):
    paper = Settings(recipe="paper", patch_mpp=0.9, normalisation="maskhit-2023")
    first = extract_slides(slides, tmp_path / "1", paper)
    wanted = first.definition

    second = extract_slides(slides, tmp_path / "2", Settings(), definition=wanted)

    assert second.definition == wanted
    assert_array_equal(read_bag(second.files["a"]).features, read_bag(first.files["a"]).features)
    with pytest.raises(InputError, match="encoder weights"):
        Extractor(tmp_path / "3", Settings(), replace(wanted, weights_sha256="0" * 64))
    with pytest.raises(InputError, match="cannot score slides"):
        Extractor(tmp_path / "3", Settings(), FeatureDefinition(512))


def test_slides_can_be_fed_one_at_a_time_and_then_dropped(tmp_path, slides, out):
    slides["blank"] = small_slide(tmp_path / "blank.svs", regions=[])
    slides["unscaled"] = small_slide(tmp_path / "unscaled.svs", mpp=None)
    with Extractor(out, Settings()) as extractor:
        for slide_id, path in slides.items():
            assert not extractor.is_done(slide_id)
            extractor.extract({slide_id: path})
            path.unlink()
    assert list(read_slide_table(out)) == sorted(slides)

    with Extractor(out, Settings()) as extractor:
        assert list(filter(extractor.is_done, slides)) == ["a", "b", "blank"]
    with Extractor(out, Settings(tissue="all", overwrite=True)) as extractor:
        assert not any(map(extractor.is_done, slides))


@pytest.mark.parametrize("slide_id", ["../a", "/a", "a/../../b", ""])
def test_an_id_cannot_leave_the_folder(slides, out, slide_id):
    with pytest.raises(InputError, match="must be a path below"):
        extract_slides({slide_id: slides["a"]}, out / "deep", Settings())


def test_a_large_files_fingerprint_sees_both_its_ends_and_its_length(tmp_path):
    path, seen = tmp_path / "large.svs", set()
    with path.open("wb", buffering=0) as file:
        for position in (2**27, 0, 2**27 - 1, 2**27 + 1):
            file.seek(position)
            file.write(b"x")
            seen.add(survey.fingerprint(path))
    assert len(seen) == 4


@given(st.lists(st.integers(0, 40)), st.integers(1, 33))
def test_batches_are_full_and_keep_every_patch_in_order(lengths, size):
    rows = np.arange(sum(lengths))
    batches = [
        np.concatenate(parts) for parts in _rebatch(np.split(rows, np.cumsum(lengths)), size)
    ]
    assert [list(batch) for batch in batches] == [list(rows[at : at + size]) for at in rows[::size]]


@pytest.mark.cuda
def test_cuda_extraction_agrees_with_the_cpu(tmp_path, monkeypatch):
    monkeypatch.undo()  # Real workers, and more than one.
    monkeypatch.setattr(crew, "THREADS_PER_WORKER", 2)
    random_network(tmp_path / "weights")
    paths = {f"s{rows}": small_slide(tmp_path / f"{rows}.svs", 20, rows) for rows in (1, 3, 15)}
    options = {"encoder_weights": tmp_path / "weights", "workers": 4}
    cpu = extract_slides(
        paths, tmp_path / "cpu", Settings(device="cpu", precision="fp32", **options)
    )
    gpu = extract_slides(paths, tmp_path / "gpu", Settings(device="cuda", **options))
    for slide_id in paths:
        expected, found = read_bag(cpu.files[slide_id]), read_bag(gpu.files[slide_id])
        assert found.info.attributes["precision"] == "fp16"
        assert_array_equal(found.coords, expected.coords)
        errors = np.linalg.norm(found.features - expected.features, axis=1)
        assert errors.max() < 5e-3 * np.linalg.norm(expected.features, axis=1).mean()
