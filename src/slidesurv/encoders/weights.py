"""Finding an encoder's weights, reading them, and telling one set from another."""

import hashlib
import logging
import os
import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from slidesurv.encoders.presets import Preset
from slidesurv.errors import InputError

_log = logging.getLogger(__name__)

Tensors = Iterator[tuple[str, NDArray[np.float32]]]

_CLASSIFIERS = ("fc.", "head.")


def locate_weights(preset: Preset, local: Path | None) -> Path:
    """The user's file, else the Hub's cached copy, else a download."""
    if local is not None:
        local = local.expanduser()
        path = local / preset.weights_file if local.is_dir() else local
        if not path.is_file():
            raise InputError(f"--encoder-weights {path}: there is no such file.\nCheck the path.")
        return path.absolute()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    constants.HF_HUB_DISABLE_TELEMETRY = True  # The caller may have imported it before.
    cached = try_to_load_from_cache(preset.repository, preset.weights_file)
    if isinstance(cached, str):
        return Path(cached)
    _log.info("Downloading the encoder %s from the Hugging Face Hub, once.", preset.repository)
    try:
        return Path(hf_hub_download(preset.repository, preset.weights_file))
    except Exception as error:  # noqa: BLE001 - its transports have no error class in common
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"--encoder {preset.name}: its weights could not be downloaded: {reason}\n"
            f"Check the connection, or fetch {preset.weights_file} from "
            f"https://huggingface.co/{preset.repository} on another computer and pass it as "
            "--encoder-weights FILE."
        ) from None


def read_tensors(path: Path) -> Tensors:
    """The weights that bear on features, in order of name, from safetensors or a state dict."""
    try:
        for name, tensor in _stored_tensors(path):
            if not name.startswith(_CLASSIFIERS) and not name.endswith("num_batches_tracked"):
                yield name, np.ascontiguousarray(tensor, np.float32)
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        struct.error,
        *(OSError, EOFError, RuntimeError, LookupError, ValueError, TypeError, AttributeError),
    ):
        raise InputError(
            f"{path}: cannot be read as an encoder's weights.\n"
            "Fetch it again. It must be a .safetensors file, or a PyTorch state dict of tensors."
        ) from None


def _stored_tensors(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if is_safetensors:
        with safetensors.safe_open(path, "numpy") as stored:
            names = sorted(stored.keys())
            if all(stored.get_slice(name).get_dtype() != "BF16" for name in names):
                yield from ((name, stored.get_tensor(name)) for name in names)
                return
    import torch
    from safetensors.torch import load_file

    state: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    # A checkpoint wraps its state dict, and DataParallel prefixes the names.
    state = {name.removeprefix("module."): t for name, t in state.get("state_dict", state).items()}
    yield from ((name, state[name].detach().float().numpy()) for name in sorted(state))


def weights_sha256(path: Path) -> str:
    """A hash of the tensors' names, shapes and values, whatever kind of file holds them."""
    digest = hashlib.sha256()
    for name, tensor in read_tensors(path):
        digest.update(f"{name} {tensor.shape}".encode())
        digest.update(tensor.data)
    return digest.hexdigest()
