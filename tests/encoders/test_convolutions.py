import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from slidesurv.encoders.convolutions import Direct, Winograd, fastest_convolution

small = st.integers(1, 3)


@given(small, st.integers(1, 20), st.integers(1, 20), small, small, st.booleans())
def test_winograd_equals_a_convolution_in_double(n, n_in, n_out, rows, columns, with_residual):
    torch.manual_seed(0)
    x = torch.randn(n, 7 * rows, 7 * columns, n_in).permute(0, 3, 1, 2)
    residual = torch.randn(n, 7 * rows, 7 * columns, n_out).permute(0, 3, 1, 2)
    weight, bias = torch.randn(n_out, n_in, 3, 3), torch.randn(n_out)
    exact = functional.conv2d(x.double(), weight.double(), bias.double(), padding=1)

    found = Winograd(weight, bias)(x, residual if with_residual else None)

    expected = (exact + residual * with_residual).relu()
    assert (found - expected).norm() < 1e-4 * exact.norm()
    assert found.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("dtype", "stride", "side", "kind"),
    [
        (torch.float32, 1, 14, Winograd),
        (torch.bfloat16, 1, 14, Direct),
        (torch.float32, 2, 14, Direct),
        (torch.float32, 1, 16, Direct),
    ],
)
def test_winograd_serves_only_where_it_is_right(dtype, stride, side, kind):
    direct = Direct(torch.ones(2, 2, 3, 3, dtype=dtype), torch.ones(2), stride, 1, True)
    assert type(fastest_convolution(direct, side)) is kind
