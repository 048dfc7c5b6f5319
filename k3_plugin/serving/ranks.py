"""Connects a stage's tensor-parallel ranks: through shared memory, or else by the host's means."""

from collections.abc import Callable
from logging import Logger
from typing import Any, TypeVar

import torch.distributed as dist

from k3_kernels.collectives.cpu import SharedGroup, create_memory
from k3_kernels.recording import in_python
from k3_plugin.model.parallel import Collectives
from k3_plugin.serving.plan import Plan

T = TypeVar("T")


def connect(
    plan: Plan, host: Collectives, group: "dist.ProcessGroup", logger: Logger
) -> Collectives:
    """Picks the collectives for the ranks of `group`, a gloo group. Each of them must call this."""
    rank, ranks = group.rank(), group.size()
    if ranks == 1:
        return Collectives()
    if plan.device_type != "cpu":
        return host

    log, shared = logger.info, None
    if ranks > plan.host.tensor_ranks * plan.host.stages // plan.host.machines:
        way = "over gloo, as they are on several machines"
    elif (kernels := plan.selection.kernels.name) != "cpu":
        way = f"over gloo, as they run the {kernels} kernels"
    else:
        try:
            shared, way = share_memory(group), "through shared memory"
        except OSError as error:
            log, way = logger.warning, f"over gloo, which is slow. They share no memory: {error}"
    if rank == 0:
        log("The %d tensor-parallel ranks exchange tensors %s.", ranks, way)
    if shared:
        return Collectives(shared.all_reduce, shared.gather_columns, shared)
    return Collectives(in_python(host.all_reduce), in_python(host.gather_columns))


def share_memory(group: "dist.ProcessGroup") -> SharedGroup:
    """Raises OSError on every rank, unless every rank has the memory."""
    rank, ranks = group.rank(), group.size()
    addresses: list[Any] = [_on_every_rank(group, lambda: None if rank else create_memory(ranks))]
    dist.broadcast_object_list(addresses, group=group, group_src=0)
    return _on_every_rank(group, lambda: SharedGroup(addresses[0], rank, ranks))


def _on_every_rank(group: "dist.ProcessGroup", step: Callable[[], T]) -> T:
    problem = None
    try:
        result = step()
    except OSError as error:
        problem = f"{error} (rank {group.rank()})"
    problems: list[str | None] = [None] * group.size()
    dist.all_gather_object(problems, problem, group)
    if problem := next(filter(None, problems), None):
        raise OSError(problem)
    return result
