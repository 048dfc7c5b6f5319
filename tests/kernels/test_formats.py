"""Every packed format, through every kernel set, against an fp64 oracle."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.packed import FORMATS, random_parts, whole
from k3_kernels.activation import Activation
from k3_kernels.cpu_options import deterministic
from k3_kernels.experts import Expert
from k3_kernels.formats.int4 import SCALE_DTYPES, Int4
from k3_kernels.formats.nvfp4 import NVFP4
from tests.kernels import oracles
from tests.kernels.checks import assert_close, exact, fenced, random
from tests.kernels.oracles import packed_weight as oracle

CPU = torch.device("cpu")
every_format = pytest.mark.parametrize("name", FORMATS)
on_every_isa = pytest.mark.cpu_kernels


def random_weight(name, rows, columns):
    """A matrix whose rows lie apart, and what it stands for."""
    parts = random_parts(FORMATS[name], rows, columns)
    matrix = whole(FORMATS[name], parts)
    return matrix.map(lambda t: fenced(t, CPU) if t.ndim == 2 else t), oracle(matrix.format, parts)


def decoded_by(kernels, matrix, tokens):
    """Multiplies by the identity, so many tokens at a time."""
    rows = torch.eye(matrix.shape[1]).split(tokens)
    return torch.cat([kernels.linear(x, matrix) for x in rows]).T


@every_format
@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.exhaustive_on_triton(tokens=40)
@pytest.mark.exhaustive_on_triton(dtype=torch.bfloat16)
def test_linear(kernels, device, dtype, name, tokens):
    matrix, weight = random_weight(name, 21, 160)
    x = random(tokens, 160, device=device, dtype=dtype)
    placed = matrix.map(lambda part: part.to(device))
    assert_close(kernels.linear(x, placed), exact(x) @ weight.T, dtype)
    assert kernels.linear(x, placed, torch.float32).dtype == torch.float32


@pytest.mark.parametrize(
    ("gate", "down"),
    [("nvfp4", "int4-128-zeros"), ("int4-reordered", "nvfp4"), ("int4", "mxfp4")],
)
@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.exhaustive_on_triton(tokens=70)
@pytest.mark.exhaustive_on_triton(dtype=torch.bfloat16)
def test_experts(kernels, device, dtype, gate, down, tokens):
    roles = [(gate, 96, 160), (gate, 96, 160), (down, 160, 96)]
    experts = [[random_weight(*role) for role in roles] for _ in range(3)]
    x = random(tokens, 160, device=device, dtype=dtype)
    ids = torch.rand(tokens, 4).argsort(1)[:, :2].int()  # 3 is another rank's
    weights = torch.rand(tokens, 2)

    packed = kernels.pack_experts([Expert(*(m for m, _ in expert)) for expert in experts], device)
    out = kernels.run_experts(x, packed, ids.to(device), weights.to(device), Activation(4.0, 25.0))

    expected = torch.zeros(tokens, 160, dtype=torch.float64)
    for index, ((_, w1), (_, w3), (_, w2)) in enumerate(experts):
        hidden = oracles.activation(exact(x) @ w1.T, exact(x) @ w3.T, 4.0, 25.0)
        expected += (weights * (ids == index)).sum(1, keepdim=True) * (hidden @ w2.T)
    assert_close(out, expected, dtype)


@every_format
@pytest.mark.parametrize("rows", [range(8, 19), range(3, 21)], ids=str)
def test_a_rank_sees_its_own_rows_and_columns(name, rows):
    parts = random_parts(FORMATS[name], 21, 384)
    view = FORMATS[name].view(parts.__getitem__, rows, range(128, 256))
    expected = oracle(FORMATS[name], parts)[rows.start : rows.stop, 128:256]
    torch.testing.assert_close(view.decode().double(), expected, rtol=2e-7, atol=0)
    assert view.values.untyped_storage().data_ptr() == parts["packed"].data_ptr()


@on_every_isa
@settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    name=st.sampled_from(list(FORMATS)),
    scale_dtype=st.sampled_from(SCALE_DTYPES),
    tokens=st.one_of(st.just(1), st.integers(2, 15)),
    rows=st.integers(1, 30),
    groups=st.one_of(st.integers(1, 20), st.integers(120, 300)),  # past one run of scales
    first=st.sampled_from([0, 128]),
)
def test_any_shape_and_slice(isa_kernels, name, scale_dtype, tokens, rows, groups, first):
    format, columns = FORMATS[name], range(first, first + 32 * groups)
    parts = random_parts(format, rows + 1, columns.stop, scale_dtype)
    matrix = format.view(parts.__getitem__, range(1, rows + 1), columns)
    x = torch.randn(tokens, len(columns))
    expected = exact(x) @ oracle(format, parts)[1:, first:].T
    error = (isa_kernels.linear(x, matrix) - expected).abs().max()
    assert error <= 2e-5 * (x.square().mean() * matrix.decode().square().sum(1).max()).sqrt()


@on_every_isa
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("groups", [1, 17, 32, 33, 112, 128, 129])
def test_a_reordered_column_finds_its_scale_among_any_number(isa_kernels, zero_points, groups):
    """One token's scales are picked from registers, of which there are one or four pairs."""
    format = Int4(32, zero_points, reordered=True)
    parts = random_parts(format, 7, 32 * groups)
    matrix, weight = whole(format, parts), oracle(format, parts)
    for column in parts["g_idx"].argsort()[::32]:  # one of each group
        x = torch.zeros(1, 32 * groups).index_fill(1, column, 1)
        assert torch.equal(isa_kernels.linear(x, matrix)[0].double(), weight[:, column])


