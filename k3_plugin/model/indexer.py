"""Kimi K3.1's indexer, which picks the tokens that an MLA layer attends to."""

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.indexer import Selection
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences
from k3_plugin.model.indexer_config import IndexerConfig
from k3_plugin.model.source import Source


class Indexer:
    """Scores and picks tokens. It is not split over ranks, as they must all pick the same ones."""

    def __init__(self, source: Source, config: IndexerConfig) -> None:
        self.config = config
        self.select, self.scratch = source.kernels.select, source.kernels.scratch
        self.widen_query = source.linear("wq_b")
        self.project = source.linears("wk", "weights_proj")
        self.key_norm = source.fp32("k_norm.weight"), source.fp32("k_norm.bias"), source.config.eps

    def scratch_bytes(self, x: Tensor) -> int:
        """Bounds the memory of a call: the queries, and what the kernels take."""
        queries = len(x) * self.config.heads * self.config.head_size * x.itemsize
        return queries + self.scratch.select(len(x), self.config.top_k)

    def __call__(
        self, x: Tensor, query_latent: Tensor, latent: Tensor, cache: MlaCache, sequences: Sequences
    ) -> Selection:
        """Writes the new tokens' cache rows, and returns the positions that each attends to.

        A row holds the token's latent and then its key, so whatever moves one moves both.
        """
        key, weights = self.project(x)
        key = F.layer_norm(key.float(), key.shape[1:], *self.key_norm).to(x.dtype)
        query = self.widen_query(query_latent).unflatten(1, (self.config.heads, -1))
        rows = torch.cat([latent, key], dim=1)
        return self.select(query, weights, rows, cache, sequences, self.config.top_k)
