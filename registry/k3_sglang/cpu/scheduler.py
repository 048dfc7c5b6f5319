"""Gives a scheduler its share of the machine's cores and memory."""

from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import get_parallel, get_schedule

from k3_plugin.serving.memory import LEAST_CONTEXT, cache_budget, count_weights, sequence_bytes
from k3_plugin.serving.plan import Plan
from k3_plugin.system.machine import available_bytes
from k3_sglang.compat import cpu as compat
from k3_sglang.cpu import on_our_platform
from k3_sglang.cpu.sockets import bind_scheduler
from k3_sglang.plan import read_plan

# A request holds five KDA states, and the pool one more for padding. One is to spare.
_LEAST_STATES = 7


def fit_to_cpu(server_args: Any) -> None:
    args = resolving_view(server_args)
    plan = read_plan(args)
    ranks_here = plan.host.ranks_here
    # The record keeps what the user gave, where the view has SGLang's estimate for a GPU.
    fraction = server_args.mem_fraction_static
    # HiCache keeps its own copy of the pools, and here that is in the same RAM.
    copies = 1 + args.hicache_ratio if args.enable_hierarchical_cache else 1

    def budget(model: Any) -> int:
        weights = count_weights(model.k3_config, model.placement, plan.numerics)
        least = int(copies * _least_cache(args, plan, model))
        own = cache_budget(available_bytes() // ranks_here, weights, fraction, least)
        return int(_smallest_of_any_rank(own) / copies)

    compat.size_pools_by(budget)
    compat.commit_pools_on_use()
    if on_our_platform():
        compat.run_without_native_kernels()
        compat.skip_pinning()
        compat.default_to_cpu()
        torch.set_num_threads(bind_scheduler(args, ranks_here))


def _least_cache(args: Any, plan: Plan, model: Any) -> float:
    """Counts the pools that the flags ask for, or else those that one request needs."""
    state, token = sequence_bytes(model.k3_config, model.placement, plan.numerics, plan.host.dtype)
    pages = (args.max_total_tokens or LEAST_CONTEXT) * token
    if asked := args.max_mamba_cache_size or (
        args.disable_radix_cache and args.max_running_requests
    ):
        return float((asked + _LEAST_STATES) * state + pages)
    ratio: float = get_schedule().mamba_full_memory_ratio  # of the states' bytes to the pages'
    return (1 + ratio) * float(max(_LEAST_STATES * state / ratio, pages))


def _smallest_of_any_rank(own: int) -> int:
    """Each rank schedules alone, so their pools must match."""
    budget = torch.tensor(own)
    ranks = get_parallel().world_group.cpu_group
    torch.distributed.all_reduce(budget, torch.distributed.ReduceOp.MIN, ranks)
    return int(budget)
