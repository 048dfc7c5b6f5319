"""int8 weights: their rounding and their products, on each instruction set."""

import pytest
import torch
import torch.nn.functional as F

from k3_kernels.linear import cpu, int8, reference
from tests.kernels.checks import assert_close, exact, fenced, random
from tests.kernels.test_cpu_paths import CPU

pytestmark = pytest.mark.cpu_kernels


def q8_0(weight):
    """The values that GGUF's Q8_0 keeps: an fp16 scale of max / 127 for each 32."""
    groups = weight.float().unflatten(1, (-1, 32))
    step = groups.abs().amax(2, keepdim=True) / 127
    return ((groups / step).round() * step.half()).flatten(1)


def test_the_format_on_known_values(isa_kernels):
    rows = [[2, -1, 1 / 128, 3 / 128, -2 + 1 / 64], [-4, 4, 0.1], []]
    weight = torch.stack([F.pad(torch.tensor(row), (0, 5 - len(row))) for row in rows]).bfloat16()
    for values, scales, columns in (int8.quantize(weight), cpu.quantize(weight, "int8")):
        assert (scales.flatten().tolist(), columns) == ([-1 / 64, 1 / 32, 0], 5)
        assert values[:, :5].tolist() == [[-128, 64, 0, -2, 127], [-128, 127, 3, 0, 0], [0] * 5]
        assert not values[:, 5:].any()


@pytest.mark.parametrize("columns", [1, 31, 32, 45, 1100])
def test_rounding_matches_the_reference(isa_kernels, dtype, columns):
    sizes = torch.logspace(-42, 37, 80)[:, None]
    weight = fenced(torch.randn(80, columns) * sizes, CPU, dtype)
    ours, expected = cpu.quantize(weight, "int8"), int8.quantize(weight)
    assert torch.equal(ours.scales, expected.scales)
    assert torch.equal(ours.values, expected.values)


@pytest.mark.parametrize("tails", [1, 3], ids=["normal", "heavy"])
def test_rounding_is_at_least_as_close_as_q8_0(isa_kernels, tails):
    weight = (torch.randn(500, 2048) ** tails / 50).bfloat16()
    ours, theirs = int8.decode(cpu.quantize(weight, "int8")) - weight, q8_0(weight) - weight
    assert 0 < ours.norm() < theirs.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_damaged_weight_shows_in_its_own_output(isa_kernels, value):
    weight = torch.randn(4, 70)
    weight[2, 40] = value
    out = isa_kernels.linear(torch.ones(1, 70), cpu.quantize(weight, "int8"))
    assert out.isnan().tolist() == [[False, False, True, False]]


@pytest.mark.parametrize("invariant", [False, True])
def test_products(isa_kernels, dtype, invariant):
    for outputs, inputs in [(29, 45), (150, 1100)]:
        weight = int8.quantize(torch.randn(outputs, inputs))
        scales = exact(weight.scales).repeat_interleave(32, 1)
        values = (exact(weight.values) * scales)[:, :inputs]
        weight = weight._replace(scales=fenced(weight.scales, CPU))
        for tokens in (1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 33, 330):
            x = random(tokens, inputs, device=CPU, dtype=dtype)
            expected = exact(x) @ values.T
            assert_close(cpu.linear(x, weight, invariant=invariant), expected, dtype)
            assert_close(reference.linear(x, weight), expected, dtype)


def test_a_weight_that_the_kernel_would_misread_is_refused():
    x, weight = torch.ones(2, 40), int8.quantize(torch.ones(3, 40))
    for message, changed in {
        "x has shape": weight._replace(columns=41),
        "values has shape": weight._replace(values=weight.values[:, :40]),
        "scales is torch.float32": weight._replace(scales=weight.scales.float()),
    }.items():
        with pytest.raises(ValueError, match=message):
            cpu.linear(x, changed)
