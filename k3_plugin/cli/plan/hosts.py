"""How each host cuts a pipeline and rounds its caches, and the flags that size them.

A host reserves more than the sequences hold: spare states for snapshots, and whole blocks.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

from k3_plugin.cli.plan.deployment import USABLE_SHARE, Deployment
from k3_plugin.cli.plan.footprint import Footprint


class Pools(NamedTuple):
    """What one rank of a stage reserves, in bytes."""

    kda: int
    mla: int


class Host(Protocol):
    def stages(self, layers: int, pp: int) -> list[range]: ...

    def pools(self, model: Footprint, wanted: Deployment) -> list[Pools]: ...

    def command(self, name: str, model: Footprint, wanted: Deployment, node: int) -> list[str]: ...


class Vllm:
    """One pool of blocks. A block holds a page of each layer in one group of like layers."""

    _BLOCK_MULTIPLE = 128
    _STATES_A_REQUEST = 3  # the running one, the last block's, and a prefill's snapshot

    def stages(self, layers: int, pp: int) -> list[range]:
        return _cut(layers, pp, longer=range(pp - 1 - layers % pp, pp - 1))

    def pools(self, model: Footprint, wanted: Deployment) -> list[Pools]:
        unit = self._BLOCK_MULTIPLE
        block = unit * _ceil(model.state_bytes(wanted.tp), unit * model.token_bytes)
        stages = self.stages(model.config.num_layers, wanted.pp)
        # Each layer, as its stage's number. A stage that lacks one kind declares a spare.
        kda, mla = (
            [n for n, stage in enumerate(stages) for _ in model.split(stage)[kind] or [stage.start]]
            for kind in (0, 1)
        )
        fewer, more = sorted((len(kda), len(mla)))
        group_size = more if more < 1.5 * fewer else fewer
        kda_groups, mla_groups = (
            [layers[n::count] for n in range(count)]
            for layers in (kda, mla)
            for count in [_ceil(len(layers), group_size)]
        )
        # One block of the pool is never handed out.
        kda_blocks = wanted.concurrency * len(kda_groups) * self._STATES_A_REQUEST + 1
        mla_blocks = wanted.concurrency * len(mla_groups) * _ceil(wanted.context, block)
        block_bytes = (
            max(group.count(n) for group in kda_groups + mla_groups) * block * model.token_bytes
            for n in range(wanted.pp)
        )
        return [Pools(kda_blocks * size, mla_blocks * size) for size in block_bytes]

    def command(self, name: str, model: Footprint, wanted: Deployment, node: int) -> list[str]:
        return _command(
            ["vllm", "serve", name],
            dtype=model.dtype,
            tensor_parallel_size=wanted.tp > 1 and wanted.tp,
            pipeline_parallel_size=wanted.pp > 1 and wanted.pp,
            enable_expert_parallel=wanted.ep,
            max_model_len=wanted.context,
            max_num_seqs=wanted.concurrency,
            kv_cache_memory_bytes=max(map(sum, self.pools(model, wanted))),
            **_node_flags(wanted, node, master_addr="FIRST", headless=node > 0),
        )


class Sglang:
    """A pool of states and a pool of tokens."""

    _PAGE = 64
    _STATES_A_REQUEST = 5  # with fewer, SGLang lowers --max-running-requests

    def stages(self, layers: int, pp: int) -> list[range]:
        return _cut(layers, pp, longer=range(pp - layers % pp, pp))

    def pools(self, model: Footprint, wanted: Deployment) -> list[Pools]:
        # Each pool has one more slot or page, for padding.
        states = (self._states(wanted) + 1) * model.state_bytes(wanted.tp)
        tokens = (self._tokens(wanted) + self._PAGE) * model.token_bytes
        stages = map(model.split, self.stages(model.config.num_layers, wanted.pp))
        return [Pools(len(kda) * states, len(mla) * tokens) for kda, mla in stages]

    def command(self, name: str, model: Footprint, wanted: Deployment, node: int) -> list[str]:
        return _command(
            ["sglang", "serve", "--model-path", name],
            dtype=model.dtype,
            tp_size=wanted.tp > 1 and wanted.tp,
            pp_size=wanted.pp > 1 and wanted.pp,
            ep_size=wanted.ep and wanted.tp,
            context_length=wanted.context,
            max_running_requests=wanted.concurrency,
            max_total_tokens=self._tokens(wanted),
            max_mamba_cache_size=self._states(wanted),
            mem_fraction_static=USABLE_SHARE,
            **_node_flags(wanted, node, dist_init_addr="FIRST:20000"),
        )

    def _states(self, wanted: Deployment) -> int:
        return wanted.concurrency * self._STATES_A_REQUEST

    def _tokens(self, wanted: Deployment) -> int:
        # SGLang admits a request only if a page more than it needs is free.
        return wanted.concurrency * (_ceil(wanted.context, self._PAGE) + 1) * self._PAGE


HOSTS: dict[str, Host] = {"vllm": Vllm(), "sglang": Sglang()}


def _ceil(total: int, part: int) -> int:
    return -(-total // part)


def _cut(layers: int, pp: int, longer: range) -> list[range]:
    edges = accumulate((layers // pp + (stage in longer) for stage in range(pp)), initial=0)
    return [range(*pair) for pair in pairwise(edges)]


def _node_flags(wanted: Deployment, node: int, **more: object) -> dict[str, object]:
    return {"nnodes": wanted.nodes, "node_rank": node, **more} if wanted.nodes > 1 else {}


def _command(words: list[str], **values: object) -> list[str]:
    """False leaves a flag out, and True gives it with no value."""
    for name, value in values.items():
        if value is not False:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words
