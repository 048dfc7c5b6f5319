"""SGLang's deterministic mode, less the Triton kernels that it would put in torch's place."""

import torch
from sglang.srt.layers import sampler
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import Tensor

from k3_sglang.compat.hooks import replace


def run_without_triton() -> None:
    replace(ModelRunner, "maybe_enable_batch_invariant_mode", lambda _: None)
    replace(sampler, "multinomial_with_seed", _draw)


def _draw(logprobs: Tensor, seed: Tensor, positions: Tensor) -> Tensor:
    """Each row's noise follows from its request's seed and its position alone."""
    noise = torch.empty_like(logprobs, dtype=torch.float64)
    for row, *key in zip(noise, seed.tolist(), positions.tolist(), strict=True):
        row.exponential_(generator=torch.Generator().manual_seed(hash(tuple(key)))).log_()
    return (logprobs - noise).argmax(1, keepdim=True)
