"""How far a mode's next-token distribution is from the exact model's, with no host."""

import random
from pathlib import Path

import torch
from torch import Tensor

from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.standalone import Caches, extend, open_model

TOKENS = 512
SCORED = slice(TOKENS // 2, TOKENS - 1)  # those that llama-perplexity scores


def draw_prompt(vocab_size: int) -> list[int]:
    return random.Random(0).choices(range(vocab_size), k=TOKENS)


def log_probabilities(model: Path, prompt: list[int], dtype: torch.dtype, int8: bool) -> Tensor:
    loaded = open_model(model, dtype, "cpu", numerics=Numerics(int8=int8))
    return extend(Caches(loaded, max_length=TOKENS), {0: prompt})[0][SCORED].log_softmax(-1)


def between(exact: Tensor, other: Tensor) -> dict[str, float]:
    """Returns the KL divergence in nats. The few tokens that change an expert sway the mean."""
    nats = (exact.exp() * (exact - other)).double().sum(-1)
    return {"mean": float(nats.mean()), "median": float(nats.median())}
