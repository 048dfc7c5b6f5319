"""int4 weights: their rounding and their integer products, on each instruction set."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.packed import FORMATS, random_matrix
from k3_kernels.activation import Activation
from k3_kernels.cpu_options import integer_experts
from k3_kernels.experts import Expert
from k3_kernels.formats import Matrix
from k3_kernels.formats.int4 import Int4
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.kernel_set import load_kernels
from k3_kernels.linear import cpu, int4, int8, reference
from k3_kernels.linear.rounded import cut
from tests.kernels.checks import assert_close, exact, fenced, random
from tests.kernels.test_cpu_paths import CPU

pytestmark = pytest.mark.cpu_kernels


def q4_0(weight):
    """The values that GGUF's Q4_0 keeps: an fp16 step of -peak / 8 for each 32."""
    groups = weight.float().unflatten(1, (-1, 32))
    step = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    return ((groups / step).round().clamp(-8, 7) * step.half()).flatten(1)


def any_weight(rows, columns):
    """Any bits at all, and what the manual says they stand for."""
    groups = -(-columns // 32)
    codes = torch.randint(16, (rows, groups, 32))
    steps, zeros = torch.randint(512, (rows, groups, 1)), torch.randint(128, (rows, groups, 1))
    scales = torch.rand(rows) / 1e4 + 1e-5
    values = (codes[..., 0::2] + 16 * codes[..., 1::2]).flatten(1).byte()
    grids = (128 * steps + zeros)[..., 0].to(torch.uint16)
    meant = exact(steps * (8 * codes - zeros)).flatten(1)[:, :columns] * exact(scales)[:, None]
    return int4.Int4Weight(fenced(values, CPU), fenced(grids, CPU), scales, columns), meant


def test_weights_that_lie_on_a_grid_are_kept(isa_kernels):
    codes = torch.arange(32) % 16
    groups = [360 * (8 * codes - 40), 7 * (8 * codes - 61), 0 * codes, 511 * (codes * 0 + 8)]
    weight = torch.cat(groups)[None] / 1024
    for rounded in (int4.quantize(weight), cpu.quantize(weight, "int4")):
        assert rounded.scales.tolist() == [1 / 1024]
        assert rounded.grids[0, :2].tolist() == [360 * 128 + 40, 7 * 128 + 61]
        assert rounded.values[0, :2].tolist() == [0x10, 0x32]
        assert torch.equal(int4.decode(rounded)[:, :96], weight[:, :96])
        torch.testing.assert_close(int4.decode(rounded), weight, rtol=0.01, atol=0)


@pytest.mark.parametrize("columns", [1, 31, 45, 512, 1100])
def test_rounding_matches_the_reference(isa_kernels, dtype, columns):
    sizes = torch.logspace(-44, 35, 80)[:, None]
    weight = fenced(torch.randn(80, columns) ** 3 * sizes, CPU, dtype)
    ours, expected = cpu.quantize(weight, "int4"), int4.quantize(weight)
    assert all(map(torch.equal, ours[:-1], expected[:-1]))


@pytest.mark.parametrize("tails", [1, 3], ids=["normal", "heavy"])
def test_rounding_is_closer_than_q4_0(isa_kernels, tails):
    weight = (torch.randn(100, 2048) ** tails / 50).bfloat16()
    ours, theirs = int4.decode(cpu.quantize(weight, "int4")) - weight, q4_0(weight) - weight
    assert 0 < ours.norm() < 0.9 * theirs.norm()


def test_activations_keep_eight_bits_beside_an_outlier():
    x = torch.randn(3, 320)
    x[:, 0] = torch.tensor([0, 100, -1000])
    error = (int4.round_activations(x) - x).abs().unflatten(1, (-1, 32)).amax(2)
    half_a_step = x.abs().unflatten(1, (-1, 32)).amax(2) / 127 / 2
    assert (error > 0).all()
    assert (error < 1.04 * half_a_step).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_damaged_weight_or_token_shows_in_its_own_output(isa_kernels, value):
    weight, x = torch.randn(3, 70), torch.ones(3, 70)
    weight[2, 40] = x[1, 69] = value
    x[2] = 0
    out = isa_kernels.linear(x, cpu.quantize(weight, "int4"))
    assert out.isfinite().tolist() == [[True, True, False], [False] * 3, [True, True, False]]
    assert not out[2, :2].any()


# Under one span, with a last span that overlaps, and of whole spans.
@pytest.mark.parametrize(("outputs", "inputs"), [(29, 45), (150, 1100), (13, 1024)])
def test_products(isa_kernels, dtype, outputs, inputs):
    weight, meant = any_weight(outputs, inputs)
    x = random(330, inputs, device=CPU, dtype=dtype)
    x *= torch.logspace(-2, 2, inputs)
    everything = isa_kernels.linear(x, weight)
    assert_close(everything, exact(int4.round_activations(x)) @ meant.T, dtype)
    assert_close(everything, reference.linear(x, weight), dtype)
    assert_close(everything, exact(x) @ meant.T, torch.bfloat16)
    for tokens in (1, 2, 7, 17, 65):
        assert torch.equal(isa_kernels.linear(x[-tokens:], weight), everything[-tokens:])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(isa_kernels, sign):
    x, sevens = torch.full((1, 512), float(sign)), torch.full((2, 256), 0x77, dtype=torch.uint8)
    grids = torch.full((2, 16), 511 * 128).to(torch.uint16)
    weight = int4.Int4Weight(sevens | 0xFF, grids, torch.ones(2), 512)
    assert isa_kernels.linear(x, weight)[0, 0] == pytest.approx(sign * 512 * 511 * 120, rel=1e-4)

    def sixes(rows, columns):
        scales = torch.full((rows, columns // 32), 127, dtype=torch.uint8)
        return Matrix(sevens[:1, : columns // 2].expand(rows, -1), scales, MXFP4)

    kernels = integer_experts(isa_kernels)
    experts = kernels.pack_experts([Expert(sixes(32, 512), sixes(32, 512), sixes(512, 32))], CPU)
    choice = torch.zeros(1, 1).int(), torch.ones(1, 1)
    out = kernels.run_experts(x / 3072, experts, *choice, Activation(None, None))
    assert out[0, 0] == pytest.approx(32 * 6 * sign * F.silu(x[0, 0]).item(), rel=1e-3)


def test_a_part_of_a_weight_is_a_view(isa_kernels):
    weight, meant = any_weight(40, 1700)
    for columns in (range(64, 704), range(1600, 1700)):
        part, x = cut(weight, range(7, 30), columns), torch.randn(3, len(columns))
        assert (
            part.values.untyped_storage().data_ptr() == weight.values.untyped_storage().data_ptr()
        )
        expected = exact(int4.round_activations(x)) @ meant[7:30, columns.start : columns.stop].T
        assert_close(isa_kernels.linear(x, part), expected, torch.float32)


@pytest.mark.parametrize("tokens", [1, 9, 40])
def test_joined_products_give_the_bits_of_separate_ones(isa_kernels, dtype, set_threads, tokens):
    set_threads(3)
    x = random(tokens, 700, device=CPU, dtype=dtype)
    plain = [torch.randn(rows, 700) for rows in (300, 5, 97, 150, 1, 30, 12, 200)]
    kinds = [int4.quantize, int8.quantize, torch.Tensor.bfloat16, torch.Tensor.float] * 2
    weights = [kind(weight) for kind, weight in zip(kinds, plain, strict=True)]
    joined = isa_kernels.linears(x, weights)
    set_threads(1)
    for out, weight in zip(joined, weights, strict=True):
        assert torch.equal(out, isa_kernels.linear(x, weight))


@pytest.mark.parametrize(("width", "inner"), [(32, 96), (1056, 544)])
@pytest.mark.parametrize("format", [MXFP4, Int4(32)], ids=["mxfp4", "int4"])
def test_experts_with_rounded_activations(isa_kernels, dtype, width, inner, format):
    def matrix(rows, columns):
        return random_matrix(format, rows, columns).map(lambda part: fenced(part, CPU))

    stored = [
        Expert(matrix(inner, width), matrix(inner, width), matrix(width, inner)) for _ in "abc"
    ]
    x, weights = random(70, width, device=CPU, dtype=dtype), torch.rand(70, 2)
    ids = torch.rand(70, 4).argsort()[:, :2].int()

    def run(kernels, tokens=slice(None)):
        experts = kernels.pack_experts(stored, CPU)
        return kernels.run_experts(
            x[tokens], experts, ids[tokens], weights[tokens], Activation(4, 25)
        )

    out, plain = run(integer_experts(isa_kernels)), load_kernels("reference", CPU)
    expected, unrounded = run(integer_experts(plain)), run(plain)
    assert torch.equal(run(integer_experts(isa_kernels), slice(5, 6)), out[5:6])
    assert_close(out, expected, torch.bfloat16)
    assert (out - unrounded).norm() < 0.02 * unrounded.norm()
    if dtype == torch.float32:
        # A hidden value that lies halfway may round either way, so the median is what agrees.
        errors = [(out - other).norm(dim=1).median() for other in (expected, unrounded)]
        assert errors[0] < 1e-3 * errors[1]


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"mxfp4", "int4"}))
def test_other_formats_keep_exact_activations(name):
    kernels = load_kernels("cpu", CPU)
    stored = [Expert(*(random_matrix(FORMATS[name], 128, 128) for _ in range(3)))]
    step = torch.zeros(3, 1).int(), torch.ones(3, 1), Activation(4, 25)
    x = random(3, 128, device=CPU, dtype=torch.float32)
    outs = (
        k.run_experts(x, k.pack_experts(stored, CPU), *step)
        for k in (kernels, integer_experts(kernels))
    )
    assert torch.equal(*outs)


def test_experts_whose_scales_differ_in_dtype_are_refused():
    gate, down = (random_matrix(Int4(32), 32, 32) for _ in range(2))
    expert = Expert(gate, gate._replace(scales=gate.scales.half()), down)
    with pytest.raises(ValueError, match="scales of one dtype"):
        integer_experts(load_kernels("cpu", CPU)).pack_experts([expert], CPU)


def test_a_weight_that_the_kernel_would_misread_is_refused():
    x, weight = torch.ones(2, 40), int4.quantize(torch.ones(3, 40))
    for message, changed in {
        "x has shape": weight._replace(columns=41),
        "values has shape": weight._replace(values=weight.values[:, :20]),
        "grids has shape": weight._replace(grids=weight.grids[:2]),
        "scales is torch.bfloat16": weight._replace(scales=weight.scales.bfloat16()),
    }.items():
        with pytest.raises(ValueError, match=message):
            cpu.linear(x, changed)
