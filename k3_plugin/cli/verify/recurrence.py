"""Compares chunked KDA, which prefills, with the recurrence, which decodes."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kernel_set import KernelSet
from k3_kernels.sequences import Sequences
from k3_plugin.cli.verify.ledger import Ledger

OP = "kda_chunked"
_CHUNKED, _SNAPSHOT, _RECURRENT = range(3)


def compare_with_recurrence(
    kernels: KernelSet, inputs: KdaInputs, weights: KdaWeights, like: KdaCache, ledger: Ledger
) -> None:
    """Runs one sequence both ways, and compares outputs, states and a snapshot taken half way."""
    device, count = inputs.q.device, len(inputs.q)
    middle, compare = (count + 1) // 2, partial(ledger.compare, OP)

    def index(value: int) -> Tensor:
        return torch.tensor([value], dtype=torch.int32, device=device)

    history, state = (p.new_full((3, *p.shape[1:]), torch.nan) for p in (like.history, like.state))
    whole = KdaCache(history, state, index(_CHUNKED), index(middle), index(_SNAPSHOT))
    chunked = kernels.kda(inputs, weights, whole, Sequences.of([count], [0], device))

    single = replace(whole, slots=index(_RECURRENT), snapshot_after=None, snapshot_slots=None)
    outputs = []
    for past in range(count):
        token = KdaInputs(*(part[past : past + 1] for part in inputs))
        outputs.append(kernels.kda(token, weights, single, Sequences.of([1], [past], device)))
        if past + 1 == middle:
            compare("a snapshot's state", state[[_SNAPSHOT]], state[[_RECURRENT]])
            compare("a snapshot's history", history[[_SNAPSHOT]], history[[_RECURRENT]])
    compare("the output", chunked, torch.cat(outputs))
    compare("the state", state[[_CHUNKED]], state[[_RECURRENT]])
