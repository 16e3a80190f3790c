import pytest
import torch

from slidesurv.models.dropout import Dropout


@pytest.mark.parametrize("rate", [0.1, 0.95])
def test_every_position_is_dropped_at_the_rate_and_independently(rate):
    torch.manual_seed(0)
    dropout = Dropout(rate)
    draws = torch.stack([dropout(torch.ones(40)) for _ in range(4000)])
    dropped = (draws == 0).double()
    assert dropped.mean(0) == pytest.approx([rate] * 40, abs=0.02)
    assert draws.mean().item() == pytest.approx(1, abs=0.04)
    assert (dropped.T.corrcoef() - torch.eye(40)).abs().max() < 0.08


def test_nothing_is_dropped_when_scoring():
    values = torch.randn(9)
    assert torch.equal(Dropout(0.9).eval()(values), values)
