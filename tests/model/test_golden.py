"""The whole model, with no host, against outputs of Moonshot's own code."""

from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from k3_plugin.model.parallel import Placement
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests import checkpoints
from tests.checkpoints import TINY, WIDE


@pytest.fixture
def load(kernel_name, device):
    def open_on_these_kernels(folder, dtype=torch.float32):
        model = open_model(folder, dtype, kernel_name, device)
        assert model.kernels.name == kernel_name
        return model

    return open_on_these_kernels


def test_tiny_prefills_and_decodes_through_every_kind_of_layer(kernels, device):
    """Four layers hold KDA, MLA, a dense MLP and experts, and are quick even when interpreted."""
    expected, config = load_file(TINY / "golden.safetensors"), open_model(TINY).config
    model = load_model(TINY, config, kernels, device, torch.float32, Placement(range(4)))
    caches, tokens = Caches(model), expected["input_ids"][:10].to(device)
    sums = [
        model(model.embed(part), caches.advance({0: len(part)})).running_sum.cpu()
        for part in tokens.split(9)
    ]
    wanted = expected["prefix_sum_after_layer"][3, :10]
    torch.testing.assert_close(torch.cat(sums), wanted, atol=2e-4, rtol=0)


@pytest.mark.exhaustive_on_triton
def test_tiny_logits_and_state(load):
    expected = load_file(TINY / "golden.safetensors")
    caches = Caches(load(TINY))
    logits = extend(caches, {0: expected["input_ids"].tolist()})[0]
    torch.testing.assert_close(logits.cpu(), expected["logits"], atol=2e-4, rtol=0)
    state = caches.state[0][0].cpu()
    torch.testing.assert_close(state, expected["kda_state_layer0_vk"], atol=2e-4, rtol=0)


@pytest.mark.exhaustive_on_triton
def test_wide_gives_its_golden_tokens_in_one_batch(load, kernel_name, device):
    """Each token is the best after the golden ones before it, which is what greedy decoding is."""
    cases = dict(enumerate(checkpoints.golden(WIDE)))
    caches = Caches(load(WIDE), slots=len(cases))
    # An interpreted decode takes many seconds, so after one the rest go in as a second prefill.
    edges = [0, 1, 11] if (kernel_name, device.type) == ("triton", "cpu") else range(12)

    prompts = extend(caches, {slot: case.prompt for slot, case in cases.items()})
    steps = [
        extend(caches, {slot: case.tokens[start:end] for slot, case in cases.items()})
        for start, end in pairwise(edges)
    ]
    for slot, case in cases.items():
        logits = torch.cat([prompts[slot][-1:], *(step[slot] for step in steps)])
        best = logits.log_softmax(-1).max(-1)
        assert best.indices.tolist() == case.tokens
        assert best.values.tolist() == pytest.approx(case.logprobs, abs=2e-4)


@pytest.mark.triton
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_whole_decode_step_replays_from_a_cuda_graph():
    case, model = checkpoints.golden(WIDE)[1], open_model(WIDE, torch.float32, "triton", "cuda")
    caches = Caches(model, slots=2)
    extend(caches, {0: case.prompt, 1: case.prompt})
    extend(caches, {1: case.tokens[:1]})  # compiles the decode kernels

    token, step = torch.zeros(1, dtype=torch.int64, device="cuda"), caches.advance({0: 1})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = model.head(model(model.embed(token), step))
    for fed, expected in zip(case.tokens, case.logprobs[1:], strict=False):
        token.fill_(fed)
        graph.replay()
        step.sequences.lengths.add_(1)
        assert float(logits.log_softmax(-1).max()) == pytest.approx(expected, abs=2e-4)
