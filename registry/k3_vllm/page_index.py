"""Lets requests share a prefix that ends inside a cache block."""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

from k3_vllm import compat
from k3_vllm.replies import keep_replies


class MlaPageManager(FullAttentionManager):
    """Indexes every hit boundary of a prompt, where vLLM indexes only block ends and its tail.

    vLLM snapshots the KDA state where it sees a request leave the cached pages. A block holds
    some 5,700 tokens at K3's widths, so it would never see a shorter shared system prompt.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # No other code of our model runs in the scheduler.
        keep_replies(self.block_pool)
        compat.split_prefills_by_state_blocks()

    def cache_blocks(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().cache_blocks(request, *args, **kwargs)
        if request.num_computed_tokens == request.num_prompt_tokens:
            self._index_prompt(request)

    def cache_blocks_on_free(self, request: Request) -> None:
        """Indexes the prompt again, as a block that filled while decoding lost its entries."""
        super().cache_blocks_on_free(request)
        self._index_prompt(request)

    def _index_prompt(self, request: Request) -> None:
        unit = self.block_pool.hash_block_size
        # A hit inside a block copies it before the step runs, so this step's rows do not count.
        written = min(request.num_computed_tokens, request.num_prompt_tokens)
        for index, block in enumerate(self.req_to_blocks.get(request.request_id, ())):
            # An entry past the block's own would replace it, and vouch for rows that vLLM does not.
            end = min(written + 1, block.block_hash_num_tokens or 0)
            for boundary in range(index * self.block_size + unit, end, unit):
                self.block_pool.cache_partial_block(
                    request, block, boundary, self.kv_cache_group_id, self.block_size
                )
