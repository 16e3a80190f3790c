"""Augmented patches that have been through the frozen trunk, and a bank that draws on them.

The pool depends on no outcome and on no other patient, so all models of a study share it.
"""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from slidesurv import files
from slidesurv.encoders.splitting import Tail, Trunk
from slidesurv.encoders.tuned import computing_in
from slidesurv.errors import InputError
from slidesurv.training.bank import Bank
from slidesurv.training.finetuning.pixels import PatientSlides, augmented
from slidesurv.training.graph import Rows
from slidesurv.training.sampling import seed_of

MOST_POOLED = 512
_BATCH = 16
#: The values that enter the tuned blocks at once. Backpropagation keeps about 20 times as many.
_CPU_VALUES, _GPU_VALUES = 2**22, 2**25
# Half precision would overflow on the few huge activations of some transformers.
_STORED = torch.bfloat16


@dataclass(frozen=True)
class Pool:
    """A file for each patient, of ``size`` activations."""

    folder: Path
    size: int

    def path(self, patient: int) -> Path:
        return self.folder / f"{patient}.safetensors"

    def require_room(self, n_patients: int, values_per_patch: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        needed = n_patients * self.size * values_per_patch * _STORED.itemsize
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise InputError(
                f"{self.folder.parent}: fine-tuning needs {needed / 1e9:,.1f} GB here for its "
                f"patches, and {free / 1e9:,.1f} GB are free.\n"
                "Choose an --out on a larger disk, or lower --finetune-epochs."
            )

    @torch.no_grad()
    def fill(
        self,
        path: Path,
        slides: PatientSlides,
        trunk: Trunk,
        dtype: torch.dtype,
        seed: int,
        threads: int,
    ) -> None:
        """Sample the patient's patches, and repeat one only when all have been taken."""
        rng, device = np.random.default_rng(seed_of(seed, slides.patient_id)), trunk.mean.device
        places = np.resize(rng.permutation(slides.n_patches), self.size)
        parts = []
        for pixels in slides.read(places, _BATCH, threads):
            changed = augmented(torch.from_numpy(pixels).to(device), rng)
            with computing_in(dtype, device):
                parts.append(trunk(changed).to("cpu", _STORED))
        stored = {"activations": torch.cat(parts).contiguous()}
        files.write_bytes(path, safetensors.torch.save(stored))

    def take(self, rows: Rows) -> Tensor:
        """Rows count through the patients in order."""
        taken = []
        for row in rows.tolist():
            patient, place = divmod(row, self.size)
            with safetensors.safe_open(self.path(patient), "pt") as file:
                taken.append(file.get_slice("activations")[place : place + 1])
        return torch.cat(taken)


class LiveBank(Bank):
    """A bank whose features a tail computes when they are drawn, so that they carry gradients.

    The Cox loss needs all of a step's patients at once. Only their features are kept: the tail
    runs on a chunk of patches at a time, and again on each in the backward pass.
    """

    def __init__(
        self,
        pool: Pool,
        patient_ids: Sequence[str],
        width: int,
        tail: Tail,
        blocks: int,
        dtype: torch.dtype,
    ) -> None:
        self.patient_ids, self.width = list(patient_ids), width
        self.sizes = np.full(len(patient_ids), pool.size)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self._pool, self._tail, self._dtype = pool, tail, dtype
        budget = _CPU_VALUES if tail.blank.is_cpu else _GPU_VALUES
        self.chunk = max(1, budget // (blocks * pool.take(self.starts[:1]).numel()))

    def take(self, rows: Rows, device: torch.device, *, once: bool = False) -> Tensor:
        distinct, repeats = np.unique(rows, return_inverse=True)
        *others, last = np.array_split(distinct, -(-len(distinct) // self.chunk))
        parts = [
            checkpoint(self._encode, some, device, use_reentrant=False, preserve_rng_state=False)
            for some in others
        ]
        # The backward pass starts with the last chunk, which so need not be computed twice.
        features = torch.cat([*parts, self._encode(last, device)])
        return features[torch.from_numpy(repeats.reshape(rows.shape)).to(device)]

    def take_each(self, steps: Rows, device: torch.device) -> Iterator[Tensor]:
        return (self.take(rows, device) for rows in steps)

    def _encode(self, rows: Rows, device: torch.device) -> Tensor:
        with computing_in(self._dtype, device):
            return self._tail(self._pool.take(rows).to(device))
