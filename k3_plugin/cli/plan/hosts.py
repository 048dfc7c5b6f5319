"""Reproduces how each host sizes its caches, and writes its launch command.

A host reserves more than the sequences hold: spare states for snapshots, and whole blocks.
"""

from math import ceil

from k3_plugin.cli.plan.deployment import USABLE_SHARE, Deployment


class Vllm(Deployment):
    """Models vLLM's one pool of blocks. A block holds a page for each layer of one layer group."""

    SHORTER_LAST_STAGES = 1
    _BLOCK_MULTIPLE = 128
    _STATES_A_REQUEST = 3  # the running one, the last block's, and a prefill's snapshot

    def pools(self) -> list[tuple[int, int]]:
        # A page is made large enough to hold one KDA state.
        unit, token_bytes = self._BLOCK_MULTIPLE, self.model.token_bytes
        page_tokens = unit * ceil(self.model.state_bytes(self.tp) / (unit * token_bytes))
        # Each layer is listed as its stage's number. A stage that lacks one kind declares a spare.
        counts = list(enumerate(map(self.model.count_layers, self.stages())))
        kda = [stage for stage, (count, _) in counts for _ in range(count or 1)]
        mla = [stage for stage, (_, count) in counts for _ in range(count or 1)]
        fewer, more = sorted((len(kda), len(mla)))
        group_size = more if more < 1.5 * fewer else fewer
        kda_groups, mla_groups = _deal(kda, group_size), _deal(mla, group_size)
        # One block of the pool is never handed out.
        kda_blocks = self.concurrency * len(kda_groups) * self._STATES_A_REQUEST + 1
        mla_blocks = self.concurrency * len(mla_groups) * ceil(self.context / page_tokens)
        block_bytes = (
            max(group.count(stage) for group in kda_groups + mla_groups) * page_tokens * token_bytes
            for stage in range(self.pp)
        )
        return [(kda_blocks * size, mla_blocks * size) for size in block_bytes]

    def command(self, node: int) -> list[str]:
        mode = ["VLLM_BATCH_INVARIANT=1"] if self.model.numerics.deterministic else []
        words = [*mode, "vllm", "serve", self.model.name]
        words += _flags(
            dtype=self.model.dtype,
            tensor_parallel_size=self.tp > 1 and self.tp,
            pipeline_parallel_size=self.pp > 1 and self.pp,
            enable_expert_parallel=self.ep,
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

    def pools(self) -> list[tuple[int, int]]:
        # Each pool has one more slot or page, for padding.
        states = (self.concurrency * self._STATES_A_REQUEST + 1) * self.model.state_bytes(self.tp)
        tokens = (self._tokens() + self._PAGE) * self.model.token_bytes
        counts = map(self.model.count_layers, self.stages())
        return [(kda * states, mla * tokens) for kda, mla in counts]

    def command(self, node: int) -> list[str]:
        words = ["sglang", "serve", "--model-path", self.model.name]
        words += _flags(
            dtype=self.model.dtype,
            tp_size=self.tp > 1 and self.tp,
            pp_size=self.pp > 1 and self.pp,
            ep_size=self.ep and self.tp,
            context_length=self.context,
            max_running_requests=self.concurrency,
            max_total_tokens=self._tokens(),
            max_mamba_cache_size=self.concurrency * self._STATES_A_REQUEST,
            mem_fraction_static=USABLE_SHARE,
            enable_deterministic_inference=self.model.numerics.deterministic,
        )
        cluster = _flags(nnodes=self.nodes, node_rank=node, dist_init_addr="FIRST:20000")
        return words + cluster if self.nodes > 1 else words

    def _tokens(self) -> int:
        # SGLang admits a request only if a page more than it needs is free.
        return self.concurrency * (ceil(self.context / self._PAGE) + 1) * self._PAGE


HOSTS = {"vllm": Vllm, "sglang": Sglang}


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
