"""SGLang's n-gram worker, with each tree of drafts cut to one chain.

KDA takes its tokens in one order, so it cannot verify the branches of a tree in one pass.
"""

from typing import Any

import numpy as np
from sglang.srt.speculative.ngram_worker import NGRAMWorker

from k3_plugin.hosts.reach import inherits, patches

_PADDING = 0


@inherits("_prepare_draft_tokens", "_prepare_for_speculative_decoding")
class ChainWorker(NGRAMWorker):
    def _prepare_draft_tokens(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        tokens, ancestors = super()._prepare_draft_tokens(batch)
        width = self.draft_token_num
        trees = zip(tokens.reshape(-1, width), ancestors.reshape(-1, width, width), strict=True)
        chains = [longest_chain(*tree) for tree in trees]
        self._lengths = list(map(len, chains))
        padded = [np.pad(chain, (0, width - len(chain))) for chain in chains]
        return np.concatenate(padded), np.tile(np.tri(width, dtype=bool).ravel(), len(chains))

    def _prepare_for_speculative_decoding(self, batch: Any) -> None:
        """Says how many of each request's tokens the model must run, in `chain_lengths`.

        SGLang pads every draft to one width. A GPU's kernels may accept the padding, so they need
        its logits. On a CPU it would cost as much as a real draft, and is skipped.
        """
        super()._prepare_for_speculative_decoding(batch)
        if batch.forward_mode.is_target_verify():
            whole = [self.draft_token_num] * len(batch.reqs)
            batch.spec_info.chain_lengths = self._lengths if self.device == "cpu" else whole


def longest_chain(tokens: np.ndarray, ancestors: np.ndarray) -> np.ndarray:
    """Returns the deepest path from the root. Row i of `ancestors` marks the path to node i."""
    chain = tokens[ancestors[ancestors.sum(1).argmax()].astype(bool)]
    return chain[:1] if chain[1:].tolist() == [_PADDING] else chain


def verify_chains() -> None:
    _replace_worker()
    _leave_rows_in_place()
    _commit_by_replay()
    _keep_no_draft_states()


@patches("sglang.srt.speculative.ngram_worker:NGRAMWorker")
def _replace_worker(_: Any) -> type:
    return ChainWorker


@patches("sglang.srt.speculative.ngram_worker:move_accept_tokens_to_target_kvcache")
def _leave_rows_in_place(_: Any) -> Any:
    """Skips gathering the accepted MLA rows. Those of a chain already lie in order."""
    return lambda *_: None


@patches(
    "sglang.srt.layers.attention.hybrid_linear_attn_backend:"
    "HybridLinearAttnBackend.update_mamba_state_after_mtp_verify"
)
def _commit_by_replay(_: Any) -> Any:
    def commit(backends: Any, *, last_correct_step_indices: Any, **step: Any) -> None:
        backends.linear_attn_backend.commit(
            last_correct_step_indices, step["mamba_steps_to_track"], step["mamba_track_indices"]
        )

    return commit


@patches("sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator.__init__")
def _keep_no_draft_states(build: Any) -> Any:
    """Stops SGLang from setting aside a whole state for each draft position."""
    return lambda *args, **kwargs: build(*args, **kwargs | {"allocate_intermediate_ssm": False})
