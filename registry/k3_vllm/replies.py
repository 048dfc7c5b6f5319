"""Keeps a snapshot near the end of each reply, so that a chat's next turn resumes after it.

vLLM keeps a decoding request's state only at the ends of blocks, which are thousands of tokens
apart. Nobody knows when a reply will end, so its state is copied at every *boundary* that it
passes, and each copy replaces the one before.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock, KVCacheBlockCopy
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.request import Request

from k3_plugin.cache.api import PAGE_TOKENS
from k3_plugin.hosts.reach import uses
from k3_vllm import compat, logger

# The next turn may recompute this many tokens. A shorter reply needs no snapshot of its own.
MAX_RECOMPUTED = 2 * PAGE_TOKENS


class Snapshot(NamedTuple):
    tokens: int
    blocks: dict[int, KVCacheBlock]  # by cache group
    hashes: tuple[bytes | None, ...] = ()  # those of the blocks, once they are in the prefix cache

    def is_cached(self) -> bool:
        """Return whether vLLM still has it. Like any cached block, it goes if memory is short."""
        return tuple(block.block_hash for block in self.blocks.values()) == self.hashes


class Reply(NamedTuple):
    """A finished request, with its last snapshot and its blocks in each group."""

    request: Request
    snapshot: Snapshot
    table: list[list[KVCacheBlock]]


@dataclass
class Replies:
    """While a step is scheduled, the replies that ended just before. It may read their blocks."""

    wanted: bool = False
    ended: list[Reply] = field(default_factory=list)


_REPLIES: WeakKeyDictionary[BlockPool, Replies] = WeakKeyDictionary()


def keep_replies(pool: BlockPool) -> Replies:
    """Turn reply snapshots on for the scheduler that owns `pool`."""
    compat.watch_scheduler(_keeper_for)
    return _REPLIES.setdefault(pool, Replies())


def _keeper_for(scheduler: Any) -> "ReplyKeeper | None":
    replies = _REPLIES.get(scheduler.kv_cache_manager.block_pool)
    if replies is None or not scheduler.cache_config.enable_prefix_caching:
        return None
    if _defers_states(scheduler.vllm_config):
        logger.warning("With --monokernel and speculation, no snapshot is kept after a reply")
        return None
    return ReplyKeeper(scheduler, replies)


def _defers_states(config: VllmConfig) -> bool:
    """vLLM's specialised decode applies a step's accepted tokens only during the next step."""
    return bool(config.kernel_config.monokernel and config.num_speculative_tokens)


def boundary_interval(config: VllmConfig, hit_tokens: int) -> int:
    """Speculation must cut a step short to stop on a boundary, so it gets as few as may be."""
    return math.lcm(MAX_RECOMPUTED if config.num_speculative_tokens else PAGE_TOKENS, hit_tokens)


def stop_on_boundaries(config: VllmConfig, hit_tokens: int) -> None:
    """Make this worker's speculative steps stop on each boundary, with the state in place."""
    speculates = config.num_speculative_tokens and config.cache_config.enable_prefix_caching
    on_gpu_runner = not current_platform.uses_standalone_cpu_model_runner()
    if speculates and on_gpu_runner and not _defers_states(config):
        interval = boundary_interval(config, hit_tokens)
        compat.accept_drafts_up_to(interval)
        if not config.cache_config.use_replayssm:
            compat.settle_states_at(interval)


