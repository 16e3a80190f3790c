import pytest

from slidesurv.encoders import devices
from slidesurv.errors import InputError

TWO = ("cuda:0", "cuda:1")


@pytest.mark.parametrize(
    ("name", "gpus", "expected"),
    [
        ("auto", (), ("cpu",)),
        ("auto", TWO, TWO),
        ("CUDA", TWO, TWO),
        ("cuda:1", TWO, ("cuda:1",)),
        ("cpu", TWO, ("cpu",)),
        ("cpu:0", TWO, ("cpu",)),
    ],
)
def test_names_resolve(monkeypatch, name, gpus, expected):
    monkeypatch.setattr(devices, "cuda_devices", lambda: gpus)
    assert devices.resolve_devices(name) == expected


@pytest.mark.parametrize(
    ("name", "gpus", "message"),
    [
        ("cuda", (), "finds no NVIDIA GPU"),
        ("cuda:2", TWO, "finds cuda:0, cuda:1"),
        ("gpu", TWO, "Choose from auto"),
        ("meta", (), "Choose from auto"),
    ],
)
def test_a_missing_device_is_named(monkeypatch, name, gpus, message):
    monkeypatch.setattr(devices, "cuda_devices", lambda: gpus)
    with pytest.raises(InputError, match=f"(?s)--device {name}.*{message}"):
        devices.resolve_devices(name)
