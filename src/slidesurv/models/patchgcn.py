"""Patch-GCN (Chen et al. 2021): graph convolutions over each patch's spatial neighbours."""

from typing import Literal

import torch
from torch import Tensor, nn

from slidesurv.models.abmil import GatedAttention, dense
from slidesurv.models.avgpool import risk_layer
from slidesurv.models.dropout import Dropout
from slidesurv.models.pooling import PoolingModel

#: The number of convolutions, and so how many edges away a patch can feel another.
HOPS = 3


class GENConv(nn.Module):
    """DeeperGCN's convolution with softmax aggregation and a learned temperature.

    ``neighbours [bags, patches, k]`` gives the positions in its own bag of the patches that send
    to each patch, with -1 for none.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width, bias=False),
            nn.LayerNorm(2 * width),
            nn.ReLU(inplace=True),
            nn.Linear(2 * width, width, bias=False),
        )

    def forward(self, nodes: Tensor, neighbours: Tensor) -> Tensor:
        bags, patches, width = nodes.shape
        messages = nodes.flatten(0, 1).relu() + 1e-7
        # A missing neighbour is an extra node, with an empty message and no weight.
        first = torch.arange(bags, device=nodes.device)[:, None, None] * patches
        senders = torch.where(neighbours < 0, bags * patches, neighbours + first).flatten()

        def by_edge(values: Tensor, missing: float) -> Tensor:
            padded = nn.functional.pad(values, (0, 0, 0, 1), value=missing)
            return padded.index_select(0, senders).view(bags, patches, -1, width)

        weights = by_edge(self.temperature * messages, -1e30).softmax(2)
        return self.mlp(nodes + (weights * by_edge(messages, 0.0)).sum(2))


class PatchGCN(PoolingModel):
    def __init__(
        self, width: int, *, dropout: float = 0.0, risk_init: Literal["zero", "uniform"] = "uniform"
    ) -> None:
        super().__init__()
        self.embed = dense(width, 128, 0.25)
        self.convolutions = nn.ModuleList(GENConv(128) for _ in range(HOPS))
        self.norms = nn.ModuleList(nn.LayerNorm(128) for _ in range(HOPS - 1))
        self.layer_dropout = Dropout(0.1)
        self.mix = dense(512, 512, 0.25)
        self.attention = GatedAttention(512, 512)
        self.output = nn.Sequential(
            Dropout(dropout), dense(512, 512, 0.0), risk_layer(512, risk_init)
        )

    def patch_terms(self, features: Tensor, neighbours: Tensor | None) -> tuple[Tensor, Tensor]:
        if neighbours is None:
            raise ValueError("Patch-GCN needs each patch's neighbours")
        first, *others = self.convolutions
        states = [self.embed(features)]
        states.append(first(states[0], neighbours))
        for convolution, norm in zip(others, self.norms, strict=True):
            update = norm(convolution(states[-1], neighbours)).relu()
            states.append(self.layer_dropout(states[-1] + update))
        values = self.mix(torch.cat(states, -1))
        return self.attention(values), values

    def risk(self, pooled: Tensor) -> Tensor:
        return self.output(pooled[:, 0])[:, 0]
