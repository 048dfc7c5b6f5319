"""A worker and tiers whose rows and states are marks: one number for each prefix of tokens."""

import logging
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from vllm.v1.kv_cache_interface import is_mamba_prefill_checkpoint_valid
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from k3_plugin.cache.api import Fault, TierLabel
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.transfer.lookup import Match
from k3_vllm.offload.messages import Outcome, Report

ROWS, STATES, JUNK = 0, (1, 2), -1  # the cache groups, and a mark that no prefix has


class Text:
    """A prompt and all that the model would write after it."""

    def __init__(self, prompt, reply_tokens):
        self.tokens, marks = list(prompt), [0]
        for at in range(len(prompt) + reply_tokens + 32):  # steps in flight run past the end
            if at >= len(prompt):
                self.tokens.append(marks[-1] % 499)
            marks.append(hash((marks[-1], self.tokens[at])) % (1 << 60))
        self.marks = np.array(marks[1:])


class Tiers:
    def __init__(self, random):
        self.pages, self.snapshots, self._random = {}, {}, random
        self.metrics, self.keys = Metrics(logging.root), list

    def look_up(self, chain, local_pages, parts):
        stored = next((n for n, key in enumerate(chain) if key not in self.pages), len(chain))
        depths = [n + 1 for n in range(local_pages, stored) if chain[n] in self.snapshots]
        answers = [Match(max(depths, default=0), stored), *[None] * self._random.randrange(3)]
        return SimpleNamespace(poll=lambda: answers.pop() if answers[1:] else answers[0])


@dataclass
class Running:
    table: list[list[int]]
    computed: int
    prefill_end: int
    column: int  # of the block that has its state


class Worker:
    """Runs each step as it is sent. All groups share the blocks' memory, as they do in vLLM."""

    def __init__(self, random, texts, tiers, setup):
        self._random, self._texts, self._tiers, self._setup = random, texts, tiers, setup
        self._size = setup.block_size
        self._memory = np.full((setup.blocks, self._size), JUNK)
        self._running, self._loads = {}, []

    def run(self, step):
        self._memory[step.new_block_ids_to_zero or []] = JUNK
        if copies := step.kv_cache_block_copies:
            sources, targets = map(list, zip(*copies, strict=True))
            assert not {*sources} & {*targets}, "on a GPU, a step's copies run at once"
            self._memory[targets] = self._memory[sources]
        for new in step.scheduled_new_reqs:
            table, at = [list(ids) for ids in new.block_ids], new.num_computed_tokens
            end = len(new.prefill_token_ids)
            self._running[new.req_id] = Running(table, at, end, (at - 1) // self._size)
        others = step.scheduled_cached_reqs
        for name, added in zip(others.req_ids, others.new_block_ids, strict=True):
            for ids, more in zip(self._running[name].table, added or (), strict=False):
                ids += more

        counts, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        for name, count in counts.items():
            self._write_rows(name, count, len(drafts.get(name, ())))
        sampled = [self._forward(n, count, len(drafts.get(n, ()))) for n, count in counts.items()]
        moved = self._transfer(step.kv_connector_metadata) if self._tiers else None
        return ModelRunnerOutput(list(counts), sampled, kv_connector_output=moved)

    def _rows(self, table, start, end):
        columns, offsets = np.divmod(np.arange(start, end), self._size)
        return np.array(table)[columns], offsets

    def _has_rows(self, name, table, end):
        rows = self._memory[table].ravel()[:end]
        return np.array_equal(rows, self._texts[name].marks[:end])

    def _write_rows(self, name, count, drafts):
        request = self._running[name]
        start, end = request.computed, request.computed + count
        self._memory[self._rows(request.table[ROWS], start, end)] = JUNK
        sure = self._texts[name].marks[start : end - drafts]
        self._memory[self._rows(request.table[ROWS], start, end - drafts)] = sure

    def _forward(self, name, count, drafts):
        request, text, size = self._running[name], self._texts[name], self._size
        start, end = request.computed, request.computed + count - drafts
        assert self._has_rows(name, request.table[ROWS], end), f"{name}: bad rows at {start}"
        for group in STATES if start else ():
            state = self._memory[request.table[group][request.column], 0]
            assert state == text.marks[start - 1] + group, f"{name}: bad state at {start}"

        accepted = self._random.randint(0, drafts)
        if self._setup.on_gpu:  # as `accept_drafts_up_to` does
            accepted = min(accepted, -end % 128)
        end += accepted
        self._memory[self._rows(request.table[ROWS], start, end)] = text.marks[start:end]
        request.computed, request.column = end, (start + count - 1) // size
        written = {request.column: end}
        if drafts and (block_end := end // size * size) > start:
            written[block_end // size - 1] = block_end
        checkpoint, alignment = (end - 1) // 64 * 64, self._setup.checkpoint_alignment
        is_valid = is_mamba_prefill_checkpoint_valid(start, end, checkpoint, 64, size, alignment)
        if is_valid and start + 1 < request.prefill_end:
            written[request.column - 1] = checkpoint
        for column, tokens in written.items():
            for group in STATES:
                self._memory[request.table[group][column], 0] = text.marks[tokens - 1] + group
        return text.tokens[end - accepted : end + 1] if end >= request.prefill_end else []

    def _transfer(self, jobs):
        for job in jobs.loads:
            self._memory[self._restored_rows(job)] = JUNK
            self._memory[list(job.state_blocks.values())] = JUNK
        for job in jobs.saves:
            self._save(job)
        self._loads += jobs.loads
        ended = [job for job in self._loads if self._random.random() < 0.5]
        self._loads = [job for job in self._loads if job not in ended]
        outcomes = [Outcome(job.request_id, TierLabel.DISK, self._load(job)) for job in ended]
        return KVConnectorOutput(
            finished_recving={outcome.request_id for outcome in outcomes},
            failed_recving={outcome.request_id for outcome in outcomes if outcome.failure},
            kv_connector_worker_meta=Report(outcomes, []),
        )

    def _save(self, job):
        end = len(job.chain) * 64
        marks = self._texts[job.request_id].marks[:end]
        assert self._has_rows(job.request_id, job.page_blocks[ROWS], end), "it saves wrong rows"
        self._tiers.pages.update(zip(job.chain, marks.reshape(-1, 64), strict=True))
        for group, block in job.state_blocks.items():
            assert self._memory[block, 0] == marks[-1] + group, f"it saves a wrong state at {end}"
            self._tiers.snapshots[job.chain[-1]] = marks[-1]

    def _restored_rows(self, job):
        return self._rows(job.page_blocks[ROWS], job.first_page * 64, len(job.chain) * 64)

    def _load(self, job):
        if self._setup.hostile and self._random.random() < 0.15:
            return Fault.CORRUPT
        pages = [self._tiers.pages[key] for key in job.chain[job.first_page :]]
        self._memory[self._restored_rows(job)] = np.concatenate(pages)
        for group, block in job.state_blocks.items():
            self._memory[block] = self._tiers.snapshots[job.chain[-1]] + group
        return None
