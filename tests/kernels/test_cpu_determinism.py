"""In the deterministic mode, no op lets a token's bits depend on the rest of the call."""

from itertools import pairwise

import pytest
import torch

from k3_kernels.attn_res import Sites
from k3_kernels.cpu_options import deterministic, is_deterministic, quantize
from k3_kernels.kernel_set import KernelsUnavailableError, load_kernels
from k3_kernels.linear import cpu as cpu_linear
from k3_kernels.mla import MlaCache
from k3_kernels.routing import Routing
from k3_kernels.sequences import Sequences
from tests.kernels.checks import assert_close, exact
from tests.kernels.test_cpu_paths import CPU, check_experts, random_experts
from tests.kernels.test_experts import SITU
from tests.kernels.test_kda import Layer

pytestmark = pytest.mark.cpu_kernels

# Every width of band, both sides of each change of method, and more than one batch in all.
PIECES = [1, 2, 3, 4, 5, 6, 7, 9, 10, 12, 13, 17, 20, 21, 70, 133]
TOKENS = sum(PIECES)


@pytest.fixture
def kernels(isa_kernels):
    return deterministic(isa_kernels)


def assert_rows_are_independent(set_threads, op, *inputs):
    set_threads(2)
    together = op(*inputs)
    assert together.isfinite().all()
    set_threads(1)
    pieces = zip(*(x.split(PIECES) for x in inputs), strict=True)
    assert torch.equal(torch.cat([op(*piece) for piece in pieces]), together)


def test_the_mode_is_named_and_only_for_the_cpu_kernels():
    plain = load_kernels("cpu", CPU)
    once = deterministic(plain)
    assert (is_deterministic(plain), is_deterministic(once)) == (False, True)
    assert deterministic(once).description == f"{plain.description}, deterministic"
    with pytest.raises(KernelsUnavailableError, match="these are reference"):
        deterministic(load_kernels("reference", CPU))


@pytest.mark.parametrize(("outputs", "inputs"), [(7, 19), (203, 1100)])
def test_m10_linear(kernels, dtype, set_threads, outputs, inputs):
    x, weight = torch.randn(TOKENS, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype)
    # bf16 results would hide most differences.
    for stored in (weight, quantize(kernels, weight, "int8"), quantize(kernels, weight, "int4")):
        assert_rows_are_independent(
            set_threads, lambda x, w=stored: kernels.linear(x, w, torch.float32), x
        )
    assert_close(kernels.linear(x, weight), exact(x) @ exact(weight).T, dtype)


def test_the_default_mode_does_depend_on_the_batch(isa_kernels):
    x, weight = torch.randn(40, 1100), torch.randn(30, 1100)
    assert not torch.equal(isa_kernels.linear(x, weight)[:1], isa_kernels.linear(x[:1], weight))


@pytest.mark.usefixtures("onednn_is_faster")
def test_m10_onednn_is_left_out(monkeypatch):
    launches = []
    monkeypatch.setattr(cpu_linear, "_linear", lambda *args: launches.append(args))
    x, plain = torch.ones(40, 64).bfloat16(), load_kernels("cpu", CPU)
    plain.linear(x, x)
    assert not launches
    deterministic(plain).linear(x, x)
    assert launches


@pytest.mark.parametrize("form", ["mxfp4", torch.bfloat16])
def test_m10_experts(kernels, dtype, set_threads, form):
    experts = random_experts(form, 4, 544, 96)
    packed = kernels.pack_experts(experts, CPU)
    ids = torch.rand(TOKENS, 4).argsort(1)[:, :3].int()

    def run(x, ids, weights):
        return kernels.run_experts(x, packed, ids, weights, SITU)

    x = torch.randn(TOKENS, 544).to(dtype)
    assert_rows_are_independent(set_threads, run, x, ids, torch.rand(ids.shape))
    check_experts(kernels, dtype, experts, ids[:50])


