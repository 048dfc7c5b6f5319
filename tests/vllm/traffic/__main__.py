"""Run in vLLM's environment: drives the scheduler as its engine does, and prints what it saw."""

import json
import os
import sys
import tempfile
import traceback
from collections import Counter, deque
from random import Random
from typing import NamedTuple
from unittest.mock import patch

import torch
from vllm import EngineArgs, SamplingParams
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from k3_vllm.page_index import MlaPageManager
from tests.checkpoints import TINY
from tests.vllm.traffic.worker import ROWS, STATES, Text, Tiers, Worker

CHATS, TURNS = 4, 4


class Setup(NamedTuple):
    block_size: int
    drafts: int = 0
    overlap: bool = False
    stages: int = 1
    on_gpu: bool = True  # where vLLM's own model serves
    checkpoint_alignment: int | None = 16  # None for a kernel that leaves no state inside a chunk
    tiers: bool = True
    retention: int | None = 0
    hostile: bool = False  # blocks run short, requests are aborted, and loads fail
    blocks: int = 200


def configure(setup):
    arguments = {"max_model_len": 16_384, "block_size": setup.block_size, "max_num_seqs": CHATS}
    arguments |= {"skip_tokenizer_init": True, "language_model_only": True, "prefix_match_unit": 64}
    arguments |= {"max_num_batched_tokens": setup.block_size * 3 // 2}
    if setup.drafts:
        ngram = {"method": "ngram", "prompt_lookup_max": 3}
        arguments["speculative_config"] = ngram | {"num_speculative_tokens": setup.drafts}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ):
        os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
        os.environ.update({"K3_CACHE_DIR": folder} if setup.tiers else {})
        config = EngineArgs(str(TINY), **arguments).create_engine_config()
    config.scheduler_config.async_scheduling = setup.overlap
    config.parallel_config.pipeline_parallel_size = setup.stages
    config.cache_config.num_gpu_blocks = setup.blocks
    return config


def new_scheduler(config, setup):
    size, alignment = setup.block_size, setup.checkpoint_alignment
    rows = kv.MLAAttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    state = kv.MambaSpec(size, ((size,),), (torch.float32,))
    pages = FullAttentionManager if setup.on_gpu else MlaPageManager
    states = MambaManager.config(
        enable_prefix_caching=True,
        num_prefill_checkpoint_blocks=int(bool(alignment)),
        prefill_checkpoint_alignment=alignment,
    )
    groups = [kv.KVCacheGroup({"rows": rows}, pages.config(), size)]
    groups += [kv.KVCacheGroup({f"state {n}": state}, states, size) for n in STATES]
    caches = kv.KVCacheConfig(setup.blocks, [], groups, setup.retention)
    kind = AsyncScheduler if setup.overlap else Scheduler
    return kind(config, caches, StructuredOutputManager(config), size, 64)


