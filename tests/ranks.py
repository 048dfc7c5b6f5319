"""Runs a function in several real processes, as the ranks of one group."""

from multiprocessing import get_context

import torch
import torch.distributed as dist

from k3_plugin.model.parallel import Collectives

_SECONDS = 300


def run_ranks(ranks, function, *arguments):
    """Calls `function(rank, ranks, barrier, *arguments)` in each. Returns their exit statuses.

    The ranks are forks of one process, so that torch is imported once and not by each.
    """
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, "pytest", "k3_plugin.serving.standalone"])
    barrier = context.Barrier(ranks)
    processes = [
        context.Process(target=_run, args=(function, rank, ranks, barrier, *arguments))
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(_SECONDS)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def join_gloo(rank, ranks, folder):
    """Returns collectives that work as a host's do."""
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=ranks)

    def all_reduce(x):
        dist.all_reduce(x)
        return x

    def gather_columns(x):
        parts = [torch.empty_like(x) for _ in range(ranks)]
        dist.all_gather(parts, x)
        return torch.cat(parts, dim=1)

    return Collectives(all_reduce, gather_columns)


def _run(function, rank, ranks, barrier, *arguments):
    torch.set_num_threads(1)
    try:
        function(rank, ranks, barrier, *arguments)
    except BaseException:
        barrier.abort()
        raise
    if dist.is_initialized():
        dist.destroy_process_group()
