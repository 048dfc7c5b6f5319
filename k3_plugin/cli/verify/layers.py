"""Takes a few sequences through every layer of a checkpoint, with each kernel checked."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from k3_kernels.kernel_set import KernelSet, load_kernels
from k3_plugin.cli.probing.layerwise import Batch, Layerwise, Weights
from k3_plugin.cli.reporting.checks import Check
from k3_plugin.cli.reporting.text import progress
from k3_plugin.cli.verify import recurrence
from k3_plugin.cli.verify.ledger import BOUNDS, Ledger
from k3_plugin.cli.verify.shadow import Shadow
from k3_plugin.cli.verify.signature import Signature, sign

# New tokens by slot: prefills of more and less than a chunk; a decode, a one-token prompt and a
# prefill's second chunk in one batch; and decodes alone.
_STEPS = ({0: 70, 1: 5}, {1: 1, 2: 1, 0: 21}, {0: 1, 1: 1, 2: 1})
# K3.1 is dense up to 2,048 tokens. With this limit, the sequences above make it choose.
_TOP_K = 32


@dataclass
class LayerResults:
    ledger: Ledger = field(default_factory=Ledger)
    signatures: list[Signature] = field(default_factory=list)


def run_layers(weights: Weights, kernels: KernelSet, device: torch.device) -> LayerResults:
    """bf16 is what serves, and fp32 shows faults that its rounding hides. Stops at a bad layer."""
    results, config = LayerResults(), weights.config
    ledger, steps = results.ledger, _steps(config.vocab_size)
    shadowed = Shadow(kernels, load_kernels("reference", device), ledger).kernels()
    if indexer := config.mla.indexer:
        mla = replace(config.mla, indexer=replace(indexer, top_k=min(indexer.top_k, _TOP_K)))
        weights = weights._replace(config=replace(config, mla=mla))
    runs = {dtype: Layerwise(weights, steps, shadowed, device, dtype) for dtype in BOUNDS}
    for layer in progress(range(config.num_layers), "layers"):
        for dtype, run in runs.items():
            ledger.layer, ledger.dtype = layer, dtype
            run.run(stage := run.load(layer))
            if dtype == torch.float32:
                results.signatures.append(sign(stage))
            del stage  # or a GPU would hold two layers at once
            if ledger.first:
                return results
    for dtype, run in runs.items():
        ledger.layer, ledger.dtype = None, dtype
        list(run.finish(last_rows=3))
    return results


def judge(ledger: Ledger, kernels: KernelSet) -> Iterator[Check]:
    if first := ledger.first:
        remedy = "If K3_KERNELS=reference passes, the fast kernel is at fault, not the weights."
        yield Check(first.op, "failed", str(first), remedy)
    elif kernels.name == "reference":
        detail = "the outputs are finite, but there is no fast kernel to compare"
        yield Check("kernels", "warning", detail, "`k3 doctor` says why the reference serves.")
    else:
        for op, worst in ledger.worst.items():
            other = "the recurrence" if op == recurrence.OP else "the reference"
            errors = " and ".join(f"{error:.1e} in {dtype}" for dtype, error in worst.items())
            yield Check(op, "ok", f"differs from {other} by at most {errors}")


def _steps(vocab_size: int) -> list[Batch]:
    rng = random.Random(0)
    return [
        {slot: rng.choices(range(vocab_size), k=count) for slot, count in step.items()}
        for step in _STEPS
    ]
