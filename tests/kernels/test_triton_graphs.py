"""A decode step is captured on one batch, and replayed on another with padding and other lengths.

Without a GPU, the same tests repeat the call with the host's values frozen, as a graph would.
"""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from k3_kernels.experts import Expert
from k3_kernels.indexer.attend import attend_selected
from k3_kernels.kernel_set import load_kernels
from k3_kernels.routing import Routing
from tests.kernels.checks import assert_close, int32
from tests.kernels.test_experts import SITU, random_matrix

pytest.importorskip("triton")

from benchmarks.gpu.workloads import Shapes, Workloads

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("kernel_name", ["triton"])]

BF16 = torch.bfloat16
SHAPES = Shapes(layers=2, layers_per_block=1, width=72, heads=2, head_size=32, rank=64, rope=16)
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="a CUDA graph needs a GPU")


@pytest.fixture(params=["repeated", pytest.param("graph", marks=NEEDS_GPU)])
def capture(request):
    """Turns a step into a function that replays it. Capture fails on any host synchronisation."""

    def as_graph(step):
        step()  # compiles
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()
        return lambda: (graph.replay(), out)[1]

    return as_graph if request.param == "graph" else lambda step: step


@pytest.fixture
def make(device):
    return Workloads(SHAPES, device)


@pytest.fixture
def reference(device):
    return load_kernels("reference", device)


def become_two_sequences(sequences, lengths):
    """Four rows and tokens become: a real row, an empty one, a real one, and one of length 0."""
    sequences.query_start.copy_(int32([0, 1, 1, 2, 3], "cpu"))
    sequences.lengths.copy_(int32([lengths[0], 5, lengths[1], 0], "cpu"))


def test_kda(kernels, reference, make, device, capture):
    step = make.kda([1] * 4, past=3)
    after, snapshots = int32([0] * 4, device), int32([0] * 4, device)
    step = step._replace(cache=replace(step.cache, snapshot_after=after, snapshot_slots=snapshots))
    replay = capture(lambda: kernels.kda(*step))

    become_two_sequences(step.sequences, [900, 1])
    step.cache.slots.copy_(int32([4, 3, 2, 1], device))
    after[0] = 1
    for x in step.inputs:
        x.normal_()
    expected = deepcopy(step)
    assert_close(replay()[:2], reference.kda(*expected)[:2], BF16)
    assert_close(step.cache.state, expected.cache.state, torch.float32)
    assert torch.equal(step.cache.history, expected.cache.history)


@pytest.mark.parametrize("captured_length", [1, 2**20])
def test_mla(kernels, reference, make, capture, captured_length):
    step = make.mla([1] * 4, past=599, page_size=48)
    step = step._replace(sequences=replace(step.sequences, max_length=captured_length))
    step.sequences.lengths.fill_(1)
    replay = capture(lambda: kernels.mla(*step))

    become_two_sequences(step.sequences, [600, 2])
    step.cache.page_table[1::2] = 2**30
    for x in (step.query, step.latent, step.gate):
        x.normal_()
    expected = deepcopy(step)
    assert_close(replay()[:2], reference.mla(*expected)[:2], BF16)
    assert torch.equal(step.cache.pages, expected.cache.pages)


def test_sparse_mla(kernels, reference, make, capture):
    step = make.mla([1] * 4, past=599, page_size=48)
    step.sequences.lengths.fill_(1)
    sequences = replace(step.sequences, max_length=1)
    query, weights, rows = (make.activations(4, *shape) for shape in ([16, 16], [16], [96]))
    pages = make.activations(*step.cache.pages.shape[:2], 96)

    def forward(kernels, pages):
        cache = replace(step.cache, pages=pages)
        picked = kernels.select(query, weights, rows, cache, sequences, 20)
        latents = pages[..., :80]
        return attend_selected(kernels.mla, step.query, step.kv_b, step.gate, latents, picked)

    replay = capture(lambda: forward(kernels, pages))
    become_two_sequences(sequences, [600, 2])
    step.cache.page_table[1::2] = 2**30
    for x in (query, weights, rows):
        x.normal_()
    expected = pages.clone()
    assert_close(replay()[:2], forward(reference, expected)[:2], BF16)
    assert torch.equal(pages, expected)


def test_attn_res(kernels, reference, make, capture):
    sites, embedding, bank = make.attn_res(2)
    delta = torch.randn_like(embedding)

    def forward(kernels):
        stream = kernels.residual_stream(sites, embedding.clone(), torch.empty_like(bank))
        return torch.stack([stream.mix(site, delta if site else None) for site in range(5)])

    replay = capture(lambda: forward(kernels))
    embedding.normal_()
    delta.normal_()
    assert_close(replay(), forward(reference), BF16)


def test_routed_experts(kernels, reference, make, device, capture):
    shapes = [(32, 64), (32, 64), (64, 32)]
    experts = [Expert(*(random_matrix("mxfp4", *shape) for shape in shapes)) for _ in range(4)]
    x, router, bias = make.activations(3, 64), make.activations(4, 64) / 8, make.parameters(4) / 9

    def forward(kernels, packed):
        choices = kernels.route(kernels.linear(x, router, torch.float32), bias, Routing(2))
        return kernels.run_experts(x, packed, *choices, SITU)

    packed = kernels.pack_experts(experts, device)
    replay = capture(lambda: forward(kernels, packed))
    x.normal_()[2] = torch.nan  # a padding token may hold anything
    expected = forward(reference, reference.pack_experts(experts, device))
    assert_close(replay()[:2], expected[:2], BF16)


def test_row_ops(kernels, reference, make, capture):
    x, weight = make.activations(3, 72), make.parameters(72)

    def forward(kernels):
        return kernels.activate(kernels.rms_norm(x, weight, 1e-5), x, SITU)

    replay = capture(lambda: forward(kernels))
    x.normal_()
    assert_close(replay(), forward(reference), BF16)
