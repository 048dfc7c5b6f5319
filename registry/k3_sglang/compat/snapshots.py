"""Keeps SGLang's snapshots where its radix cache believes them to be."""

import math
from functools import cache

from sglang.srt.managers import schedule_batch
from sglang.srt.managers.scheduler_components import prefill_admission

from k3_sglang.compat.hooks import replace


@cache
def keep_on_page_boundaries(page_size: int) -> None:
    """A mixed batch can end a chunk inside a page, and SGLang counts the next snapshot from there.

    It then files the state after, say, 255 tokens under 192, and every hit on it answers wrongly.
    So chunks end on a page where they can, and otherwise the snapshot is not taken.
    """
    chunk_grid = prefill_admission.mamba_prefill_chunk_grid
    boundary = schedule_batch.prefill_checkpoint_boundary

    def boundary_on_a_page(prefix_len: int, extend_len: int, checkpoint_grid: int) -> int | None:
        return None if prefix_len % page_size else boundary(prefix_len, extend_len, checkpoint_grid)

    replace(schedule_batch, "prefill_checkpoint_boundary", boundary_on_a_page)
    replace(
        prefill_admission,
        "mamba_prefill_chunk_grid",
        lambda tree_cache: math.lcm(chunk_grid(tree_cache), page_size),
    )
