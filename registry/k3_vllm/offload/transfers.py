"""Runs one worker's loads and saves: in place if a page can be viewed, or else through a copy."""

from collections.abc import Iterator
from functools import partial

import torch
from vllm.distributed import get_dcp_group

from k3_plugin.cache.api import PAGE_TOKENS, PageViews, Restore, TieredCache, TierLabel, Views
from k3_vllm.offload.blocks import Blocks, Stretch
from k3_vllm.offload.messages import Outcome, Transfer

# Under context parallelism this many pages are copied at a time, which bounds the device's memory.
_BATCH_PAGES = 64


def save(cache: TieredCache, blocks: Blocks, job: Transfer) -> None:
    if blocks.dealt:
        ranks, first = get_dcp_group(), torch.tensor(cache.first_unsaved(job.chain))
        torch.distributed.all_reduce(first, torch.distributed.ReduceOp.MIN, ranks.cpu_group)
        for pages in _batches(int(first), len(job.chain)):
            stretch = blocks.stretch(blocks.paged, job.page_blocks, _tokens(pages))
            stretch.read()
            stretch.add_other_ranks(blocks.dealt, ranks)
            cache.save(job.chain[: pages.stop], _page_views(stretch, pages), salt=job.salt)
    else:
        cache.save(job.chain, PageViews(partial(blocks.page, job.page_blocks)), salt=job.salt)
    if job.state_blocks:
        window = _window(blocks, job)
        window.read()
        snapshot = _snapshot(blocks, job, window)
        cache.save(job.chain, snapshot=snapshot, salt=job.salt, ends_reply=job.ends_reply)


class Load:
    """A running load. It advances only when it is polled, on the thread that runs the model."""

    def __init__(self, cache: TieredCache, blocks: Blocks, job: Transfer) -> None:
        self._cache, self._blocks, self._job = cache, blocks, job
        self._restores = self._steps()
        self._restore, self._tier = next(self._restores), TierLabel.RAM

    @torch.inference_mode()
    def poll(self) -> Outcome | None:
        """Return how it ended, or None if it has not."""
        while self._restore.done():
            self._tier = TierLabel.slowest([self._tier, self._restore.slowest_tier])
            if self._restore.failure or not (following := next(self._restores, None)):
                return Outcome(self._job.request_id, self._tier, self._restore.failure)
            self._restore = following
        return None

    def _steps(self) -> Iterator[Restore]:
        cache, blocks, job = self._cache, self._blocks, self._job
        direct = PageViews(partial(blocks.page, job.page_blocks), job.first_page)
        window = _window(blocks, job)
        snapshot = _snapshot(blocks, job, window)
        yield cache.restore(job.chain, None if blocks.dealt else direct, snapshot, job.salt)
        window.write()
        for pages in _batches(job.first_page, len(job.chain)) if blocks.dealt else ():
            stretch = blocks.stretch(blocks.paged, job.page_blocks, _tokens(pages))
            yield cache.restore(job.chain[: pages.stop], _page_views(stretch, pages), salt=job.salt)
            stretch.write()


def _batches(first: int, end: int) -> Iterator[range]:
    return (range(at, min(at + _BATCH_PAGES, end)) for at in range(first, end, _BATCH_PAGES))


def _tokens(pages: range) -> range:
    return range(pages.start * PAGE_TOKENS, pages.stop * PAGE_TOKENS)


def _page_views(stretch: Stretch, pages: range) -> PageViews:
    def at(index: int) -> Views:
        start = (index - pages.start) * PAGE_TOKENS
        return stretch.views(slice(start, start + PAGE_TOKENS))

    return PageViews(at, pages.start)


def _window(blocks: Blocks, job: Transfer) -> Stretch:
    """Return the draft's window at the job's end. Other requests share what the host had."""
    end = len(job.chain) * PAGE_TOKENS
    tokens = range(end - blocks.window, end)
    return blocks.stretch(blocks.windowed, job.page_blocks, tokens, job.first_page * PAGE_TOKENS)


def _snapshot(blocks: Blocks, job: Transfer, window: Stretch) -> Views:
    return {**blocks.state(job.state_blocks), **window.views()}
