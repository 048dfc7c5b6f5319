"""Puts one of SGLang's ranks on each NUMA node, unless its flags place them."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from k3_plugin.serving.plan import Plan
from k3_plugin.serving.sockets import bind_rank, choose_layout, threads_under_host
from k3_plugin.system import numa
from k3_plugin.system.machine import thread_count
from k3_sglang import logger


def default_to_nodes(server_args: Any, plan: Plan) -> None:
    args = resolving_view(server_args)
    if max(args.tp_size, args.pp_size, args.dp_size, args.ep_size, args.nnodes) > 1:
        return
    given = {
        "--numa-node": args.numa_node,
        **_switches(),
        "--hicache-size": args.hicache_size,  # every rank would take this much
        "a draft model": args.speculative_draft_model_path,
    }
    context = args.max_total_tokens or args.context_length or 0
    layout = choose_layout(plan.model.config, plan.numerics.deterministic, context, given, logger)
    if layout.ranks > 1:
        sizes = {"tp_size": layout.ranks, "ep_size": layout.expert_groups}
        declare_resolution(server_args, "k3-plugin", **sizes)


def bind_scheduler(args: Any, ranks_here: int) -> int:
    """Returns the scheduler's count of threads."""
    parallel = get_parallel()
    stage = (parallel.dp_rank or 0) * args.pp_size + parallel.pp_rank
    rank = (stage * args.tp_size + parallel.tp_rank) % ranks_here
    if args.numa_node:
        places = args.numa_node[args.base_gpu_id :: args.gpu_id_step]
        # SGLang may bind only later, or not at all where `numactl` is missing.
        if home := tuple(node for node in numa.nodes() if node.id == places[rank]):
            numa.bind(home)
            return threads_under_host(rank, ranks_here, places)
    if args.numa_node or any(_switches().values()):
        return thread_count(ranks_here)
    return bind_rank(rank, ranks_here, logger)


def _switches() -> dict[str, bool]:
    return {
        "SGLANG_AUTO_NUMA_BIND=0": not envs.SGLANG_AUTO_NUMA_BIND.get(),
        "SGLANG_SET_CPU_AFFINITY": envs.SGLANG_SET_CPU_AFFINITY.get(),
    }
