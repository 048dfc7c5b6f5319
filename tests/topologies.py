"""Made-up machines: the files of /sys and /proc that describe their NUMA nodes."""

import os
from typing import NamedTuple

from k3_plugin.system import machine, numa

GIB = 2**30


class FakeNode(NamedTuple):
    socket: int
    cores: int
    gib: float


def sockets(count, nodes_each=1, cores=32, gib=256):
    return [FakeNode(socket, cores, gib) for socket in range(count) for _ in range(nodes_each)]


def write(root, nodes, hyperthreads=True, mems=None, policy="default"):
    """Numbers the CPUs as Linux does: every core's first thread, and then every core's second.

    `nodes` is a list, or a dict by id. Returns all the CPUs.
    """
    nodes = nodes if isinstance(nodes, dict) else dict(enumerate(nodes))
    total, first, files = sum(node.cores for node in nodes.values()), 0, {}
    offsets = (0, total) if hyperthreads else (0,)
    for number, node in nodes.items():
        last = first + node.cores - 1
        runs = (f"{first + by}-{last + by}" for by in offsets if node.cores)
        distances = (
            10 if n == number else 12 if other.socket == node.socket else 32
            for n, other in nodes.items()
        )
        files[f"node/node{number}/cpulist"] = ",".join(runs)
        files[f"node/node{number}/distance"] = " ".join(map(str, distances))
        files[f"node/node{number}/meminfo"] = f"Node {number} MemTotal: {int(node.gib * 2**20)} kB"
        for core in range(first, last + 1):
            for by in offsets:
                topology = f"cpu/cpu{core + by}/topology"
                files[f"{topology}/physical_package_id"] = node.socket
                files[f"{topology}/thread_siblings_list"] = _listed(core + by for by in offsets)
        first = last + 1
    with_memory = [number for number, node in nodes.items() if node.gib]
    files["node/online"], files["node/has_memory"] = _listed(nodes), _listed(with_memory)
    files["self/status"] = f"Name:\tpython\nMems_allowed_list:\t{_listed(mems or with_memory)}"
    files["self/numa_maps"] = f"55d0c0a00000 {policy} file=/usr/bin/python mapped=2 N0=2"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return set(range(total * len(offsets)))


def look_at(root, set_attribute=setattr):
    set_attribute(numa, "_NODES", root / "node")
    set_attribute(numa, "_PROCESS", root / "self")
    set_attribute(machine, "_CPUS", root / "cpu")


def pretend(monkeypatch, root, nodes, cpus=None, **facts):
    """Makes this process see that machine, and keeps its affinity mask in a variable."""
    every = write(root, nodes, **facts)
    mask = set(every if cpus is None else cpus)

    def set_affinity(thread, chosen):
        mask.intersection_update(chosen)

    look_at(root, monkeypatch.setattr)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(mask))
    monkeypatch.setattr(os, "sched_setaffinity", set_affinity)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: len(every))
    monkeypatch.setattr(machine, "_control_groups", lambda controller: [root])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def _listed(numbers):
    return ",".join(map(str, numbers))
