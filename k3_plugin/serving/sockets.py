"""Puts a rank on each NUMA node: picks the default number of ranks, and binds each to its node."""

import re
import shutil
import sys
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from logging import Logger
from pathlib import Path
from typing import NamedTuple

import torch

from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import GroupRank, Placement, check_degrees
from k3_plugin.serving.choices import choose
from k3_plugin.serving.local_weights import DENSE_SHARE
from k3_plugin.serving.memory import LEAST_CONTEXT, count_weights, sequence_bytes
from k3_plugin.serving.numerics import Numerics
from k3_plugin.system import numa
from k3_plugin.system.machine import memory_limit, thread_count, threads_asked_for

# Each rank is a process of the host, with its own copy of the MLA cache.
MOST_RANKS = 8
PROCESS_BYTES = 2 * 2**30
# A smaller model spends its steps in the host, and not on reading weights.
LEAST_DENSE_BYTES = 2**30
# vLLM refuses to start several ranks with less than 240 MiB there. Docker's default is 64 MiB.
_SHARED_MEMORY, _LEAST_SHARED_BYTES = Path("/dev/shm"), 2**28

_TENSOR_SIZE_FLAG = re.compile(r"--?(tp|tensor[-_]parallel)([-_]size)?(=.*)?")


class Layout(NamedTuple):
    ranks: int
    expert_groups: int
    reason: str  # empty on a machine with one node


def default_layout(config: K3Config, numerics: Numerics, context: int = 0) -> Layout:
    """Splits the model over as many of this machine's nodes as it can, with room for `context`.

    It goes by the memory that the machine has, and not by what is free, so that every process of a
    server comes to the same answer.
    """
    if len(among := numa.nodes()) < 2:
        return Layout(1, 1, "")
    if numerics.deterministic:
        return Layout(1, 1, "the deterministic mode's bits and cache keys depend on the layout")
    whole = Placement(range(config.num_layers))
    if count_weights(config, whole, numerics).dense < LEAST_DENSE_BYTES:
        return Layout(1, 1, "the model is too small to gain")
    if not _SHARED_MEMORY.is_dir() or shutil.disk_usage(_SHARED_MEMORY).total < _LEAST_SHARED_BYTES:
        return Layout(1, 1, f"a host's ranks need {_LEAST_SHARED_BYTES >> 20} MiB in /dev/shm")

    reason = "the nodes cannot be shared out evenly"
    for ranks in range(min(len(among), MOST_RANKS), 1, -1):
        if len(among) % ranks or not (homes := numa.deal(among, ranks)):
            continue
        # Whole experts lie on one node each, where the slices of one would share their pages.
        if not (groups := next((n for n in (ranks, 1) if _divides(config, ranks, n)), 0)):
            reason = f"the model cannot be split {ranks} ways"
            continue
        placement = Placement(whole.layers, GroupRank(0, ranks), groups, splits_common=True)
        _, token_bytes = sequence_bytes(config, placement, numerics, torch.bfloat16)
        needed = count_weights(config, placement, numerics).dense / DENSE_SHARE
        needed += PROCESS_BYTES + max(context, LEAST_CONTEXT) * token_bytes
        room = min(sum(node.memory_bytes for node in home) for home in homes)
        if needed <= min(room, (memory_limit() or room * ranks) // ranks):
            return Layout(ranks, groups, f"this machine has {len(among)} NUMA nodes")
        reason = "a rank's dense weights and cache would not fit its share of the memory"
    return Layout(1, 1, reason)


def choose_layout(
    config: K3Config, deterministic: bool, context: int, given: Mapping[str, object], logger: Logger
) -> Layout:
    """Picks the layout for a host that was given no parallel sizes, and logs why.

    `given` maps settings to their values. Any that is true was chosen with one rank in mind.
    """
    layout = default_layout(config, choose("cpu", deterministic).numerics, context)
    given = {
        # Neither host tells a size of 1 that was given from its default.
        "the tensor-parallel size": any(map(_TENSOR_SIZE_FLAG.fullmatch, sys.argv)),
        "OMP_NUM_THREADS": threads_asked_for(),
        **given,
        **dict.fromkeys(numa.placed_by_user(), True),
    }
    if layout.ranks > 1 and (setting := next(filter(given.get, given), None)):
        layout = Layout(1, 1, f"{setting} is set")
    if layout.ranks > 1:
        logger.info("Running %d tensor-parallel ranks, as %s.", layout.ranks, layout.reason)
    elif layout.reason:
        logger.info("Running one rank across all NUMA nodes, as %s.", layout.reason)
    return layout


def bind_rank(rank: int, ranks: int, logger: Logger) -> int:
    """Binds one of this machine's `ranks` to its nodes, if it can. Returns its count of threads."""
    among = numa.nodes()
    if ranks == 1 or len(among) < 2 or numa.placed_by_user():
        return thread_count(ranks)
    if not (homes := numa.deal(among, ranks)):
        line = "%d ranks cannot share %d NUMA nodes evenly, so they are not bound."
        logger.warning(line, ranks, len(among))
        return thread_count(ranks)
    numa.bind(home := homes[rank])
    threads = thread_count(ranks, sharing=homes.count(home))
    line = f"Bound this rank to %s, with %d thread{'s' * (threads > 1)}."
    logger.info(line, numa.describe(home), threads)
    return threads


def threads_under_host(rank: int, ranks: int, places: Sequence[Hashable]) -> int:
    """Counts the threads of a rank that the host has bound, given the place of each rank."""
    return thread_count(ranks, sharing=list(places[:ranks]).count(places[rank]))


def _divides(config: K3Config, ranks: int, expert_groups: int) -> bool:
    with suppress(K3Error):
        check_degrees(config, ranks, expert_groups)
        return True
    return False
