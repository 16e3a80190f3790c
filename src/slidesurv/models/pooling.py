"""Softmax pooling over patches, which every built-in model is a case of."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class SoftmaxPool:
    """Softmax-weighted sums over some of a bag's patches.

    Adding the pools of a bag's parts gives the pool of the bag exactly, so a bag of any size is
    scored in bounded memory.
    """

    peak: Tensor  # [bags, heads, 1]
    total: Tensor  # [bags, heads, 1]
    weighted: Tensor  # [bags, heads, channels]

    @classmethod
    def of(cls, logits: Tensor, values: Tensor) -> Self:
        """Pool values [bags, patches, channels] by logits [bags, heads, patches].

        A logit of -inf leaves a patch out of that head.
        """
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        peak = logits.detach().amax(-1, keepdim=True).clamp_min(torch.finfo(logits.dtype).min)
        weights = (logits - peak).exp()
        return cls(peak, weights.sum(-1, keepdim=True), weights.to(values.dtype) @ values)

    def __add__(self, other: Self) -> Self:
        peak = torch.maximum(self.peak, other.peak)
        mine, theirs = (self.peak - peak).exp(), (other.peak - peak).exp()
        return type(self)(
            peak,
            mine * self.total + theirs * other.total,
            mine * self.weighted + theirs * other.weighted,
        )

    def mean(self) -> Tensor:
        """[bags, heads, channels]; zeros for a head with no patch."""
        # A head with any patch has a total of at least exp(0). A bound of 1 would stop gradients.
        return self.weighted / self.total.clamp_min(0.5)


class PoolingModel(nn.Module):
    """A model that weighs patches by softmax and maps the weighted means to a risk.

    Any module from ``[bags, patches, width]`` to ``[bags]`` can be trained. One that is split
    into these two methods is also scored piece by piece.
    """

    def patch_terms(self, features: Tensor, neighbours: Tensor | None) -> tuple[Tensor, Tensor]:
        """Logits [bags, heads, patches] and values [bags, patches, channels]."""
        raise NotImplementedError

    def risk(self, pooled: Tensor) -> Tensor:
        """Risks [bags], higher being worse, from weighted means [bags, heads, channels]."""
        raise NotImplementedError

    def forward(self, features: Tensor, neighbours: Tensor | None = None) -> Tensor:
        return self.risk(SoftmaxPool.of(*self.patch_terms(features, neighbours)).mean())
