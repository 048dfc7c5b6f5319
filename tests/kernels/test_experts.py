import pytest
import torch
from safetensors.torch import load_file

from k3_kernels.activation import Activation
from k3_kernels.experts import Expert, Matrix
from k3_kernels.formats import mxfp4
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.routing import Routing
from tests.kernels import oracles
from tests.kernels.checks import assert_close, exact, fenced, int32, random
from tests.reference_data import reference_file

SITU = Activation(4.0, 25.0)


def random_matrix(form, rows, columns):
    if form == "mxfp4":
        packed = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = torch.randint(119, 125, (rows, columns // 32), dtype=torch.uint8)
        return Matrix(fenced(packed, "cpu"), fenced(scales, "cpu"), MXFP4)
    return Matrix(random(rows, columns, device="cpu", dtype=form, scale=columns**-0.5))


def dense(matrix):
    return exact(matrix.values) if matrix.scales is None else oracles.mxfp4(*matrix[:2])


@pytest.mark.parametrize(
    ("form", "width", "inner"),
    [("mxfp4", 160, 96), (torch.bfloat16, 75, 50), (torch.float32, 9, 70)],
)
@pytest.mark.parametrize("tokens", [1, 6, 70])
@pytest.mark.exhaustive_on_triton(tokens=6)
@pytest.mark.exhaustive_on_triton(tokens=70, dtype=torch.bfloat16)
def test_experts(kernels, device, dtype, form, width, inner, tokens):
    check_experts(kernels, device, dtype, form, width, inner, tokens)


def check_experts(kernels, device, dtype, form, width, inner, tokens):
    shapes = [(inner, width), (inner, width), (width, inner)]
    experts = [Expert(*(random_matrix(form, *shape) for shape in shapes)) for _ in range(5)]
    x = random(tokens, width, device=device, dtype=dtype)
    ids = torch.rand(tokens, 7).argsort(1)[:, :3].int() - 1  # -1 and 5 are another rank's
    weights = torch.rand(tokens, 3)

    packed = kernels.pack_experts(experts, device)
    out = kernels.run_experts(x, packed, ids.to(device), weights.to(device), SITU)

    expected = torch.zeros(tokens, width, dtype=torch.float64)
    for index, expert in enumerate(experts):
        gate, up, down = map(dense, expert)
        hidden = oracles.activation(exact(x) @ gate.T, exact(x) @ up.T, 4.0, 25.0)
        expected += (weights * (ids == index)).sum(1, keepdim=True) * (hidden @ down.T)
    assert_close(out, expected, dtype)


def test_every_code_and_scale_decodes_exactly():
    packed = torch.arange(256, dtype=torch.uint8).repeat(253, 1)
    scales = torch.arange(253, dtype=torch.uint8)[:, None].repeat(1, 16)
    assert torch.equal(mxfp4.decode(packed, scales).double(), oracles.mxfp4(packed, scales))
    assert mxfp4.decode(packed, torch.full_like(scales, 255)).isnan().all()


def test_released_rows_decode_exactly(kernels, device):
    rows = load_file(reference_file("fixtures/mxfp4_real_rows.safetensors"))
    expected = rows["expected"].float()
    assert torch.equal(mxfp4.decode(rows["weight_packed"], rows["weight_scale"]), expected)

    # As a down matrix behind a one-hot hidden vector, the rows come out of the kernel unchanged.
    def ones_at(columns, height, code):
        values = torch.zeros(height, 32, dtype=torch.uint8)
        values[columns, torch.arange(32)] = code
        return Matrix(values, torch.full((height, 2), 127, dtype=torch.uint8), MXFP4)

    columns = torch.arange(32) * 113
    select = ones_at(columns, expected.shape[1], code=2)
    expert = Expert(select, select, Matrix(rows["weight_packed"], rows["weight_scale"], MXFP4))
    x = 32 * torch.eye(64)[::2]  # sigmoid(32) is 1 in fp32, so the hidden value is 32 · 32
    out = kernels.run_experts(
        x.to(device),
        kernels.pack_experts([expert], device),
        int32([[0]] * 32, device),
        torch.full((32, 1), 1 / 1024, device=device),
        Activation(),
    )
    assert torch.equal(out.cpu(), expected[:, columns].T)


@pytest.mark.parametrize(
    ("count", "routing"),
    [
        (896, Routing(16)),
        (7, Routing(3, scale=2.446)),
        (5, Routing(5, renormalize=False)),
        (12, Routing(3, groups=4, top_groups=2)),
    ],
)
def test_routing(kernels, device, count, routing):
    logits, bias = torch.randn(6, count), torch.randn(count) / 3 - 1
    ids, weights = kernels.route(logits.to(device), bias.to(device), routing)
    assert ids.dtype == torch.int32

    for row, scores in enumerate(exact(logits).sigmoid()):
        biased = (scores + bias).tolist()
        groups = torch.arange(count).view(routing.groups, -1).tolist()
        groups.sort(key=lambda group: -sum(sorted(biased[e] for e in group)[-2:]))
        allowed = [e for group in groups[: routing.top_groups] for e in group]
        best = sorted(allowed, key=lambda e: -biased[e])[: routing.top_k]
        assert sorted(ids[row].tolist()) == sorted(best)
        total = scores[best].sum() if routing.renormalize else 1
        assert_close(weights[row], scores[ids[row].cpu()] / total * routing.scale, torch.float32)


def test_nan_logits_still_pick_real_experts(kernels, device):
    logits = torch.full((2, 7), torch.nan, device=device)
    ids, _ = kernels.route(logits, torch.zeros(7, device=device), Routing(3))
    assert all(len(set(row) & set(range(7))) == 3 for row in ids.tolist())
