import pytest
import torch

from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences
from tests.kernels import oracles
from tests.kernels.checks import assert_close, fenced, random

SMALL = {"heads": 3, "nope": 20, "rope": 6, "value": 28, "rank": 44}
REAL = {"heads": 2, "nope": 128, "rope": 64, "value": 128, "rank": 512}


def check_step(kernels, device, dtype, shape, new, past, page_size, gated=True, poisoned=None):
    heads, nope, rope, value, rank = shape.values()
    lengths = [n + p for n, p in zip(new, past, strict=True)]
    width = max(lengths) // page_size + 2
    table = torch.randperm(len(new) * width).view(len(new), width).int()
    pages = fenced(torch.full((table.numel(), page_size, rank + rope), torch.nan), device, dtype)
    latents = [torch.randn(length, rank + rope).to(dtype) for length in lengths]
    if poisoned is not None:
        latents[poisoned].fill_(torch.nan)
    places = [
        (table[b, torch.arange(n) // page_size], torch.arange(n) % page_size)
        for b, n in enumerate(lengths)
    ]
    for row, (page, offset) in enumerate(places):
        pages[page[: past[row]], offset[: past[row]]] = latents[row][: past[row]].to(device)
        table[row, -(-lengths[row] // page_size) :] = 2**30

    total = sum(new) + 2  # two tokens of padding
    query = random(total, heads, nope + rope, device=device, dtype=dtype)
    gate = random(total, heads * value, device=device, dtype=dtype) if gated else None
    kv_b = (torch.randn(heads, nope + value, rank) * rank**-0.5).to(device, torch.bfloat16)
    fresh = [latent[p:] for latent, p in zip(latents, past, strict=True)]
    latent = fenced(torch.cat([*fresh, torch.ones(2, rank + rope)]), device, dtype)
    sequences = Sequences.of(new, past, device)

    out = kernels.mla(query, latent, kv_b, gate, MlaCache(pages, table.to(device)), sequences)

    for row, tokens, _ in sequences.spans():
        if row != poisoned:
            part = gate[tokens] if gated else None
            assert_close(
                out[tokens], oracles.mla(query[tokens], latents[row], kv_b, part, nope), dtype
            )
            assert torch.equal(pages[places[row]].cpu(), latents[row])
    written = sum(length for row, length in enumerate(lengths) if row != poisoned)
    assert pages.isfinite().any(-1).sum() == written


@pytest.mark.parametrize("page_size", [1, 7, 128])
@pytest.mark.exhaustive_on_triton(page_size=1, dtype=torch.float32)
@pytest.mark.exhaustive_on_triton(page_size=7, dtype=torch.bfloat16)
@pytest.mark.exhaustive_on_triton(page_size=128, dtype=torch.float32)
def test_a_mixed_batch(kernels, device, dtype, page_size):
    check_step(kernels, device, dtype, SMALL, [1, 1, 70, 5, 1], [0, 150, 0, 131, 6], page_size)


@pytest.mark.exhaustive_on_triton(dtype=torch.float32)
def test_real_head_sizes(kernels, device, dtype):
    check_step(kernels, device, dtype, REAL, [1, 19], [90, 30], 48)


@pytest.mark.exhaustive_on_triton(dtype=torch.float32)
def test_decode_with_a_long_context_and_no_gate(kernels, device, dtype):
    shape = SMALL | {"heads": 19}
    check_step(kernels, device, dtype, shape, [1, 1, 0], [1500, 2, 0], 640, gated=False)


@pytest.mark.parametrize("new", [[1, 1, 1], [4, 3, 9]])
def test_m3_nan_stays_in_its_sequence(kernels, device, new):
    check_step(kernels, device, torch.float32, SMALL, new, [5, 9, 0], 4, poisoned=1)
