import pytest
import torch

from k3_kernels.attn_res import Sites
from tests.kernels import oracles
from tests.kernels.checks import assert_close, exact, random

EPS = 1e-5
FORMS = {
    "plain": [False] * 4,
    "full": [True] * 12,
    "blocks of 1": [site % 2 == 0 for site in range(7)],
    "blocks of 3": [site % 6 == 0 for site in range(15)],
    "one long block": [site == 0 for site in range(11)],
}


def check_stream(make_stream, device, dtype, appends, tokens, width, banked_before=0, sharpness=1):
    queries = torch.randn(len(appends), width) * sharpness * width**-0.5
    norm_weights = 1 + 0.2 * torch.randn(len(appends), width)
    sites = Sites(queries.to(device), norm_weights.to(device), tuple(appends), EPS, banked_before)
    running_sum = random(tokens, width, device=device, dtype=dtype)
    bank = random(tokens, sites.banked[-1], width, device=device, dtype=dtype, scale=3.0)
    bank[:, banked_before:] = torch.nan
    p, entries = running_sum.cpu().clone(), list(bank[:, :banked_before].cpu().clone().unbind(1))

    stream = make_stream(sites, running_sum, bank)
    for site, append in enumerate(appends):
        delta = random(tokens, width, device=device, dtype=dtype) if site else None
        out = stream.mix(site, delta)

        p = p if delta is None else p + delta.cpu()
        sources = exact(torch.stack([*entries, p]))
        scores = oracles.norm(sources, torch.ones(width), EPS) @ exact(queries[site])
        mixed = (scores.softmax(0)[..., None] * sources).sum(0)
        assert_close(out, oracles.norm(mixed, norm_weights[site], EPS), dtype)
        if append:
            entries, p = [*entries, p], torch.zeros_like(p)
        assert torch.equal(running_sum.cpu(), p)
    assert all(torch.equal(bank[:, index].cpu(), entry) for index, entry in enumerate(entries))
    return stream


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("tokens", "width"), [(1, 64), (5, 203)])
@pytest.mark.exhaustive_on_triton(tokens=5, dtype=torch.bfloat16)
@pytest.mark.exhaustive_on_triton(tokens=1, dtype=torch.float32)
def test_forms(kernels, device, dtype, form, tokens, width):
    check_stream(kernels.residual_stream, device, dtype, FORMS[form], tokens, width)


def test_a_stage_that_starts_inside_a_block_at_real_width(kernels, device, dtype):
    appends = [False, False, True, False, False]
    check_stream(kernels.residual_stream, device, dtype, appends, 3, 7168, banked_before=7)


def test_scores_past_the_range_of_exp(kernels, device):
    appends = FORMS["blocks of 3"]
    check_stream(kernels.residual_stream, device, torch.bfloat16, appends, 3, 40, sharpness=300)
