"""Inputs that expose stray reads, and the one accuracy bound."""

import torch

# Relative to the result's root mean square. In bf16, a result is a few roundings of 2**-9 away.
BOUND = {torch.float32: 2e-5, torch.bfloat16: 8e-3}
FP8 = torch.float8_e4m3fn


def fenced(values, device, dtype=None):
    """A copy whose rows are not adjacent and lie among NaN (or, for bytes, 255)."""
    values = values.to(dtype or values.dtype)
    filler = torch.nan if values.is_floating_point() else 255
    *outer, width = values.shape
    room = torch.full(
        (outer[0] + 2, *outer[1:], width + 7), filler, dtype=values.dtype, device=device
    )
    view = room[1:-1, ..., 3 : 3 + width]
    view.copy_(values)
    return view


def random(*shape, device, dtype, scale=1.0):
    return fenced(torch.randn(shape) * scale, device, dtype)


def exact(tensor):
    return tensor.detach().cpu().double()


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_close(actual, expected, dtype):
    actual, expected = exact(actual), exact(expected)
    assert actual.shape == expected.shape
    assert actual.isfinite().all()
    size = expected.square().mean().sqrt()
    error = (actual - expected).abs()
    assert error.square().mean().sqrt() <= BOUND[dtype] * size
    assert (error <= 6 * BOUND[dtype] * (size + expected.abs())).all()
