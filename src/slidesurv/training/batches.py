"""The tensors of each training step, for a stack of models."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slidesurv.training.graph import subgraph
from slidesurv.training.jobs import Job, TrainingData
from slidesurv.training.member import Member
from slidesurv.training.sampling import seed_of, training_blocks

#: Bag noise is chosen among this many stored vectors: drawing it afresh would hold up a GPU.
_NOISE_VECTORS = 4096


def batches(
    jobs: Sequence[Job], members: Sequence[Member], data: TrainingData, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor | None, Tensor, Tensor]]:
    """Features [models, patients, patches, width], neighbours, times and events, without end.

    The features are ``Member.scaled`` ones, plus one vector of noise for each bag.
    """
    bank, device, job = data.bank, members[0].mean.device, jobs[0]
    scale = torch.stack([member.scale for member in members])[:, None, None]
    shift = -torch.stack([member.mean for member in members])[:, None, None] * scale
    # A constant feature has a scale of 0, and noise on it would only be something to overfit.
    noise_scale = job.candidate.bag_noise * (scale > 0)
    as_stored = not (shift.any() or noise_scale.any() or (scale != 1).any())
    vectors = _noise_vectors(bank.width, device)

    for blocks in zip(*(_blocks(each, data) for each in jobs), strict=True):
        rows, *others = (np.stack(part, axis=1) for part in zip(*blocks, strict=True))
        on_device = (torch.from_numpy(part).to(device) for part in others)
        for chosen, features, time, event, noise in zip(
            rows, bank.take_each(rows, device), *on_device, strict=True
        ):
            if not as_stored:
                offset = torch.addcmul(shift, vectors[noise], noise_scale)
                # In single precision, since a mean can be far larger than the spread about it.
                in_place = features.dtype == scale.dtype and not features.requires_grad
                out = features if in_place else None
                features = torch.addcmul(offset, features, scale, out=out)
            neighbours = None
            if job.method.hops:
                neighbours = torch.from_numpy(subgraph(chosen[0], bank.neighbours)).to(device)
            yield features.to(dtype), neighbours, time, event


@lru_cache(maxsize=1)
def _noise_vectors(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(width)
    return torch.randn(_NOISE_VECTORS, 1, width, generator=generator).to(device)


def _blocks(job: Job, data: TrainingData) -> Iterator[tuple[NDArray[Any], ...]]:
    """One job's rows, times, events and choices of noise, for a block of steps at a time."""
    # The loss sees only the order of times, so noise on ranks means the same in every cohort.
    ranks = np.sort(data.time[job.train]).searchsorted(data.time) / len(job.train)
    rng = np.random.default_rng(seed_of(job.seed, "noise"))
    for patients, rows in training_blocks(
        data.bank,
        job.train,
        batch=job.batch_patients,
        patches=job.candidate.train_patches,
        regions=job.method.hops > 0,
        seed=seed_of(job.seed, "batches"),
    ):
        time = rng.normal(ranks[patients], job.candidate.time_noise).astype(np.float32)
        yield rows, time, data.event[patients], rng.integers(_NOISE_VECTORS, size=patients.shape)
