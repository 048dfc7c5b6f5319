"""Brings a bound rank's weights to its own NUMA node, as it loads them.

Weights are mapped from files, and a file's page is cached once, on the node that first read it. So
a page that only this rank reads is read now, and moved if it was already cached elsewhere. A page
that ranks on several nodes read, as when a matrix is split by columns, can be near only one of
them, so each takes a private copy of its own part.
"""

import mmap
from collections.abc import Callable, Container
from dataclasses import replace
from logging import Logger
from typing import Any

import torch
from torch import Tensor

from k3_kernels.pages import prefer_huge_pages, release, reveals_cache
from k3_plugin.model.parallel import Placement
from k3_plugin.model.source import Source
from k3_plugin.serving.memory import count_weights, counted_slices
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.plan import Plan
from k3_plugin.system import numa
from k3_plugin.system.machine import available_bytes
from k3_plugin.system.numa_pages import can_move_pages, far_pages, is_cached, move_home

# The dense weights fit if they take at most this share of the memory.
DENSE_SHARE = 0.85
# A smaller tensor mostly shares its huge page with others.
LEAST_BYTES = 2**19
_NEARLY_ALL = 0.9


class LocalWeights:
    def __init__(self, home: numa.Home, replicated: bool, sees_cache: bool) -> None:
        """The rank is `replicated` if others on this machine hold the same slices."""
        self._home, self._replicated = home, replicated
        self._can_move = can_move_pages()
        self._moves_experts = self._can_move and sees_cache and not replicated
        self.dense_bytes = self.copied_bytes = self.far_bytes = 0

    def under(self, source: Source, numerics: Numerics) -> Source:
        """Returns a source that brings each weight here before it hands it out."""
        slices = counted_slices(source.config, source.placement)
        whole = {name for name, part, _ in slices if len(part.span) == part.shape[part.dim]}
        read_by_all = whole if source.placement.tensor.ranks > 1 else set()

        # A token reads one row of the embedding, and none of a weight that has been rounded.
        unread = {name for name, part, _ in slices if numerics.rounded_bytes(name, part)}
        unread.add("embed_tokens.weight")

        def placing(read: Callable[[str], Any], but: Container[str] = ()) -> Callable[[str], Any]:
            return lambda name: (
                read(name) if name in but else self._place(name, read(name), name in read_by_all)
            )

        rounded = source.rounded and placing(source.rounded)
        return replace(source, read=placing(source.read, but=unread), rounded=rounded)

    def report(self, logger: Logger) -> None:
        home, near = numa.describe(self._home), 1 - self.far_bytes / max(self.dense_bytes, 1)
        sizes = f"{self.dense_bytes / 2**30:.1f} GiB of dense weights"
        sizes += f" ({self.copied_bytes / 2**30:.1f} GiB of them private copies)"
        if not self._can_move:
            line = "Read %s from %s. Pages that were cached on another node stay there, as this "
            line += "system forbids moving them. A container needs the capability SYS_NICE."
            logger.warning(line, sizes, home)
        elif near < _NEARLY_ALL:
            line = "Only %.0f%% of %s are on %s. It is full, or another process maps the rest."
            logger.warning(line, 100 * near, sizes, home)
        else:
            logger.info("%.0f%% of %s are on %s.", 100 * near, sizes, home)

    def _place(self, name: str, weight: Any, read_by_all: bool) -> Any:
        if isinstance(weight, tuple):  # packed or rounded
            return type(weight)(*(self._place(name, part, read_by_all) for part in weight))
        if not isinstance(weight, Tensor) or weight.nbytes < LEAST_BYTES:
            return weight
        if ".experts." not in name:
            return self._bring(weight, read_by_all)
        self._move_if_cached(weight)
        return weight

    def _bring(self, tensor: Tensor, read_by_all: bool) -> Tensor:
        self.dense_bytes += tensor.nbytes
        prefer_huge_pages(tensor)
        if self._replicated or read_by_all or not tensor.is_contiguous():
            mapped, tensor = tensor, tensor.new_empty(tensor.shape)
            prefer_huge_pages(tensor)
            tensor.copy_(mapped)
            release(mapped)
            self.copied_bytes += tensor.nbytes
        self.far_bytes += move_home(_touch(tensor), self._home)
        return tensor

    def _move_if_cached(self, expert: Tensor) -> None:
        """One that is not cached needs nothing, as this rank's own threads will read it."""
        middle = expert.data_ptr() + expert.nbytes // 2
        if self._moves_experts and expert.is_contiguous() and is_cached(middle):
            sample = _touch(_bytes(expert)[expert.nbytes // 2 :][:1])
            if len(far_pages(sample, self._home)):
                move_home(_touch(expert), self._home)


def local_weights(plan: Plan, placement: Placement, logger: Logger) -> LocalWeights | None:
    """Returns None unless this process is bound to some of the nodes, and the weights fit there."""
    if plan.device_type != "cpu" or numa.placed_by_user():
        return None
    if not (home := tuple(numa.nodes())) or not numa.has_far_memory(home):
        return None
    host, dense = plan.host, count_weights(plan.model.config, placement, plan.numerics).dense
    room = min(sum(node.memory_bytes for node in home), available_bytes() // host.ranks_here)
    if dense > DENSE_SHARE * room:
        logger.info("The dense weights do not fit %s, so none is moved.", numa.describe(home))
        return None
    return LocalWeights(
        home,
        replicated=host.ranks_here > host.tensor_ranks * host.stages,
        sees_cache=all(map(reveals_cache, plan.model.folder.glob("*.safetensors"))),
    )


def _touch(tensor: Tensor) -> range:
    """Reads each page of a contiguous tensor on this rank's threads. Returns its addresses."""
    data = _bytes(tensor)
    torch.maximum(data[:: mmap.PAGESIZE].max(), data[-1])
    return range(data.data_ptr(), data.data_ptr() + len(data))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
