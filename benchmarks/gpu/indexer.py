"""Times K3.1's indexer, which scores every cached key and picks the best."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.workloads import Workloads
from k3_kernels.indexer import Selection
from k3_kernels.indexer.triton import select

_HEADS, _PAGE_SIZE, _BINS = 32, 64, 8192


def picks(make: Workloads, count: int, new: int, context: int, top_k: int) -> Case:
    step, size = make.mla([new] * count, context - new, _PAGE_SIZE), make.shapes.head_size
    tokens, width = count * new, step.latent.shape[1] + size
    cache = replace(step.cache, pages=make.activations(*step.cache.pages.shape[:2], width))
    inputs = [make.activations(tokens, *shape) for shape in ([_HEADS, size], [_HEADS], [width])]
    decoding = new == 1
    return Case(
        f"Indexer, {count} x {new} tokens, context {context}",
        lambda: Trial(partial(select, *inputs, cache, step.sequences, top_k), _as_sets),
        bytes_moved=count * context * size * cache.pages.itemsize if decoding else 0,
        flops=0 if decoding else 2 * tokens * (context - new // 2) * _HEADS * size,
        in_graph=decoding,
        swept=("indexer_decode" if decoding else "indexer_prefill",),
    )


def _as_sets(picked: Selection) -> Tensor:
    """Counts each token's picks by bin, so that a near tie moves one count and not a whole list."""
    bins = picked.slots.long() % _BINS
    return bins.new_zeros(len(bins), _BINS).scatter_add_(1, bins, torch.ones_like(bins))