class ReplyKeeper:
    """Follows one scheduler. A snapshot is copied as a step starts, and cached once it has run."""

    def __init__(self, scheduler: Any, replies: Replies) -> None:
        self._scheduler, self._replies = scheduler, replies
        self._pool: BlockPool = scheduler.kv_cache_manager.block_pool
        self._managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._states = {g: m for g, m in enumerate(self._managers) if isinstance(m, MambaManager)}
        hit_tokens = self._managers[0].cache_hit_alignment_tokens
        self._interval = boundary_interval(scheduler.vllm_config, hit_tokens)
        self._clips_drafts = (
            scheduler.num_spec_tokens and current_platform.uses_standalone_cpu_model_runner()
        )
        self._copying: dict[str, list[tuple[SchedulerOutput, Snapshot]]] = {}
        self._kept: dict[str, Snapshot] = {}
        self._freed: list[Reply] = []

    def schedule(self, schedule: Any) -> SchedulerOutput:
        if self._clips_drafts:
            for request in self._scheduler.running:
                room = -(request.num_computed_tokens + 1) % self._interval
                request.spec_token_ids = request.spec_token_ids[:room]

        # Nothing has been allocated since these were freed, but the cache may have been reset.
        ended = self._replies.ended = [r for r in self._freed if r.snapshot.is_cached()]
        held = [block for reply in ended for blocks in reply.table for block in blocks]
        held += [block for reply in ended for block in reply.snapshot.blocks.values()]
        self._pool.touch(held)
        step = schedule()
        self._copy_states(step)
        self._free_after_steps(held[::-1])
        ended.clear()
        self._freed.clear()  # with any that ended just now, as their blocks were not held
        return step

    def step_has_run(self, step: SchedulerOutput) -> None:
        """Cache the copies that were taken on a boundary. Call it before vLLM counts the step."""
        for request_id, copies in list(self._copying.items()):
            if copies[0][0] is not step:
                continue
            request, (_, snapshot) = self._scheduler.requests[request_id], copies.pop(0)
            if not copies:
                del self._copying[request_id]
            if request.num_computed_tokens - request.num_in_flight_tokens == snapshot.tokens:
                self._cache(request, snapshot)
            self._pool.free_blocks(snapshot.blocks.values())

    @uses("vllm.v1.core.single_type_kv_cache_manager:MambaManager._record_tip")
    def request_leaves(self, request: Request) -> None:
        """Let later requests reach the snapshot of one that has ended or is being preempted."""
        scheduler, request_id = self._scheduler, request.request_id
        for _, unused in self._copying.pop(request_id, ()):
            self._free_after_steps(list(unused.blocks.values()))
        snapshot = self._kept.pop(request_id, None)
        if not snapshot or not snapshot.is_cached():
            return
        for group, manager in enumerate(self._managers):
            if isinstance(manager, FullAttentionManager):
                prompt_end = scheduler.kv_cache_manager.get_state_checkpoint_tokens(
                    request.num_prompt_tokens
                )
                # A block's deeper entry replaces its others, so the prompt's is made again.
                for tokens in (snapshot.tokens, prompt_end):
                    if tokens % manager.block_size:
                        block = manager.req_to_blocks[request_id][tokens // manager.block_size]
                        self._pool.cache_partial_block(
                            request, block, tokens, group, manager.block_size
                        )
            elif group in self._states:  # so that vLLM evicts an old turn's snapshot first
                manager._record_tip(request_id, snapshot.blocks[group])
        if self._replies.wanted and request.is_finished():
            table = [
                [] if group in self._states else list(manager.req_to_blocks[request_id])
                for group, manager in enumerate(self._managers)
            ]
            self._freed.append(Reply(request, snapshot, table))

    @uses("vllm.v1.core.sched.scheduler:Scheduler._free_cow_retained_blocks")
    def _free_after_steps(self, blocks: list[KVCacheBlock]) -> None:
        """Another connector may write to any free block, without waiting for a step in flight."""
        if blocks:
            self._scheduler._free_cow_retained_blocks(blocks, self._scheduler.sched_step_seq)

    def _copy_states(self, step: SchedulerOutput) -> None:
        running = step.scheduled_cached_reqs
        for request_id, start in zip(running.req_ids, running.num_computed_tokens, strict=True):
            request = self._scheduler.requests[request_id]
            boundary = start - start % self._interval
            # While an earlier step is in flight, `start` counts drafts that it may yet reject.
            unsure = request.num_in_flight_tokens - step.num_scheduled_tokens[request_id] - 1
            if boundary >= start - max(unsure, 0) and self._is_worth_keeping(request, boundary):
                self._copy_state(step, request_id, boundary)

    def _is_worth_keeping(self, request: Request, boundary: int) -> bool:
        prompt_end = (request.num_prompt_tokens - 1) // PAGE_TOKENS * PAGE_TOKENS
        in_reply = boundary >= request.num_prompt_tokens and not request.resumable
        return in_reply and boundary + self._interval > prompt_end + MAX_RECOMPUTED

    def _copy_state(self, step: SchedulerOutput, request_id: str, tokens: int) -> None:
        pool, copies = self._pool, step.kv_cache_block_copies or []
        sources = [
            manager.req_to_blocks[request_id][(tokens - 1) // manager.block_size]
            for manager in self._states.values()
        ]
        # vLLM may have freed the blocks of its own copies already, though the step still uses them.
        busy = [pool.blocks[block_id] for copy in copies for block_id in copy]
        pool.touch(busy)
        if pool.get_num_free_blocks() >= len(sources) and not any(b.is_null for b in sources):
            targets = pool.get_new_blocks(len(sources))
            step.kv_cache_block_copies = copies + [
                KVCacheBlockCopy(source.block_id, target.block_id)
                for source, target in zip(sources, targets, strict=True)
            ]
            snapshot = Snapshot(tokens, dict(zip(self._states, targets, strict=True)))
            self._copying.setdefault(request_id, []).append((step, snapshot))
        pool.free_blocks(busy)

    def _cache(self, request: Request, snapshot: Snapshot) -> None:
        pool = self._pool
        if len(request.block_hashes) * pool.hash_block_size < snapshot.tokens:
            return  # a draft that looks ahead needs tokens that are not known yet
        if (old := self._kept.get(request.request_id)) and old.is_cached():
            pool.touch(blocks := list(old.blocks.values()))
            pool.evict_blocks({block.block_id for block in blocks})
            pool.free_blocks(blocks)  # with no hash they are reused first
        hashes = tuple(
            pool.cache_partial_block(
                request, block, snapshot.tokens, group, self._states[group].block_size
            )
            for group, block in snapshot.blocks.items()
        )
        self._kept[request.request_id] = snapshot._replace(hashes=hashes)
