"""DeepAttnMISL (Yao et al. 2020): attention over the means of fixed clusters of patches."""

import warnings
from typing import Literal

import torch
from torch import Tensor, nn

from slidesurv.models.abmil import dense
from slidesurv.models.avgpool import risk_layer
from slidesurv.models.pooling import PoolingModel


class DeepAttnMISL(PoolingModel):
    """One set of centres serves all patients. ``prepare`` fits them before training."""

    centres: Tensor

    def __init__(
        self,
        width: int,
        clusters: int = 8,
        *,
        dropout: float = 0.0,
        risk_init: Literal["zero", "uniform"] = "uniform",
    ) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(clusters, width))
        self.embed = dense(width, 64, 0.0)
        self.attention = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 1, bias=False))
        self.output = nn.Sequential(dense(64, 32, dropout), risk_layer(32, risk_init))

    def prepare(self, patches: Tensor) -> None:
        """Fit the centres by K-means to a sample [n, width] of training patients' patches."""
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning
        from threadpoolctl import threadpool_limits

        kmeans = KMeans(len(self.centres), n_init=3, random_state=int(torch.randint(2**31, ())))
        # Its sums depend on the number of threads. Fewer distinct patches than clusters is fine.
        with threadpool_limits(1), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            kmeans.fit(patches.cpu().numpy())
        self.centres.copy_(torch.from_numpy(kmeans.cluster_centers_))

    def patch_terms(self, features: Tensor, neighbours: Tensor | None) -> tuple[Tensor, Tensor]:
        closeness = 2 * self.centres @ features.mT - self.centres.square().sum(1, keepdim=True)
        logits = torch.full_like(closeness, -torch.inf)
        logits.scatter_(1, closeness.argmax(1, keepdim=True), 0.0)
        # The mean of a channel of ones tells an empty cluster from one whose mean is zero.
        return logits, nn.functional.pad(self.embed(features), (0, 1), value=1.0)

    def risk(self, pooled: Tensor) -> Tensor:
        means, empty = pooled[..., :-1], pooled[..., -1:] == 0
        weights = self.attention(means).masked_fill(empty, -torch.inf).softmax(1)
        return self.output((weights * means).sum(1))[:, 0]
