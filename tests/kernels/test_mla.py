import pytest
import torch
import torch.nn.functional as F

from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences
from tests.kernels import oracles
from tests.kernels.checks import FP8, assert_close, exact, fenced, random

SMALL = {"heads": 3, "nope": 20, "rope": 6, "value": 28, "rank": 44}
REAL = {"heads": 2, "nope": 128, "rope": 64, "value": 128, "rank": 512}


def check_step(
    kernels, device, dtype, shape, new, past, page_size, gated=True, poisoned=None, fp8=False
):
    heads, nope, rope, value, rank = shape.values()
    lengths = [n + p for n, p in zip(new, past, strict=True)]
    width = max(lengths) // page_size + 2
    table = torch.randperm(len(new) * width).view(len(new), width).int()
    pages = fenced(
        torch.full((table.numel(), page_size, rank + rope), torch.nan),
        device,
        FP8 if fp8 else dtype,
    )
    latents = [torch.randn(length, rank + rope).to(dtype) for length in lengths]
    if poisoned is not None:
        latents[poisoned].fill_(torch.nan)
    stored = [oracles.round_to_fp8(latent).to(FP8) for latent in latents] if fp8 else latents
    places = [
        (table[b, torch.arange(n) // page_size], torch.arange(n) % page_size)
        for b, n in enumerate(lengths)
    ]
    for row, (page, offset) in enumerate(places):
        pages[page[: past[row]], offset[: past[row]]] = stored[row][: past[row]].to(device)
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
                out[tokens], oracles.mla(query[tokens], stored[row], kv_b, part, nope), dtype
            )
            assert torch.equal(exact(pages[places[row]]), exact(stored[row]))
    written = sum(length for row, length in enumerate(lengths) if row != poisoned)
    assert pages.float().isfinite().any(-1).sum() == written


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


@pytest.mark.parametrize(
    ("shape", "new", "past"), [(SMALL, [1, 1, 40, 5], [0, 90, 0, 31]), (REAL, [1, 4], [70, 9])]
)
@pytest.mark.exhaustive_on_triton(dtype=torch.float32)
def test_fp8_pages(kernels, device, dtype, shape, new, past):
    check_step(kernels, device, dtype, shape, new, past, 7, fp8=True)


def check_every_fp8_value(kernels, device, dtype):
    """A lone token's output is its own row as stored, where kv_b passes that through."""
    values = torch.tensor(oracles.FP8_SIZES)
    ties = (values[1:] + values[:-1]) / 2
    sizes = torch.cat([values, ties, ties * 1.01, torch.tensor([450, 465, 500, 1e30, torch.inf])])
    numbers = torch.cat([sizes, -sizes]).view(16, 48)
    latent = torch.cat([numbers, torch.ones(2, 48)]).to(dtype)
    latent[-2:, 20] = torch.tensor([0x7F, 0xFF], dtype=torch.uint8).view(FP8).to(dtype)
    latent = F.pad(latent, (0, 2)).to(device)
    kv_b = F.pad(torch.eye(48), (0, 0, 4, 0))[None].to(device)
    table = torch.arange(18, dtype=torch.int32, device=device)[:, None]
    cache = MlaCache(torch.zeros(18, 1, 50, dtype=FP8, device=device), table)
    sequences = Sequences.of([1] * 18, [0] * 18, device)
    out = kernels.mla(latent.new_zeros(18, 1, 6), latent, kv_b, None, cache, sequences)
    assert torch.equal(exact(out[:16]), oracles.round_to_fp8(latent[:16, :48]))
    assert out[16:].isnan().all()


@pytest.mark.exhaustive_on_triton(dtype=torch.float32)
def test_fp8_rounds_to_the_nearest_stops_at_its_limit_and_keeps_nan(kernels, device, dtype):
    check_every_fp8_value(kernels, device, dtype)


@pytest.mark.cpu_kernels
def test_every_instruction_set_reads_fp8(isa_kernels):
    check_every_fp8_value(isa_kernels, "cpu", torch.float32)
    check_step(isa_kernels, "cpu", torch.bfloat16, SMALL, [1, 9], [800, 3], 7, fp8=True)


@pytest.mark.parametrize("new", [[1, 1, 1], [4, 3, 9]])
def test_m3_nan_stays_in_its_sequence(kernels, device, new):
    check_step(kernels, device, torch.float32, SMALL, new, [5, 9, 0], 4, poisoned=1)
