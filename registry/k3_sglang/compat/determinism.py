"""Runs SGLang's deterministic mode and seeded sampling without its Triton and native kernels."""

from typing import Any

import torch
from torch import Tensor

from k3_plugin.hosts.reach import patches


@patches("sglang.srt.model_executor.model_runner:ModelRunner.maybe_enable_batch_invariant_mode")
def keep_torch_ops(_: Any) -> Any:
    """Stops the deterministic mode from replacing torch's ops with Triton kernels."""
    return lambda _: None


@patches("sglang.srt.layers.sampler:multinomial_with_seed")
def sample_without_triton(_: Any) -> Any:
    """Draws seeded samples in torch. SGLang hashes a seed with Triton or with `sgl_kernel`."""
    return _draw


def _draw(logprobs: Tensor, seed: Tensor, positions: Tensor) -> Tensor:
    """Samples each row with noise that depends only on its request's seed and its position."""
    noise = torch.empty_like(logprobs, dtype=torch.float64)
    for row, *key in zip(noise, seed.tolist(), positions.tolist(), strict=True):
        row.exponential_(generator=torch.Generator().manual_seed(hash(tuple(key)))).log_()
    return (logprobs - noise).argmax(1, keepdim=True)
