"""Compares a server with the checkpoint, since a server can be consistent and still be wrong."""

import torch

from k3_kernels.kernel_set import KernelSet
from k3_plugin.cli.probing.layerwise import Layerwise, Weights
from k3_plugin.cli.reporting.checks import Check
from k3_plugin.cli.reporting.text import progress
from k3_plugin.cli.verify.serving import NEW_TOKENS, ServingChecks, distance

_REMEDY = "Check that it serves these weights, with this config, and does not quantise them."


def compare_with_checkpoint(
    serving: ServingChecks, weights: Weights, kernels: KernelSet, device: torch.device
) -> Check:
    prompt, answer = serving.prompts[-1], serving.cold[-1]
    tokens = prompt + answer.tokens[:-1]
    if max(*tokens, *map(max, answer.logprobs)) >= weights.config.vocab_size:
        return Check("server weights", "failed", "it has a larger vocabulary", _REMEDY)

    run = Layerwise(weights, [{0: tokens}], kernels, device, torch.float32)
    for layer in progress(range(weights.config.num_layers), "the server's answer"):
        run.run(run.load(layer))
    (logits,) = run.finish(NEW_TOKENS)
    expected = [
        {token: float(row[token]) for token in top}
        for row, top in zip(logits.log_softmax(-1), answer.logprobs, strict=True)
    ]
    what = "running the checkpoint here in float32"
    return serving.judge("weights", what, [distance(answer.logprobs, expected)], _REMEDY)
