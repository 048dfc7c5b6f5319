"""How far a mode's next-token distribution is from the exact model's, with no host."""

import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kda.replay import Kda
from k3_kernels.sequences import Sequences
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.model.config import K3Config
from k3_plugin.serving.choices import choose_kernels
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.standalone import Caches, extend

TOKENS = 512
SCORED = slice(TOKENS // 2, TOKENS - 1)  # those that llama-perplexity scores
# A narrower cache is measured with fp32 activations, whose rounding would otherwise hide its own.
MODES = {
    "exact": (torch.bfloat16, Numerics()),
    "int8": (torch.bfloat16, Numerics("int8")),
    "int4": (torch.bfloat16, Numerics("int4")),
    "fp8 pages alone": (torch.float32, Numerics(fp8_pages=True)),
    "bf16 state alone": (torch.float32, Numerics(bf16_state=True)),
}


def draw_prompt(vocab_size: int) -> list[int]:
    return random.Random(0).choices(range(vocab_size), k=TOKENS)


def log_probabilities(
    model: Path, prompt: list[int], dtype: torch.dtype, numerics: Numerics
) -> Tensor:
    cpu, config = torch.device("cpu"), K3Config.from_dict(read_json(model / "config.json"))
    kernels = choose_kernels("cpu", cpu).kernels
    if numerics.bf16_state:
        kernels = replace(kernels, kda=partial(_token_by_token, kernels.kda))
    loaded = load_model(model, config, kernels, cpu, dtype, numerics=numerics)
    caches = Caches(loaded, max_length=TOKENS, numerics=numerics)
    return extend(caches, {0: prompt})[0][SCORED].log_softmax(-1)


def _token_by_token(
    kda: Kda, inputs: KdaInputs, weights: KdaWeights, cache: KdaCache, _: Sequences
) -> Tensor:
    """Runs a whole prompt as decoding would, which rounds the state after every token."""
    outputs = []
    for past in range(len(inputs.q)):
        token = KdaInputs(*(part[past : past + 1] for part in inputs))
        outputs.append(kda(token, weights, cache, Sequences.of([1], [past])))
    return torch.cat(outputs)


def between(exact: Tensor, other: Tensor) -> dict[str, float]:
    """Returns the KL divergence in nats. The few tokens that change an expert sway the mean."""
    nats = (exact.exp() * (exact - other)).double().sum(-1)
    return {"mean": float(nats.mean()), "median": float(nats.median())}
