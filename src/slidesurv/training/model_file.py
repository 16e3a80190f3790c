"""The model that is handed over: one safetensors file, with no pickle and no patient's row."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import safetensors
import safetensors.torch
import torch

from slidesurv import files
from slidesurv.errors import InputError, require_known_format
from slidesurv.features.definition import FeatureDefinition
from slidesurv.settings import Settings, TimeUnit
from slidesurv.stats.arrays import Floats
from slidesurv.training.bank import Bank
from slidesurv.training.calibration import Calibration
from slidesurv.training.graph import Rows
from slidesurv.training.member import Member, score
from slidesurv.training.methods import Candidate, Method, methods_named
from slidesurv.training.novelty import Novelty

FORMAT_VERSION = 1
_KEY = "slidesurv_model"


class ModelCard(pydantic.BaseModel, frozen=True):
    """The file's JSON metadata."""

    format_version: int = FORMAT_VERSION
    method: str
    candidate: Candidate
    #: The training settings, which also give the network's shape.
    settings: dict[str, Any]
    features: FeatureDefinition
    #: ``member_weights @ (raw scores - member_offsets)`` is the score that is calibrated.
    member_offsets: tuple[float, ...]
    member_weights: tuple[float, ...]
    calibration: Calibration
    time_unit: TimeUnit | None
    endpoint: str | None
    n_patients: int
    n_events: int
    #: A hash of the data and settings, which tells whether training again would change anything.
    made_from: str


@dataclass(frozen=True, eq=False)
class SurvivalModel:
    card: ModelCard
    #: Each member's state dict.
    weights: Sequence[Mapping[str, torch.Tensor]]
    novelty: Novelty

    @property
    def method(self) -> Method:
        return methods_named([self.card.method])[0]

    def members(self, device: torch.device | str = "cpu") -> list[Member]:
        """The ensemble's networks with their feature scaling, ready to score."""
        card, method, members = self.card, self.method, []
        for weights in self.weights:
            with torch.random.fork_rng(devices=[]):
                network = method.build(
                    card.features.width, card.candidate.dropout, Settings(**card.settings)
                )
            member = Member(network, card.features.width, method.hops)
            member.load_state_dict(weights)
            members.append(member.to(device).eval())
        return members

    def score(
        self,
        bank: Bank,
        device: torch.device,
        patients: Rows | None = None,
        *,
        limit: int | None = None,
        seed: int = 0,
    ) -> Floats:
        """The standardised image score of some of a bank's patients, or of all."""
        patients = np.arange(len(bank.sizes)) if patients is None else patients
        raw = score(self.members(device), bank, patients, limit=limit, seed=seed)
        offsets = np.array(self.card.member_offsets)
        return np.array(self.card.member_weights) @ (raw - offsets[:, None])

    def save(self, path: Path) -> None:
        tensors = {
            f"members.{number}.{name}": value.contiguous()
            for number, weights in enumerate(self.weights)
            for name, value in weights.items()
        }
        for name, value in vars(self.novelty).items():
            tensors[f"novelty.{name}"] = torch.from_numpy(value).contiguous()
        metadata = {_KEY: self.card.model_dump_json()}
        files.write_bytes(path, safetensors.torch.save(tensors, metadata))


def read_card(path: Path) -> ModelCard:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            stored = json.loads((file.metadata() or {})[_KEY])
        require_known_format(path, stored["format_version"], FORMAT_VERSION)
        return ModelCard(**stored)
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file.") from None
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{path}: is not a slidesurv model, or is damaged.\n"
            "Give the .safetensors file that slidesurv train or slidesurv run wrote."
        ) from None


def load_model(path: str | Path) -> SurvivalModel:
    """Open a model file."""
    path = Path(path).expanduser()
    card = read_card(path)
    tensors = safetensors.torch.load(path.read_bytes())

    def below(prefix: str) -> dict[str, torch.Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    weights = [below(f"members.{number}.") for number in range(len(card.member_weights))]
    novelty = Novelty(**{name: value.numpy() for name, value in below("novelty.").items()})
    return SurvivalModel(card, weights, novelty)
