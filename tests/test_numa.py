"""Finding and dealing out NUMA nodes, on made-up machines and on this one."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from k3_plugin.system import numa
from k3_plugin.system.machine import thread_count
from tests import topologies
from tests.topologies import GIB, FakeNode, sockets

needs_nodes = pytest.mark.skipif(
    not Path("/sys/devices/system/node/online").exists(), reason="this system lists no NUMA nodes"
)


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    return partial(topologies.pretend, monkeypatch, tmp_path)


def test_two_sockets_with_hyperthreads(pretend):
    pretend(sockets(2, cores=4, gib=64))
    assert numa.nodes() == [
        numa.Node(0, 0, frozenset({0, 1, 2, 3, 8, 9, 10, 11}), 4, 64 * GIB),
        numa.Node(1, 1, frozenset({4, 5, 6, 7, 12, 13, 14, 15}), 4, 64 * GIB),
    ]


@pytest.mark.parametrize(
    ("machine", "facts", "cores"),
    [
        (sockets(2, cores=4), {"cpus": [0, 8, 4, 5]}, {0: 1, 1: 2}),
        (sockets(2, cores=4), {"cpus": [4, 5]}, {1: 2}),
        (sockets(2, cores=4), {"mems": [1]}, {1: 8}),
        ([*sockets(2, cores=4), FakeNode(0, 0, 512)], {}, {0: 4, 1: 4}),
        ([FakeNode(s, 4, gib) for s in (0, 1) for gib in (0, 64)], {}, {1: 8, 3: 8}),
        ({0: FakeNode(0, 4, 64), 8: FakeNode(1, 4, 64), 9: FakeNode(1, 2, 0)}, {}, {0: 4, 8: 6}),
        ([FakeNode(n % 2, 2, 64) for n in range(4)], {}, {0: 2, 2: 2, 1: 2, 3: 2}),
    ],
    ids=["a mask", "one socket", "a cpuset", "no CPUs", "no memory", "sparse ids", "mixed ids"],
)
def test_only_usable_nodes_are_listed(pretend, machine, facts, cores):
    pretend(machine, **facts)
    assert [(node.id, node.cores) for node in numa.nodes()] == list(cores.items())


def test_a_system_that_lists_no_nodes(monkeypatch, tmp_path):
    topologies.look_at(tmp_path, monkeypatch.setattr)
    assert numa.nodes() == []
    assert numa.deal([], 2) is None
    assert numa.memory_policy() == "default"


@pytest.mark.parametrize(
    ("shown", "name"),
    [
        ("default", "default"),
        ("interleave:0-1", "interleave"),
        ("bind=static:1", "bind"),
        ("prefer (many):0-1", "prefer"),
        ("weighted interleave:0-3", "weighted"),
    ],
)
def test_the_memory_policy(pretend, shown, name):
    pretend(sockets(2, cores=1), policy=shown)
    assert numa.memory_policy() == name


@pytest.mark.parametrize(
    ("machine", "ranks", "expected"),
    [
        (sockets(2, cores=2), 2, [[0], [1]]),
        (sockets(2, cores=2), 4, [[0], [0], [1], [1]]),
        (sockets(2, cores=2), 3, None),
        (sockets(2, 3, cores=2), 2, [[0, 1, 2], [3, 4, 5]]),
        (sockets(2, 3, cores=2), 3, None),  # the middle rank would be on both sockets
        (sockets(4, cores=2), 2, [[0, 1], [2, 3]]),
        ([FakeNode(0, 43, 64), FakeNode(0, 43, 64), FakeNode(0, 42, 64)], 3, [[0], [1], [2]]),
        ([FakeNode(0, 8, 64), FakeNode(1, 2, 64)], 2, None),
    ],
)
def test_dealing(pretend, machine, ranks, expected):
    pretend(machine)
    homes = numa.deal(numa.nodes(), ranks)
    assert (homes and [[node.id for node in home] for home in homes]) == expected


def test_a_bound_rank_has_its_nodes_cores_but_its_share_of_a_quota(pretend, tmp_path):
    pretend(sockets(2, cores=8))
    numa.bind((numa.nodes()[1],))
    assert (thread_count(2, sharing=1), thread_count(4, sharing=2)) == (8, 4)
    (tmp_path / "cpu.max").write_text("600000 100000\n")
    assert thread_count(2, sharing=1) == 3


@needs_nodes
def test_this_machines_nodes_hold_every_allowed_cpu():
    assert sorted(cpu for node in numa.nodes() for cpu in node.cpus) == sorted(
        os.sched_getaffinity(0)
    )


@needs_nodes
def test_binding_reaches_old_and_new_threads():
    before, node = os.sched_getaffinity(0), numa.nodes()[0]
    one = frozenset({max(node.cpus)})
    with ThreadPoolExecutor(1) as old, ThreadPoolExecutor(1) as new:
        old.submit(threading.get_ident).result()
        try:
            numa.bind((replace(node, cpus=one),))
            assert [pool.submit(os.sched_getaffinity, 0).result() for pool in (old, new)] == [
                one
            ] * 2
        finally:
            numa.bind((replace(node, cpus=frozenset(before)),))
