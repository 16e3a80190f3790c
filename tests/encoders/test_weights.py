import json
import os
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from slidesurv.encoders import weights
from slidesurv.encoders.presets import find_preset
from slidesurv.encoders.weights import locate_weights, weights_sha256
from slidesurv.errors import InputError

STATE = {"conv.weight": torch.arange(6.0).view(2, 3), "bn.bias": torch.ones(2)}


def test_the_hash_follows_the_tensors_and_not_the_file(tmp_path):
    save_file(STATE, tmp_path / "plain")
    save_file({name: t.bfloat16() for name, t in STATE.items()}, tmp_path / "narrow")
    extras = {"fc.2.weight": torch.ones(3), "bn.num_batches_tracked": torch.tensor(5)}
    torch.save(STATE | extras, tmp_path / "with-head")
    torch.save({"state_dict": {f"module.{k}": t for k, t in STATE.items()}}, tmp_path / "wrapped")
    assert len({weights_sha256(path) for path in tmp_path.iterdir()}) == 1

    save_file(STATE | {"bn.bias": torch.tensor([1, 1.000001])}, tmp_path / "other-value")
    save_file(STATE | {"bn.bias": torch.ones(1, 2)}, tmp_path / "other-shape")
    assert len({weights_sha256(path) for path in tmp_path.iterdir()}) == 3


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("<html>Sign in</html>"),
        lambda path: path.touch(),
        lambda path: (save_file(STATE, path), os.truncate(path, 100)),
        lambda path: torch.save(torch.nn.Linear(1, 1), path),
        lambda path: torch.save([1, 2], path),
    ],
)
def test_a_file_that_holds_no_weights_is_named(tmp_path, write):
    write(tmp_path / "odd.pth")
    with pytest.raises(InputError, match=r"odd\.pth: cannot be read as an encoder's weights"):
        weights_sha256(tmp_path / "odd.pth")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="gone: there is no such file"):
        locate_weights(find_preset("resnet18"), tmp_path / "gone")


def test_large_weights_are_hashed_once_until_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(weights, "read_tensors", reading := Mock(wraps=weights.read_tensors))
    save_file(STATE, path := tmp_path / "w")
    first, before = weights_sha256(path), path.stat()
    assert (weights_sha256(path), reading.call_count) == (first, 1)

    save_file(STATE | {"bn.bias": torch.zeros(2)}, tmp_path / "new")
    os.utime(tmp_path / "new", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "new").replace(path)
    assert weights_sha256(path) != first


def test_shards_and_a_model_file_hold_the_same_weights_as_one_file(tmp_path):
    state = STATE | {"scale": torch.tensor(2.0), "head.norm.weight": torch.ones(1)}
    save_file(state, tmp_path / "whole")
    embedded = {weights.EMBEDDED + name: tensor for name, tensor in state.items()}
    save_file(embedded | {"member": torch.ones(1)}, tmp_path / "model")
    for name, tensor in state.items():
        save_file({name: tensor}, tmp_path / name)
    index = {"weight_map": {name: name for name in state}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    for path in locate_weights(find_preset("resnet18"), tmp_path), tmp_path / "model":
        assert weights_sha256(path) == weights_sha256(tmp_path / "whole")
        torch.testing.assert_close(weights.map_tensors(path), state)
    (tmp_path / "scale").unlink()
    with pytest.raises(InputError, match="lacks scale, a part of the weights"):
        locate_weights(find_preset("resnet18"), tmp_path)
