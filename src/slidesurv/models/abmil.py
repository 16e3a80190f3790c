"""Gated-attention multiple-instance learning (Ilse et al. 2018), sized as in Patch-GCN's study."""

from typing import Literal

from torch import Tensor, nn

from slidesurv.models.avgpool import risk_layer
from slidesurv.models.dropout import Dropout
from slidesurv.models.pooling import PoolingModel


class GatedAttention(nn.Module):
    """Attention logits [bags, 1, patches] from a tanh branch gated by a sigmoid branch."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.content = nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), Dropout(0.25))
        self.gate = nn.Sequential(nn.Linear(width, hidden), nn.Sigmoid(), Dropout(0.25))
        self.score = nn.Linear(hidden, 1, bias=False)

    def forward(self, values: Tensor) -> Tensor:
        return self.score(self.content(values) * self.gate(values)).mT


def dense(width: int, hidden: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(inplace=True), Dropout(dropout))


class ABMIL(PoolingModel):
    def __init__(
        self, width: int, *, dropout: float = 0.0, risk_init: Literal["zero", "uniform"] = "uniform"
    ) -> None:
        super().__init__()
        self.embed = dense(width, 512, 0.25)
        self.attention = GatedAttention(512, 256)
        self.output = nn.Sequential(
            Dropout(dropout), dense(512, 256, 0.25), risk_layer(256, risk_init)
        )

    def patch_terms(self, features: Tensor, neighbours: Tensor | None) -> tuple[Tensor, Tensor]:
        values = self.embed(features)
        return self.attention(values), values

    def risk(self, pooled: Tensor) -> Tensor:
        return self.output(pooled[:, 0])[:, 0]
