"""The Cox loss: equation 7 of the paper, with tied times."""

from typing import Literal

import torch
from torch import Tensor


def cox_loss(
    risk: Tensor, time: Tensor, event: Tensor, *, ties: Literal["efron", "breslow"] = "efron"
) -> Tensor:
    """The negative log partial likelihood per event, over the last axis.

    ``risk`` (higher is worse), ``time`` and ``event`` (true when observed) share one shape
    ``[..., patients]``, and the loss has shape ``[...]``. A risk set is everyone whose time is at
    least the event's. ``breslow`` is equation 7 as written; ``efron``, R's default, lets tied
    events leave the risk set by degrees. Without events, the loss and its gradient are 0.
    The result is in single precision or better.
    """
    if not risk.shape == time.shape == event.shape:
        raise ValueError(
            f"risk {tuple(risk.shape)}, time {tuple(time.shape)} and event {tuple(event.shape)} "
            "must have one shape"
        )
    countdown, order = (-time).sort(-1)
    risk = risk.to(torch.promote_types(risk.dtype, torch.float32)).gather(-1, order)
    event = event.gather(-1, order).to(risk.dtype)

    last_tied = torch.searchsorted(countdown, countdown, right=True) - 1
    log_at_risk = risk.logcumsumexp(-1).gather(-1, last_tied)
    if ties == "efron":
        log_at_risk = log_at_risk + _efron_correction(risk - log_at_risk, event, last_tied)
    return (event * (log_at_risk - risk)).sum(-1) / event.sum(-1).clamp_min(1)


def _efron_correction(log_share: Tensor, event: Tensor, last_tied: Tensor) -> Tensor:
    """The l-th of d tied events sees a risk set less l/d of the tied events' share of it."""

    def over_ties(values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add(-1, last_tied, values).gather(-1, last_tied)

    events_so_far = event.cumsum(-1)
    rank = (events_so_far.gather(-1, last_tied) - events_so_far) * event
    gone = rank / over_ties(event).clamp_min(1)
    return torch.log1p(-gone * over_ties(event * log_share.exp()))
