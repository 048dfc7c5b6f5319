"""Lists the NUMA nodes that this process may use, deals them out to ranks, and binds a rank."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from k3_plugin.system.machine import count_cores, read_text, socket_of

_NODES = Path("/sys/devices/system/node")
_PROCESS = Path("/proc/self")
_THREAD_BINDINGS = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")

# The slowest rank sets the pace. Ranks are bound only if they then keep this share of the cores.
_LEAST_CORES_USED = 0.8


@dataclass(frozen=True)
class Node:
    """A bank of memory, with those of this process's CPUs that are nearest to it."""

    id: int
    socket: int
    cpus: frozenset[int]
    cores: int
    memory_bytes: int


Home = tuple[Node, ...]  # where one rank lives


def nodes() -> list[Node]:
    """Lists the nodes that have both CPUs and memory for this process, socket by socket.

    The CPUs of a node whose memory is absent, or outside the cpuset, count under the nearest node
    that has some. A system that does not describe its nodes has none.
    """
    online = _ids(read_text(_NODES / "online"))
    status = re.search(r"^Mems_allowed_list:(.*)", read_text(_PROCESS / "status"), re.MULTILINE)
    allowed = _ids(status[1]) if status else online
    memory = {node: size for node in online if node in allowed and (size := _memory_bytes(node))}
    if not memory:
        return []

    cpus: dict[int, set[int]] = {}
    for node in online:
        if own := os.sched_getaffinity(0).intersection(_ids(_read(node, "cpulist"))):
            distances = dict(zip(online, map(int, _read(node, "distance").split()), strict=False))
            nearest = node if node in memory else min(memory, key=lambda n: distances.get(n, 255))
            cpus.setdefault(nearest, set()).update(own)
    found = [
        Node(node, socket_of(min(own)), frozenset(own), count_cores(own), memory[node])
        for node, own in cpus.items()
    ]
    return sorted(found, key=lambda node: (node.socket, node.id))


def has_far_memory(home: Home) -> bool:
    """Says whether the machine has memory outside `home`, where a file's pages could be cached."""
    return bool(set(_ids(read_text(_NODES / "has_memory"))) - {node.id for node in home})


def memory_policy() -> str:
    """Names this process's memory policy, such as `interleave`, as `numactl` may have set it."""
    with suppress(OSError), (_PROCESS / "numa_maps").open("rb") as mappings:
        if found := re.match(rb"\S+ ([a-z]+)", mappings.readline()):
            return found[1].decode()
    return "default"


def placed_by_user() -> list[str]:
    """Names the settings with which the user has already placed the threads or the memory."""
    policies = [f"the memory policy {name!r}" for name in {memory_policy()} - {"default"}]
    return [*filter(os.environ.get, _THREAD_BINDINGS), *policies]


def deal(among: Sequence[Node], ranks: int) -> list[Home] | None:
    """Gives each rank a node, a part of one, or several whole ones. None if that cannot be even."""
    if not among or (ranks % len(among) and len(among) % ranks):
        return None
    each = max(len(among) // ranks, 1)
    homes = [tuple(among[rank * len(among) // ranks :][:each]) for rank in range(ranks)]
    if ranks > 1 and any(_straddles(home, among) for home in homes):
        return None
    fewest = min(sum(node.cores for node in home) for home in homes)
    even = fewest * len(set(homes)) >= _LEAST_CORES_USED * sum(node.cores for node in among)
    return homes if even else None


def bind(home: Home) -> None:
    """Keeps every thread of this process, and those that they start, on the CPUs of `home`.

    Linux takes new memory from the node of the thread that first touches it, so that follows.
    """
    cpus = frozenset().union(*(node.cpus for node in home))
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):  # it has ended meanwhile
            os.sched_setaffinity(int(thread.name), cpus)


def describe(home: Iterable[Node]) -> str:
    ids = [str(node.id) for node in home]
    return f"NUMA node{'s' * (len(ids) > 1)} {', '.join(ids)}"


def _straddles(home: Home, among: Sequence[Node]) -> bool:
    """Says whether `home` has nodes of several sockets, and only a part of one of them."""
    sockets = {node.socket for node in home}
    return len(sockets) > 1 and any(n.socket in sockets and n not in home for n in among)


def _memory_bytes(node: int) -> int:
    found = re.search(r"MemTotal: *(\d+) kB", _read(node, "meminfo"))
    return int(found[1]) * 1024 if found else 0


def _read(node: int, name: str) -> str:
    return read_text(_NODES / f"node{node}" / name)


def _ids(text: str) -> list[int]:
    """Reads a list in Linux's notation, such as `0-3,8`."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [i for first, last in runs for i in range(int(first), int(last or first) + 1)]
