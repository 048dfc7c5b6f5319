"""Keeps SGLang's snapshots where they are needed, and where its radix cache believes them to be."""

import math
from functools import cache
from typing import Any

from k3_plugin.hosts.reach import patches


@cache
def keep_on_page_boundaries(page_size: int) -> None:
    """Ends chunks on a page where that is possible, and otherwise skips the next snapshot.

    A mixed batch can end a chunk inside a page, and SGLang counts the next snapshot from there. It
    then files the state after, say, 255 tokens under 192, and every hit on it answers wrongly.
    """
    _end_chunks_on_pages(page_size)
    _skip_snapshots_off_pages(page_size)


@patches("sglang.srt.managers.scheduler_components.prefill_admission:mamba_prefill_chunk_grid")
def _end_chunks_on_pages(chunk_grid: Any, page_size: int) -> Any:
    return lambda tree_cache: math.lcm(chunk_grid(tree_cache), page_size)


@patches("sglang.srt.managers.schedule_batch:prefill_checkpoint_boundary")
def _skip_snapshots_off_pages(boundary: Any, page_size: int) -> Any:
    def boundary_on_a_page(prefix_len: int, extend_len: int, checkpoint_grid: int) -> int | None:
        return None if prefix_len % page_size else boundary(prefix_len, extend_len, checkpoint_grid)

    return boundary_on_a_page


@cache
@patches("sglang.srt.mem_cache.unified_cache.components.mamba:MambaComponent._defers_checkpoint")
def keep_prompt_ends(defers: Any) -> Any:
    """Puts a prompt's last snapshot in the radix cache, before the reply's can overwrite it.

    SGLang does so only on a prefill server, or together with a snapshot of every chunk.
    """

    def defers_inside_prompt(states: Any, req: Any, computed: int, snapshot_at: int) -> bool:
        return computed < len(req.origin_input_ids) and defers(states, req, computed, snapshot_at)

    return defers_inside_prompt
