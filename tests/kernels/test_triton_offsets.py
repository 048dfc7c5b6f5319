"""M6: tokens, slots, pages and experts whose element offsets are past 2**31.

On a CPU, memory that is never touched costs nothing. A wrapped offset crashes or reads zeros.
"""

from dataclasses import replace

import pytest
import torch

from k3_kernels.activation import Activation
from k3_kernels.kda import KdaInputs
from k3_kernels.kernel_set import load_kernels
from k3_kernels.routing import Routing
from tests.kernels.checks import assert_close, exact, int32
from tests.kernels.test_experts import random_matrix
from tests.kernels.test_formats import random_weight

pytest.importorskip("triton")

from benchmarks.gpu.workloads import Shapes, Workloads
from k3_kernels.attn_res import triton as attn_res
from k3_kernels.experts.triton_loading import load_stack
from k3_kernels.experts.triton_matmul import multiply_tiles
from k3_kernels.experts.triton_sort import SortedChoices
from k3_kernels.formats.triton import arguments, flatten
from k3_kernels.triton_layout import rows

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("kernel_name", ["triton"])]

BF16 = torch.bfloat16
SHAPES = Shapes(layers=1, width=40, heads=1, head_size=16, rank=32, rope=16)


def spread(x):
    """A copy whose last row starts past 2**31, with a stride that still fits in int32."""
    assert len(x) > 2
    stride = 2**31 // (len(x) - 1) // 16 * 16 + 16
    room = x.new_empty(stride * (len(x) - 1) + x[0].numel())
    return room.as_strided(x.shape, (stride, *x[0].contiguous().stride())).copy_(x)


@pytest.fixture
def make(device):
    return Workloads(SHAPES, device)


@pytest.fixture
def reference(device):
    return load_kernels("reference", device)


def test_m6_rows(kernels, reference, make):
    x, weight, logits = make.activations(3, 40), make.parameters(40), make.parameters(3, 40)
    far, swiglu = spread(x), Activation()
    assert_close(kernels.rms_norm(far, weight, 1e-5), reference.rms_norm(x, weight, 1e-5), BF16)
    assert_close(kernels.activate(far, far, swiglu), reference.activate(x, x, swiglu), BF16)
    ids, _ = kernels.route(spread(logits), weight, Routing(1))
    assert torch.equal(ids, reference.route(logits, weight, Routing(1))[0])


@pytest.mark.parametrize("two_phase_from", [0, 2**40], ids=["two phases", "one pass"])
def test_m6_attn_res(kernels, reference, make, monkeypatch, two_phase_from):
    monkeypatch.setattr(attn_res, "TWO_PHASE_FROM_BYTES", two_phase_from)
    sites, running_sum, _ = make.attn_res(3)
    sites = replace(sites, appends=(False, True, False), banked_before=3)
    bank, delta = make.activations(3, 4, 40), make.activations(3, 40)
    stream = kernels.residual_stream(sites, spread(running_sum), spread(bank))
    expected, far_delta = reference.residual_stream(sites, running_sum, bank), spread(delta)
    assert bool(stream.groups) == (two_phase_from == 0)
    for site in range(3):
        assert_close(stream.mix(site, far_delta), expected.mix(site, delta), BF16)


@pytest.mark.parametrize("new", [[1, 1, 1], [1, 2, 5]], ids=["decode", "prefill"])
def test_m6_kda(kernels, reference, make, new):
    step = make.kda(new, past=9)
    # One allocation holds all six inputs, to spare a GPU's memory.
    widths = [x.shape[1] for x in step.inputs]
    inputs = KdaInputs(*spread(torch.cat(step.inputs, dim=1)).split(widths, dim=1))
    cache = replace(step.cache, history=spread(step.cache.history), state=spread(step.cache.state))
    out = kernels.kda(*step._replace(inputs=inputs, cache=cache))
    assert_close(out, reference.kda(*step), BF16)
    assert_close(cache.state, step.cache.state, BF16)
    assert torch.equal(cache.history, step.cache.history)


@pytest.mark.parametrize("new", [[1, 1, 1], [12]], ids=["decode", "prefill"])
def test_m6_mla(kernels, reference, make, new):
    step = make.mla(new, past=7, page_size=4)
    far = {name: spread(getattr(step, name)) for name in ("query", "latent", "gate")}
    cache = replace(step.cache, pages=spread(step.cache.pages))
    assert_close(kernels.mla(*step._replace(cache=cache, **far)), reference.mla(*step), BF16)
    assert torch.equal(cache.pages, step.cache.pages)


@pytest.mark.parametrize("form", ["mxfp4", "nvfp4", "int4-reordered", BF16])
def test_m6_experts(device, make, form):
    """The product alone, as sorting among so many experts and choices would take hours here."""
    matrix = random_matrix(form, 64, 128) if form == BF16 else random_weight(form, 64, 128)[0]
    one = load_stack([[matrix]], device)
    expert, choice = 2**31 // one.values.numel(), 2**31 // 64
    stacks = one.map(lambda part: part.new_empty(expert + 1, *part.shape[1:]))
    for whole, part in zip(stacks.tensors(), one.tensors(), strict=True):
        whole[expert] = part[0]
    x, out = (torch.empty(choice + 1, n, dtype=BF16, device=device) for n in (128, 64))
    weights = torch.empty(choice + 1, device=device)
    x[choice], weights[choice] = make.activations(128), 0.5

    tiles = SortedChoices(*(int32(v, device) for v in ([[choice] + [-1] * 15], [expert], [1])))
    multiply_tiles[(1,)](
        out=out,
        x=rows(x),
        **arguments(*flatten(stacks)),
        tiles=tiles,
        choice_weights=weights,
        CHOICES_PER_ROW=1,
        GATE_CAP=None,
        UP_CAP=None,
        N=64,
        K=128,
        TILE=16,
        BLOCK_N=64,
        BLOCK_K=64,
    )
    assert_close(out[choice], exact(matrix.decode()) @ exact(x[choice]) / 2, BF16)
