"""The hidden states that a draft reads, against outputs of Moonshot's own code."""

import pytest
import torch
from safetensors.torch import load_file

from k3_plugin.model.taps import Taps
from k3_plugin.serving.standalone import Caches, open_model
from tests.checkpoints import TINY
from tests.hosts.process import run

GOLDEN = load_file(TINY / "golden.safetensors")
TOKENS = 6
LAYERS = range(9)


def tapped(model, layers, mixed):
    taps, ids = Taps(layers, mixed), GOLDEN["input_ids"][:TOKENS].to(model.device)
    model(model.embed(ids), Caches(model).advance({0: TOKENS}), taps)
    return torch.stack(taps.states).cpu()


def sources_after(model, layer):
    """Moonshot's bank and running sum, and the weights of the site that mixes them next."""
    sums, block = GOLDEN["prefix_sum_after_layer"][:, :TOKENS], model.config.residual_block_size
    embedded = model.embed(GOLDEN["input_ids"][:TOKENS].to(model.device)).cpu()
    sources = torch.stack([embedded, *sums[block - 1 : layer : block], sums[layer]], dim=1)
    site = f"layers.{layer + 1}.self_attention_res" if layer < LAYERS[-1] else "output_attn_res"
    stored = load_file(TINY / "model.safetensors")
    norm, projection = (
        stored[f"language_model.model.{site}_{part}.weight"].float() for part in ("norm", "proj")
    )
    return sources, norm, projection


@pytest.mark.exhaustive_on_triton
def test_the_running_sums_and_their_mixes(kernel_name, device):
    model = open_model(TINY, torch.float32, kernel_name, device)
    sums = GOLDEN["prefix_sum_after_layer"][[1, 3, 8], :TOKENS]
    torch.testing.assert_close(tapped(model, [1, 3, 8], mixed=False), sums, atol=2e-4, rtol=0)

    for layer, state in enumerate(tapped(model, LAYERS, mixed=True)):
        sources, norm, projection = sources_after(model, layer)
        normed = torch.nn.functional.rms_norm(sources, norm.shape, norm, model.config.eps)
        mix = ((normed @ projection.T).softmax(1) * sources).sum(1)
        torch.testing.assert_close(state, mix, atol=2e-4, rtol=0)


SGLANGS_MIX = """
import sys, torch
from sglang.srt.layers.attn_residual import aggregate_stream_torch

for (sources, norm, projection), eps, ours in torch.load(sys.argv[1]):
    theirs = aggregate_stream_torch(
        sources[:, -1], sources, sources.shape[1] - 1,
        lambda x: (x @ projection.T, None), lambda x: torch.rms_norm(x, norm.shape, norm, eps),
    )
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
"""


@pytest.mark.sglang
@pytest.mark.exhaustive
def test_the_mix_is_what_sglangs_own_k3_hands_over(tmp_path):
    model = open_model(TINY, torch.float32)
    states = enumerate(tapped(model, LAYERS, mixed=True))
    cases = [(sources_after(model, layer), model.config.eps, state) for layer, state in states]
    torch.save(cases, tmp_path / "cases")
    status, log = run("sglang", "-c", SGLANGS_MIX, tmp_path / "cases", imported=True)
    assert status == 0, log
