"""Gives a scheduler its share of the machine's cores and memory."""

from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import get_parallel

from k3_plugin.serving.memory import cache_budget, weight_bytes
from k3_plugin.system.machine import available_bytes, thread_count
from k3_sglang.compat import cpu as compat
from k3_sglang.cpu import on_our_platform
from k3_sglang.plan import read_plan


def fit_to_cpu(server_args: Any) -> None:
    args = resolving_view(server_args)
    ranks_here = read_plan(args).host.ranks_here
    # The record keeps what the user gave, where the view has SGLang's estimate for a GPU.
    fraction = server_args.mem_fraction_static
    # HiCache keeps its own copy of the pools, and here that is in the same RAM.
    copies = 1 + args.hicache_ratio if args.enable_hierarchical_cache else 1
    compat.size_pools_by(lambda model: int(_agreed_budget(ranks_here, fraction, model) / copies))
    compat.commit_pools_on_use()
    if on_our_platform():
        compat.run_without_native_kernels()
        compat.skip_pinning()
        compat.default_to_cpu()
        torch.set_num_threads(thread_count(ranks_here))


def _agreed_budget(ranks_here: int, fraction: float | None, model: Any) -> int:
    """Takes the smallest budget of any rank. Each schedules alone, so their pools must match."""
    weights = weight_bytes(model.k3_config, model.placement)
    budget = torch.tensor(cache_budget(available_bytes() // ranks_here, weights, fraction))
    ranks = get_parallel().world_group.cpu_group
    torch.distributed.all_reduce(budget, torch.distributed.ReduceOp.MIN, ranks)
    return int(budget)
