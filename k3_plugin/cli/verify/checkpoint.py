"""Checks a checkpoint's files, and takes a few sequences through it with each kernel checked."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from k3_kernels.cpu_options import integer_experts
from k3_kernels.kernel_set import KernelSet, load_kernels
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.index import open_shards
from k3_plugin.checkpoint.naming import VISION_PREFIXES
from k3_plugin.checkpoint.rounded import Projections
from k3_plugin.cli.probing.layerwise import Layerwise, load_layer
from k3_plugin.cli.reporting.checks import Check
from k3_plugin.cli.reporting.text import progress, readable_size
from k3_plugin.cli.verify import recurrence
from k3_plugin.cli.verify.ledger import BOUNDS, Ledger
from k3_plugin.cli.verify.shadow import Shadow
from k3_plugin.cli.verify.signature import Signature, sign
from k3_plugin.model.source import Source
from k3_plugin.model.vision_config import VisionConfig
from k3_plugin.serving.vision import open_tower

# New tokens by slot: prefills of more and less than a chunk; a decode, a one-token prompt and a
# prefill's second chunk in one batch; and decodes alone.
_STEPS = ({0: 70, 1: 5}, {1: 1, 2: 1, 0: 21}, {0: 1, 1: 1, 2: 1})
# K3.1 is dense up to 2,048 tokens. With this limit, the sequences above make it choose.
_TOP_K = 32


def check_files(folder: Path) -> str:
    """Checks the vision tower's tensors, which loading the text model skips, and sums all up."""
    shards = open_shards(folder)
    if any(name.startswith(VISION_PREFIXES) for name in shards):
        open_tower(folder, VisionConfig.from_dict(read_json(folder / "config.json")))
    sizes = [shard.path.stat().st_size for shard in set(shards.values())]
    files = f"{len(sizes)} file{'s' * (len(sizes) > 1)} ({readable_size(sum(sizes))})"
    return f"{len(shards):,} tensors in {files} fit the config"


def run_layers(source: Source, projections: Projections) -> tuple[Ledger, list[Signature]]:
    """Runs up to the first bad layer: in bf16, which serves, and in fp32, which hides less."""
    ledger, signatures, config, rng = Ledger(), [], source.config, random.Random(0)
    if indexer := config.mla.indexer:
        mla = replace(config.mla, indexer=replace(indexer, top_k=min(indexer.top_k, _TOP_K)))
        config = replace(config, mla=mla)
    source, reference = replace(source, config=config), load_kernels("reference", source.device)
    integers = projections == "int4"
    reference = integer_experts(reference) if integers else reference
    source = Shadow(source.kernels, reference, ledger, integers).wrap(source)
    # Layers are signed with no rounding, so that any two reports can be compared.
    exact = replace(source, rounded=None)
    if integers:
        exact = replace(exact, kernels=load_kernels(source.kernels.name, source.device))
    tokens = range(config.vocab_size)
    steps = [{slot: rng.choices(tokens, k=n) for slot, n in step.items()} for step in _STEPS]
    runs = {dtype: Layerwise(replace(source, dtype=dtype), steps) for dtype in BOUNDS}
    for layer in progress(range(config.num_layers), "layers"):
        for dtype, run in runs.items():
            ledger.layer, ledger.dtype = layer, dtype
            run.advance(layer)
            if dtype == torch.float32:
                signatures.append(sign(load_layer(exact, layer)))
            if ledger.first:
                return ledger, signatures
    for dtype, run in runs.items():
        ledger.layer, ledger.dtype = None, dtype
        run.finish(rows=3)
    return ledger, signatures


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