class Engine:
    def __init__(self, config, setup, seed, seen):
        self.setup, self.random, self.seen = setup, Random(seed), seen
        self.scheduler, self.depth = new_scheduler(config, setup), config.max_concurrent_batches
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.texts, self.in_flight, self.requests, self.promised = {}, deque(), {}, {}
        tiers = Tiers(self.random) if setup.tiers else None
        if tiers:
            self.scheduler.connector.cache = tiers
        self.worker = Worker(self.random, self.texts, tiers, setup)

    def run(self):
        """Each chat starts shortly before a block's end, so that its turns cross it."""
        random, before = self.random, max(100, self.setup.block_size - 500)
        shared = random.choices(range(499), k=before)
        chats = [self.chat(shared) for _ in range(CHATS)]
        for _ in range(100_000):
            chats = [chat for chat in chats if next(chat, False)]
            if not (chats or self.in_flight or self.scheduler.has_requests()):
                break
            self.step()
        assert not chats, "the scheduler is stuck"
        assert self.scheduler.reset_prefix_cache(), "a block was never freed"

    def chat(self, history):
        random, promised = self.random, 0
        for _ in range(TURNS):
            prompt = history + random.choices(range(499), k=random.choice([1, 30, 64, 150]))
            # Half of the replies end within a few tokens of a boundary.
            length = -len(prompt) % 64 + random.choice([62, 126, 190]) + random.randrange(6)
            request = self.send(prompt, random.choice([length, random.randint(1, 260)]), promised)
            while not request.is_finished():
                yield True
            for _ in range(random.choice([0, 1, 8]) if self.setup.hostile else 8):
                yield True
            history = list(request.all_token_ids)
            assert history == self.texts[request.request_id].tokens[: len(history)]
            self.seen["preemptions"] += request.num_preemptions
            promised = len(history) - 1 - 128  # a reply's last token was never computed
            if random.random() < 0.2:  # the client drops the reply
                history, promised = prompt, (len(prompt) - 1) // 64 * 64 - 64

    def send(self, prompt, reply_tokens, promised):
        name = f"request {len(self.texts)}"
        self.texts[name], self.promised[name] = Text(prompt, reply_tokens), promised
        sampling = SamplingParams(max_tokens=reply_tokens, ignore_eos=True)
        hasher = get_request_block_hasher(64, sha256)
        request = self.requests[name] = Request(name, prompt, sampling, None, block_hasher=hasher)
        self.scheduler.add_request(request)
        return request

    def step(self):
        scheduler = self.scheduler
        if scheduler.should_schedule():
            self.send_step()
            if len(self.in_flight) < self.depth and scheduler.should_schedule():
                return
        if self.setup.hostile and scheduler.requests and self.random.random() < 0.005:
            name = self.random.choice(sorted(scheduler.requests))
            scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
            self.seen["aborts"] += 1
        if self.in_flight:
            step, output, saved = self.in_flight.popleft()
            # Another connector's transfer is not ordered after this step, and takes any free block.
            if scheduler.defer_block_free and step.total_num_scheduled_tokens:
                assert all(self.pool.blocks[n].ref_cnt for n in saved), "a save's block is free"
            scheduler.update_from_output(step, output)
            if self.setup.drafts and not self.setup.overlap:
                drafts = [[0] * self.setup.drafts for _ in output.req_ids]
                scheduler.update_draft_token_ids(DraftTokenIds(output.req_ids, drafts))

    def send_step(self):
        step, saved = self.scheduler.schedule(), []
        for new in step.scheduled_new_reqs:
            promised, resumed = self.promised.pop(new.req_id, 0), new.num_computed_tokens
            assert self.setup.hostile or resumed >= promised, f"{resumed} cached, not {promised}"
        if jobs := step.kv_connector_metadata:
            self.seen["loads"] += len(jobs.loads)
            for job in jobs.saves:
                self.seen["replies saved"] += bool(job.ends_reply and job.state_blocks)
                saved += [*job.state_blocks.values(), job.page_blocks[ROWS][0]]
        self.in_flight.append((step, self.worker.run(step), saved))
        if self.setup.tiers and self.random.random() < 0.05:  # so that the tiers must serve
            self.evict_old_turns()

    def evict_old_turns(self):
        for chat in self.requests.values():
            if chat.is_finished():
                for tokens in chat.block_hashes[-5:]:
                    for group in STATES:
                        found = self.pool.get_cached_block(tokens, [group]) or ()
                        self.pool.evict_blocks({b.block_id for b in found if not b.ref_cnt})


def simulate(setup, seeds):
    config, seen = configure(setup), Counter()
    runner = patch.object(
        current_platform, "uses_standalone_cpu_model_runner", return_value=not setup.on_gpu
    )
    for seed in range(seeds):
        if setup.hostile:
            setup = setup._replace(blocks=14 + seed % 3 * 3)
        try:
            with runner:
                Engine(config, setup, seed, seen).run()
        except Exception:
            return {"failure": f"seed {seed}: {traceback.format_exc()}"}
    return seen


if __name__ == "__main__":
    init_none_hash(sha256)
    seeds, setups = int(sys.argv[1]), json.loads(sys.argv[2])
    print("RESULT", json.dumps([simulate(Setup(**setup), seeds) for setup in setups]))
