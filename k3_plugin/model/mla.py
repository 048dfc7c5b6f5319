"""A multi-head latent attention layer, with no positional encoding."""

import torch
from torch import Tensor

from k3_kernels.indexer.attend import attend_selected
from k3_kernels.mla import MlaCache
from k3_kernels.recording import in_python
from k3_plugin.model.indexer import Indexer
from k3_plugin.model.source import Source
from k3_plugin.model.step import Step

# Moonshot's code leaves the two latent norms at this default, rather than at `rms_norm_eps`.
LATENT_NORM_EPS = 1e-6


class Mla:
    def __init__(self, source: Source, layer: int) -> None:
        self.config = config = source.config.mla
        self.layer = layer
        self.heads = config.heads // source.placement.tensor.ranks
        self.attend, self.scratch = source.kernels.mla, source.kernels.scratch
        self.project = source.linears(
            "q_a_proj" if config.query_rank else "q_proj",
            "kv_a_proj_with_mqa",
            *(["g_proj"] if config.gated else []),
        )
        self.join_latent = source.joiner(config.latent_width)
        if config.query_rank:
            self.join_query = source.joiner(config.query_rank)
            self.query_norm = source.norm("q_a_layernorm", LATENT_NORM_EPS)
            self.widen_query = source.linear("q_b_proj")
        self.latent_norm = source.norm("kv_a_layernorm", LATENT_NORM_EPS)
        self.kv_b = source.matrix("kv_b_proj").unflatten(0, (self.heads, -1))
        self.indexer = Indexer(source.under("indexer"), config.indexer) if config.indexer else None
        self.output = source.linear("o_proj")
        self.all_reduce = source.collectives.all_reduce

    def __call__(self, x: Tensor, step: Step | None) -> Tensor:
        query, latent, *gates = self.project(x)
        latent = self.join_latent(latent)
        if self.config.query_rank:
            query_latent = self.query_norm(self.join_query(query))
            query = self.widen_query(query_latent)
        query, gate = query.unflatten(1, (self.heads, -1)), gates[0] if gates else None
        rank = self.config.latent_rank
        latent = torch.cat([self.latent_norm(latent[:, :rank]), latent[:, rank:]], dim=1)
        if step is None:
            heads = x.new_zeros(len(x), self.heads * self.config.value_size)
            size = self.indexer.scratch_bytes(x) if self.indexer else 0
            x.new_empty(size + self.scratch.mla(query, self.kv_b), dtype=torch.uint8)
        elif self.indexer:
            heads = self._attend_sparsely(step, x, query_latent, query, latent, gate)
        else:
            cache = step.mla_cache(self.layer)
            heads = self.attend(query, latent, self.kv_b, gate, cache, step.sequences)
        return self.all_reduce(self.output(heads))

    @in_python
    def _attend_sparsely(
        self,
        step: Step,
        x: Tensor,
        query_latent: Tensor,
        query: Tensor,
        latent: Tensor,
        gate: Tensor | None,
    ) -> Tensor:
        assert self.indexer
        cache, sequences = step.mla_cache(self.layer), step.sequences
        selection = self.indexer(x, query_latent, latent, cache, sequences)
        cache = MlaCache(cache.pages[..., : self.config.latent_width], cache.page_table)
        # A decode step may be a captured graph, whose `max_length` says nothing of a replay.
        if sequences.max_query_len <= 1 or sequences.max_length > self.indexer.config.top_k:
            return attend_selected(self.attend, query, self.kv_b, gate, cache.pages, selection)
        return self.attend(query, latent, self.kv_b, gate, cache, sequences)
