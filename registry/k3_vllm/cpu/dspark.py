"""Drafts with vLLM's own DSpark model under the CPU runner. vLLM's proposer needs Triton."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.v1.worker.cpu.gumbel import gumbel_sample
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dspark.utils import load_dspark_model
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.utils import get_parallel_drafting_token_id

from k3_vllm.compat import cpu as compat
from k3_vllm.cpu.draft_layers import DRAFT_OPS, DraftAttention


class DSparkDrafter:
    """Stores each step's hidden states as the draft's context, then drafts a block a request."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._target = runner, runner.get_model()
        self._speculation = speculation = runner.vllm_config.speculative_config
        config = speculation.draft_model_config.hf_config
        self._mask = get_parallel_drafting_token_id(config)
        self._last_position = config.max_position_embeddings - 1

        compat.supply_runner_ops(DRAFT_OPS)
        compat.replace_draft_attention(DraftAttention)
        compat.multiply_with(self._target.core.kernels.linear)
        self.model = load_dspark_model(self._target, runner.vllm_config)
        self._layers = [layer.self_attn.attn for layer in self.model.model.layers]
        for layer, causal in zip(self._layers, self.model.get_draft_attn_causal(), strict=True):
            layer.causal = causal
        set_eagle3_aux_hidden_state_layers(self._target, speculation)
        self._target.register_forward_hook(self._take_states)

    def _take_states(self, _: nn.Module, __: Any, output: tuple[Tensor, list[Tensor]]) -> Tensor:
        """Keeps the states from the runner, which expects the model's output alone."""
        hidden, self._states = output
        return hidden

    def propose(self, batch: InputBatch, num_sampled: Tensor) -> list[list[int]]:
        tables = [self._target.step_metadata[layer.layer_name].page_table for layer in self._layers]
        self._store_context(batch, tables)
        drafts: list[list[int]] = [[] for _ in batch.req_ids]
        if len(rows := num_sampled.nonzero().flatten()):
            blocks = self._draft(batch.idx_mapping[rows], [table[rows] for table in tables])
            for row, block in zip(rows.tolist(), blocks.tolist(), strict=True):
                drafts[row] = block
        return drafts

    def _store_context(self, batch: InputBatch, tables: list[Tensor]) -> None:
        """Stores a row for each token. Those of rejected drafts are overwritten before a read."""
        rows = torch.repeat_interleave(batch.query_start_loc.diff())
        self.model.precompute_and_store_context_kv(
            self.model.combine_hidden_states(torch.cat(self._states, dim=1)),
            batch.positions.clamp(max=self._last_position),
            [
                layer.locate(table, rows, batch.positions)
                for layer, table in zip(self._layers, tables, strict=True)
            ],
        )
        del self._states

    def _draft(self, requests: Tensor, tables: list[Tensor]) -> Tensor:
        states, count = self._runner.req_states, self._speculation.num_speculative_tokens
        past, anchors = states.num_computed_tokens[requests], states.last_sampled_tokens[requests]
        # A draft that does not predict from the anchor's own row has one more row than tokens.
        size = self._speculation.speculator_config.num_query_tokens
        ids = nn.functional.pad(anchors, (0, size - 1), value=self._mask)
        positions = (past[:, None] + torch.arange(size)).clamp(max=self._last_position)
        for layer, table in zip(self._layers, tables, strict=True):
            layer.contexts = list(zip(table, past.tolist(), strict=True))
        hidden = self.model(ids.flatten(), positions.flatten()).unflatten(0, ids.shape)
        logits = self.model.compute_draft_logits(hidden[:, -count:].flatten(0, 1))

        tokens = [anchors[:, 0]]
        for offset, unbiased in enumerate(logits.unflatten(0, (-1, count)).unbind(1)):
            bias = self.model.markov_bias(self.model.markov_embed(tokens[-1]))
            tokens.append(self._choose(unbiased + bias, requests, past + offset))
        return torch.stack(tokens[1:], dim=1)

    def _choose(self, logits: Tensor, requests: Tensor, positions: Tensor) -> Tensor:
        if self._speculation.draft_sample_method == "greedy":
            return logits.argmax(-1)
        # With the noise that the sampler will use there, like distributions give the same token.
        sampling = self._runner.sampler.sampling_states
        return gumbel_sample(
            logits, requests, sampling.temperature, sampling.seeds, positions, True, False
        )
