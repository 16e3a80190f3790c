"""AvgPool: a linear risk of the mean patch, which is MHAttnSurv with uniform attention."""

from typing import Literal

from torch import Tensor, nn

from slidesurv.models.dropout import Dropout
from slidesurv.models.pooling import PoolingModel


class AvgPool(PoolingModel):
    def __init__(
        self, width: int, *, dropout: float = 0.0, risk_init: Literal["zero", "uniform"] = "uniform"
    ) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.output = risk_layer(width, risk_init)

    def patch_terms(self, features: Tensor, neighbours: Tensor | None) -> tuple[Tensor, Tensor]:
        return features.new_zeros(len(features), 1, features.shape[1]), features

    def risk(self, pooled: Tensor) -> Tensor:
        return self.output(self.dropout(pooled[:, 0]))[:, 0]


def risk_layer(width: int, init: Literal["zero", "uniform"]) -> nn.Linear:
    """The last layer of a baseline. It has no bias, which the Cox loss could not fit."""
    layer = nn.Linear(width, 1, bias=False)
    if init == "zero":
        nn.init.zeros_(layer.weight)
    return layer
