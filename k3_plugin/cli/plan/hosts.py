"""Reproduces how each host sizes its caches, and writes its launch command.

A host reserves more than the sequences hold: spare states for snapshots, and whole blocks.
"""

import json
from math import ceil

from k3_plugin.cli.plan.deployment import USABLE_SHARE, Deployment, Pools


class Vllm(Deployment):
    """Models vLLM's one pool of blocks. A block holds a page for each layer of one layer group."""

    SHORTER_LAST_STAGES = 1
    _BLOCK_MULTIPLE, _BLOCK_MULTIPLE_WITH_DRAFT = 128, 256
    HIT_UNIT = 16
    _STATES_A_REQUEST = 3  # the running one, the last block's, and a prefill's snapshot

    def pools(self) -> list[Pools]:
        # A page is made large enough to hold one KDA state.
        unit = self._BLOCK_MULTIPLE_WITH_DRAFT if self.model.draft else self._BLOCK_MULTIPLE
        token_bytes = self.model.token_bytes
        page_tokens = unit * ceil(self.model.state_bytes(self.tp) / (unit * token_bytes))
        # Each layer is listed as its stage's number. A stage that lacks one kind declares a spare.
        counts = list(enumerate(map(self.model.count_layers, self.stages())))
        kda = [stage for stage, (count, _) in counts for _ in range(count or 1)]
        mla = [stage for stage, (_, count) in counts for _ in range(count or 1)]
        draft = [0] * self.model.draft_layers
        fewer, *_, more = sorted(len(kind) for kind in (kda, mla, draft) if kind)
        group_size = more if more < 1.5 * fewer else fewer
        kda_groups, mla_groups, draft_groups = (_deal(x, group_size) for x in (kda, mla, draft))
        # One block of the pool is never handed out.
        kda_blocks = self.concurrency * len(kda_groups) * self._STATES_A_REQUEST + 1
        mla_blocks = self.concurrency * len(mla_groups) * ceil(self.context / page_tokens)
        draft_pages = ceil(self.context / self._draft_page_tokens(page_tokens))
        draft_blocks = self.concurrency * len(draft_groups) * draft_pages
        groups = kda_groups + mla_groups + draft_groups
        block_bytes = (
            max(group.count(stage) for group in groups) * page_tokens * token_bytes
            for stage in range(self.pp)
        )
        return [Pools(kda_blocks * n, mla_blocks * n, draft_blocks * n) for n in block_bytes]

    def _draft_page_tokens(self, page_tokens: int) -> int:
        """A draft's page has the bytes of the model's, and as many tokens as then divide it."""
        room, each = page_tokens * self.model.token_bytes, self.model.draft_token_bytes(self.tp)
        lengths = range(page_tokens, 0, -self.HIT_UNIT)
        fitting = (n for n in lengths if page_tokens % n == 0 and n * each <= room)
        return next(fitting, self.HIT_UNIT)

    def command(self, node: int) -> list[str]:
        numerics, drafts = self.model.numerics, self.model.drafts
        speculation = {"method": "ngram", "num_speculative_tokens": drafts}
        if self.model.draft_name:
            speculation |= {"method": "dspark", "model": self.model.draft_name}
        mode = ["VLLM_BATCH_INVARIANT=1"] if numerics.deterministic else []
        words = [*mode, "vllm", "serve", self.model.name]
        words += _flags(
            dtype=self.names_dtype and self.model.dtype,
            tensor_parallel_size=self.tp > 1 and self.tp,
            pipeline_parallel_size=self.pp > 1 and self.pp,
            enable_expert_parallel=self.ep,
            kv_cache_dtype=numerics.fp8_pages and "fp8",
            mamba_ssm_cache_dtype=numerics.bf16_state and "bfloat16",
            speculative_config=drafts > 0 and json.dumps(speculation),
        )
        if self.sizes_cache:
            words += _flags(
                max_model_len=self.context,
                max_num_seqs=self.concurrency,
                kv_cache_memory_bytes=max(map(sum, self.pools())),
            )
        cluster = _flags(nnodes=self.nodes, node_rank=node, master_addr="FIRST", headless=node > 0)
        return words + cluster if self.nodes > 1 else words


class Sglang(Deployment):
    """Models SGLang's two pools: one of KDA states, and one of tokens."""

    SHORTER_LAST_STAGES = 0
    _PAGE = 64
    _STATES_A_REQUEST = 5  # with fewer, SGLang lowers --max-running-requests

    def pools(self) -> list[Pools]:
        # Each pool has one more slot or page, for padding.
        states = (self.concurrency * self._STATES_A_REQUEST + 1) * self.model.state_bytes(self.tp)
        tokens = self._tokens() + self._PAGE
        rows = tokens * self.model.token_bytes
        draft = tokens * self.model.draft_layers * self.model.draft_token_bytes(self.tp)
        counts = map(self.model.count_layers, self.stages())
        return [Pools(kda * states, mla * rows, draft) for kda, mla in counts]

    def command(self, node: int) -> list[str]:
        numerics = self.model.numerics
        words = ["sglang", "serve", "--model-path", self.model.name]
        words += _flags(
            dtype=self.names_dtype and self.model.dtype,
            tp_size=self.tp > 1 and self.tp,
            pp_size=self.pp > 1 and self.pp,
            ep_size=self.ep and self.tp,
            kv_cache_dtype=numerics.fp8_pages and "fp8_e4m3",
            mamba_ssm_dtype=numerics.bf16_state and "bfloat16",
            **self._speculation(),
        )
        if self.sizes_cache:
            words += _flags(
                context_length=self.context,
                max_running_requests=self.concurrency,
                max_total_tokens=self._tokens(),
                max_mamba_cache_size=self.concurrency * self._STATES_A_REQUEST,
            )
        words += _flags(
            mem_fraction_static=not self.on_cpu and USABLE_SHARE,
            enable_deterministic_inference=numerics.deterministic,
        )
        cluster = _flags(nnodes=self.nodes, node_rank=node, dist_init_addr="FIRST:20000")
        return words + cluster if self.nodes > 1 else words

    def _speculation(self) -> dict[str, object]:
        if draft := self.model.draft_name:
            return {
                "speculative_algorithm": "DSPARK",
                "speculative_draft_model_path": draft,
                "speculative_dspark_block_size": self.model.drafts,
            }
        if tokens := self.model.verified_tokens:
            return {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": tokens}
        return {}

    def _tokens(self) -> int:
        # SGLang admits a request only if a page more than it needs is free.
        # With drafts, it also allocates two steps ahead.
        length = self.context + 2 * self.model.verified_tokens
        return self.concurrency * (ceil(length / self._PAGE) + 1) * self._PAGE


HOSTS: dict[str, type[Deployment]] = {"vllm": Vllm, "sglang": Sglang}


def _deal(layers: list[int], group_size: int) -> list[list[int]]:
    """Deals the layers like cards into as few groups as `group_size` allows."""
    groups = ceil(len(layers) / group_size)
    return [layers[n::groups] for n in range(groups)]


def _flags(**values: object) -> list[str]:
    """Spells keywords as flags. False leaves a flag out, and True gives it with no value."""
    words = []
    for name, value in values.items():
        if value is not False:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words
