"""Adds speculative decoding to vLLM's Triton-free CPU runner.

vLLM's sampler draws a token at each position of a draft, as it would in plain decoding. A draft
token is accepted if it is the token drawn before it. So the output has the model's distribution,
and a seeded request gets the tokens that it would get with no speculation.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from k3_vllm.backends import DraftedKdaMetadata
from k3_vllm.cpu.ngram import NgramDrafter

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Drafter(Protocol):
    def propose(self, batch: InputBatch, num_sampled: Tensor) -> list[list[int]]:
        """Returns each row's draft, which may be empty. The request states hold the new tokens."""


class SpeculativeRunner(StandaloneCPUModelRunner):
    drafter: Drafter

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.structured_outputs_worker.mask_stride = self.vllm_config.num_speculative_tokens + 1
        if self.vllm_config.speculative_config.use_dspark():
            from k3_vllm.cpu.dspark import DSparkDrafter

            self.drafter = DSparkDrafter(self)
        else:
            self.drafter = NgramDrafter(self.vllm_config.speculative_config, self.req_states)
        # These fill 0 to 1 evenly, so even a short run has the synthetic rates, on every rank.
        self._luck = (step * _GOLDEN_RATIO % 1 for step in itertools.count())
        self._proposed: DraftTokenIds | None = None

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState
    ) -> InputBatch:
        """Feeds each draft after its request's last token, and asks for logits at all of them."""
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        scheduled = scheduler_output.scheduled_spec_decode_tokens
        self._drafts = [scheduled.get(request, []) for request in batch.req_ids]
        if not scheduled:
            return batch
        for row, draft in enumerate(self._drafts):
            if draft:
                start, end = batch.query_start_loc_np[row : row + 2]
                request, past = batch.idx_mapping_np[row], batch.num_computed_tokens_np[row]
                batch.input_ids[start] = self.req_states.all_token_ids[request, past]
                # vLLM pads a prompt's last token with drafts of -1, which nothing equals.
                batch.input_ids[start + 1 : end] = torch.tensor(draft).clamp(min=0)
                batch.is_prefilling_np[row] = False
        return _with_logits(batch, np.array([len(draft) + 1 for draft in self._drafts]))

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: Any
    ) -> tuple[Any, Tensor, Tensor]:
        output, num_sampled, num_rejected = super().sample(
            hidden_states, input_batch, grammar_output
        )
        if not any(self._drafts):
            return output, num_sampled, num_rejected

        counts = input_batch.cu_num_logits.diff().tolist()
        drawn = output.sampled_token_ids.flatten().split(counts)
        if rates := self.vllm_config.speculative_config.synthetic_acceptance_rates:
            self._accept_by_chance(drawn, rates)
        accepted = num_sampled.new_tensor(list(map(_agreeing, self._drafts, drawn)))
        output.sampled_token_ids = torch.nn.utils.rnn.pad_sequence(list(drawn), batch_first=True)
        output.num_sampled, output.num_rejected = num_sampled + accepted, num_rejected - accepted
        if output.num_nans is not None:
            output.num_nans = torch.stack([part.sum() for part in output.num_nans.split(counts)])
        for metadata in self.model.step_metadata.values():
            if isinstance(metadata, DraftedKdaMetadata):
                metadata.commit_recoverssm_state(output.num_sampled)
        return output, output.num_sampled, output.num_rejected

    def _accept_by_chance(self, drawn: Sequence[Tensor], rates: list[float]) -> None:
        """Makes the draws agree with the drafts at vLLM's synthetic rates, which are for timing."""
        for draft, tokens in zip(self._drafts, drawn, strict=True):
            luck = next(self._luck)
            forced = [token for token, rate in zip(draft, rates, strict=False) if luck < rate]
            if -1 not in forced:
                tokens[: len(forced)] = tokens.new_tensor(forced)

    def sample_tokens(self, grammar_output: Any) -> Any:
        step = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if step is not None:
            num_sampled = torch.tensor([len(tokens) for tokens in output.sampled_token_ids])
            drafts = self.drafter.propose(step.input_batch, num_sampled)
            self._proposed = DraftTokenIds(step.input_batch.req_ids, drafts)
        return output

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        proposed, self._proposed = self._proposed, None
        return proposed


def _with_logits(batch: InputBatch, counts: np.ndarray) -> InputBatch:
    """Asks for logits at the last `counts[row]` tokens of each row."""
    starts = np.concatenate([[0], counts.cumsum()], dtype=np.int32)
    rows = np.repeat(np.arange(len(counts)), counts)
    offsets = np.arange(len(rows)) - starts[rows]
    return replace(
        batch,
        logits_indices=torch.from_numpy((batch.query_start_loc_np[1:] - counts)[rows] + offsets),
        cu_num_logits=torch.from_numpy(starts),
        cu_num_logits_np=starts,
        expanded_idx_mapping=batch.idx_mapping[rows],
        expanded_local_pos=torch.from_numpy(offsets).int(),
    )


def _agreeing(draft: list[int], drawn: Tensor) -> int:
    pairs = enumerate(zip(draft, drawn.tolist(), strict=False))
    return next((index for index, (ours, its) in pairs if ours != its), len(draft))