@on_every_isa
@pytest.mark.parametrize("tokens", [1, 4, 32])
def test_every_nvfp4_code_and_scale_is_exact(isa_kernels, tokens):
    parts = {
        "packed": torch.tensor([0x10 + 0x22 * n for n in range(8)]).byte().repeat(256, 2),
        "scale": torch.stack([torch.arange(256), torch.arange(256) ^ 127], 1).byte(),
        "global_scale": torch.tensor([4.0]),
    }
    parts["scale"] = parts["scale"].view(torch.float8_e4m3fn)
    out, expected = decoded_by(isa_kernels, whole(NVFP4, parts), tokens), oracle(NVFP4, parts)
    finite = expected.isfinite().all(1)
    assert finite.sum() == 252
    assert torch.equal(out[finite].double(), expected[finite])
    assert out[~finite].isnan().all()


@on_every_isa
@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reordered", [False, True])
def test_int4_is_exact_with_scales_of_every_size(isa_kernels, scale_dtype, reordered):
    format = Int4(32, zero_points=True, reordered=reordered)
    parts = random_parts(format, 256, 64, scale_dtype)
    parts["scale"] = (torch.randn(256, 2) * 2.0 ** torch.randint(-26, 13, (256, 2))).to(scale_dtype)
    for tokens in (1, 2, 64):
        out = decoded_by(isa_kernels, whole(format, parts), tokens)
        assert torch.equal(out.double(), oracle(format, parts))
    parts["scale"][:2, 0] = torch.tensor([torch.inf, torch.nan])
    assert decoded_by(isa_kernels, whole(format, parts), 64)[:2].isnan().all()


@on_every_isa
@every_format
def test_the_deterministic_mode_gives_a_token_the_same_bits_in_any_batch(isa_kernels, name):
    linear, (matrix, _) = deterministic(isa_kernels).linear, random_weight(name, 50, 4352)
    x = torch.randn(30, 4352).bfloat16()
    together = linear(x, matrix, torch.float32)
    for size in (1, 5, 11):
        assert torch.equal(linear(x[:size], matrix, torch.float32), together[:size])


@on_every_isa
def test_a_packed_weight_that_a_kernel_would_misread_is_refused(isa_kernels):
    x = torch.ones(1, 256)
    (ordered, _), (nvfp4, _) = (random_weight(n, 16, 256) for n in ("int4-reordered", "nvfp4"))
    for message, matrix in {
        "scales has shape": ordered._replace(format=Int4(64)),
        "zeros has shape": ordered._replace(zeros=ordered.zeros[:1]),
        "zeros are missing": ordered._replace(zeros=None),
        "column groups has shape": ordered._replace(column_groups=ordered.column_groups[1:]),
        "divisors are missing": nvfp4._replace(divisor=None),
        "weight has shape": nvfp4._replace(values=nvfp4.values[:, 16:]),
    }.items():
        with pytest.raises(ValueError, match=message):
            isa_kernels.linear(x, matrix)