@pytest.mark.parametrize("routing", [Routing(16), Routing(3, 2.5, groups=7, top_groups=2)])
def test_m10_routing(kernels, set_threads, routing):
    logits, bias = torch.randn(TOKENS, 133), torch.randn(133) / 9
    logits[::2] = logits[::2].round()  # ties
    for offset in (bias, torch.zeros(133)):

        def route(x, offset=offset):
            return torch.cat(kernels.route(x, offset, routing), 1)

        assert_rows_are_independent(set_threads, route, logits)


def test_m10_rowwise_ops_and_attn_res(kernels, dtype, set_threads):
    appends = tuple(site in (2, 6) for site in range(9))
    sites = Sites(torch.randn(9, 203) / 9, torch.randn(9, 203), appends, 1e-5, banked_before=3)

    def run(x, bank):
        stream = kernels.residual_stream(sites, x.clone(), bank.clone())
        outputs = [stream.mix(site, x) for site in range(9)]
        normed = kernels.rms_norm(x, sites.queries[0], 1e-5)
        return torch.cat([*outputs, normed, kernels.activate(x, normed, SITU)], 1)

    x, bank = torch.randn(TOKENS, 203).to(dtype), torch.randn(TOKENS, 5, 203).to(dtype)
    assert_rows_are_independent(set_threads, run, x, bank)


def test_m10_kda_resumed_from_a_snapshot_among_others(kernels, dtype, set_threads):
    layer = Layer(kernels, CPU, dtype, heads=5, key=40, value=36)
    x, other = layer.tokens(45), layer.tokens(9)
    set_threads(1)
    (whole,) = layer.step([(x, 0, 45, 0)])
    set_threads(2)
    for cut in (1, 16, 21):
        _, first = layer.step([(other, 0, 9, 1), (x, 0, 45, 2)], [(4, 3), (cut, 4)])
        rest, _ = layer.step([(x, cut, 45, 4), (other, 4, 5, 3)])
        assert torch.equal(first, whole)
        assert torch.equal(rest, whole[cut:])
        assert torch.equal(layer.state[4], layer.state[0])


def test_m10_mla(kernels, dtype, set_threads):
    """The tokens straddle the end of the third segment of keys."""
    past, new, heads = 2250, 110, 19
    query, latent = torch.randn(new, heads, 26).to(dtype), torch.randn(past + new, 50).to(dtype)
    kv_b, gate = torch.randn(heads, 48, 44).bfloat16() / 7, torch.randn(new, heads * 28).to(dtype)

    def run(steps, page_size, threads):
        """A step is the edges of some spans of the tokens, each of which is a sequence."""
        set_threads(threads)
        table = torch.randperm(len(latent) // page_size + 1).int()
        pages = torch.full((len(table), page_size, 50), torch.nan, dtype=dtype)
        positions = torch.arange(past)
        pages[table[positions // page_size], positions % page_size] = latent[:past]
        outputs = []
        for edges in steps:
            rows, starts = slice(edges[0], edges[-1]), [past + edge for edge in edges[:-1]]
            sequences = Sequences.of([b - a for a, b in pairwise(edges)], starts)
            cache = MlaCache(pages, table.expand(len(starts), -1))
            fresh = latent[past:][rows]
            outputs.append(kernels.mla(query[rows], fresh, kv_b, gate[rows], cache, sequences))
        return torch.cat(outputs)

    whole = run([[0, new]], 128, threads=1)
    assert torch.equal(run([[0, 1, 2, 30], [30, 53], [53, 56], [56, new]], 1, threads=2), whole)
    assert torch.equal(run([[t, t + 1] for t in range(60)], 7, threads=1), whole[:60])
    for threads in (2, 3, 37):  # with more threads than segments, each is cut into strips
        steps = [[0, 52], [52, 53], [53, 54], [54, 55], [55, 58], [58, 62]]
        assert torch.equal(run(steps, 16, threads), whole[:62])
