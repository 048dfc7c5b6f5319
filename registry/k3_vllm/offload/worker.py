"""The connector's half in each worker: it moves the bytes."""

from collections import defaultdict, deque
from functools import partial

import torch

from k3_plugin.cache.restore import Restore
from k3_plugin.cache.saver import Saver
from k3_plugin.cache.store import Store
from k3_plugin.cache.tensors import check_layout, mark_ready
from k3_vllm import compat, logger
from k3_vllm.offload.blocks import Blocks
from k3_vllm.offload.messages import Outcome, Transfer

# Each holds a few records in flight, so this bounds the memory of a burst.
_MAX_RESTORES = 4


class WorkerSide:
    def __init__(self, store: Store, blocks: Blocks) -> None:
        null_page, null_slot = (
            blocks.page(defaultdict(lambda: [0]), 0),
            blocks.slots(defaultdict(int)),
        )
        check_layout(store.layout, blocks.part, null_page, null_slot)
        self._store, self._blocks = store, blocks
        self._saver = Saver(store, blocks.part)
        self._waiting: deque[Transfer] = deque()
        self._running: dict[str, Restore] = {}
        self._refused: list[Outcome] = []
        self._weights_changed = False
        compat.before_weight_reload(self._stop_caching)

    def load(self, transfers: list[Transfer]) -> None:
        blocks = self._blocks
        if self._weights_changed:
            self._refused += [
                Outcome(job.request_id, "disk", "weights_changed") for job in transfers
            ]
        elif transfers:
            with torch.inference_mode():
                for job in transfers:
                    blocks.zero_after(job.page_blocks, len(job.chain))
            mark_ready(blocks.device)
            self._waiting += transfers
        while self._waiting and len(self._running) < _MAX_RESTORES:
            job = self._waiting.popleft()
            self._running[job.request_id] = Restore(
                self._store,
                blocks.part,
                job.chain,
                range(job.first_page, len(job.chain)),
                partial(blocks.page, job.page_blocks),
                blocks.slots(job.state_blocks),
            )

    def save(self, transfers: list[Transfer]) -> None:
        for job in () if self._weights_changed else transfers:
            self._saver.save_pages(job.chain, partial(self._blocks.page, job.page_blocks))
            if job.state_blocks:
                self._saver.save_state(job.chain, self._blocks.slots(job.state_blocks))

    def take_finished(self) -> list[Outcome]:
        finished = [
            Outcome(request_id, restore.tier, restore.failure)
            for request_id, restore in self._running.items()
            if restore.done()
        ]
        for outcome in finished:
            del self._running[outcome.request_id]
        refused, self._refused = self._refused, []
        return finished + refused

    def _stop_caching(self) -> None:
        logger.warning("The weights are being updated, so the tiered cache is off until a restart")
        self._weights_changed = True
