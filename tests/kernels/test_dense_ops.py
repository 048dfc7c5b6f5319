import pytest
import torch

from k3_kernels.activation import Activation
from tests.kernels import oracles
from tests.kernels.checks import assert_close, exact, fenced, random


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [(1, 1, 1), (1, 301, 1030), (3, 37, 75), (8, 96, 256), (19, 5, 33), (131, 203, 1100)],
)
def test_linear(kernels, device, dtype, weight_dtype, tokens, outputs, inputs):
    x = random(tokens, inputs, device=device, dtype=dtype)
    weight = random(outputs, inputs, device=device, dtype=weight_dtype)
    out = kernels.linear(x, weight)
    assert out.dtype == dtype
    assert_close(out, exact(x) @ exact(weight).T, dtype)


def test_linear_keeps_fp32_for_the_router(kernels, device):
    x = random(5, 200, device=device, dtype=torch.bfloat16)
    weight = random(23, 200, device=device, dtype=torch.bfloat16)
    out = kernels.linear(x, weight, torch.float32)
    assert_close(out, exact(x) @ exact(weight).T, torch.float32)


def test_no_tokens(kernels, device, dtype):
    x = torch.empty(0, 8, device=device, dtype=dtype)
    assert kernels.linear(x, torch.ones(3, 8, device=device, dtype=dtype)).shape == (0, 3)


@pytest.mark.parametrize("width", [1, 24, 333, 3584])
@pytest.mark.parametrize("scale", [1.0, 1e-3])
def test_rms_norm(kernels, device, dtype, width, scale):
    x = random(5, width, device=device, dtype=dtype, scale=scale)
    weight = torch.randn(width).to(device)
    assert_close(kernels.rms_norm(x, weight, 1e-5), oracles.norm(x, weight, 1e-5), dtype)


@pytest.mark.parametrize("caps", [(4.0, 25.0), (1.5, None), (None, None)])
@pytest.mark.parametrize("scale", [1e-3, 3.0, 300.0])
def test_activation(kernels, device, dtype, caps, scale):
    gate, up = (random(7, 1301, device=device, dtype=dtype, scale=scale) for _ in range(2))
    out = kernels.activate(gate, up, Activation(*caps))
    assert_close(out, oracles.activation(gate, up, *caps), dtype)


def test_nan_stays_in_its_row(kernels, device, dtype):
    x = fenced(torch.randn(9, 40).index_fill(0, torch.tensor([4]), torch.nan), device, dtype)
    weight = random(40, 40, device=device, dtype=torch.bfloat16)
    for out in (
        kernels.linear(x, weight),
        kernels.rms_norm(x, torch.ones(40, device=device), 1e-5),
        kernels.activate(x, x, Activation(4.0, 25.0)),
    ):
        assert out.isnan().any(1).tolist() == [row == 4 for row in range(9)]
