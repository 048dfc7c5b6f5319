import itertools
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from k3_plugin.cache.admin.maintenance import prune, statistics
from k3_plugin.cache.tiers import eviction
from k3_plugin.system.fork_safety import make_fork_safe
from tests.cache.world import Node, assert_no_leak, folder_bytes, prompt, ranks_of

BUDGET = 400_000  # a page costs 4,608 bytes of it, and a snapshot 25,088


def test_h4_a_prefix_outlives_its_nine_branches(tmp_path):
    with Node(tmp_path, disk_bytes=200_000) as node:
        node.save(prompt(1, 2))
        for branch in range(9):
            assert node.resume(prompt(1, 2, branch, 7)) == 2
            node.save(prompt(1, 2, branch, 7))
        assert node.resume(prompt(1, 2, 0, 7)) == 2  # the first branch is gone, the prefix is not
        assert_no_leak(node)


def test_a_superseded_turn_goes_before_an_older_branch_point(node):
    fork, turns = prompt(1, 2), [prompt(5), prompt(5, 6), prompt(5, 6, 7)]
    for hashes in (prompt(1), fork, prompt(1, 2, 3), prompt(1, 2, 4), *turns):
        node.save(hashes)
    folder = node.store.disk.folder
    prune(folder, statistics(folder)["bytes"] - 1)
    assert [node.find(hashes).restorable for hashes in (fork, *turns)] == [2, 1, 1, 3]


def test_a_reply_supersedes_nothing_and_the_next_prompt_its_whole_turn(node):
    def superseded_after(*pages, **origin):
        node.save(prompt(*pages), ranks_of(tp=2)[::-1], **origin)
        return statistics(node.store.disk.folder)["superseded_snapshots"]

    assert [superseded_after(1), superseded_after(1, 2)] == [0, 0]
    assert superseded_after(1, 2, 3, ends_reply=True) == 0
    assert superseded_after(1, 2, 3, 4) == 2
    assert superseded_after(1, 2, 3, 4, 5, ends_reply=True) == 2
    assert superseded_after(1, 2, 3, 4, 6) == 3  # from a client that drops the model's thoughts


def test_pages_go_with_their_last_snapshot(node):
    node.save(prompt(1, 2, 3))
    node.save(prompt(1, 4))
    prune(node.store.disk.folder, 40_000)
    assert statistics(node.store.disk.folder)["pages"] == 2
    assert node.resume(prompt(1, 4)) == 2


def test_pages_whose_snapshot_never_came_are_dropped(node, monkeypatch):
    node.save(prompt(1, 2), state=False)
    node.save(prompt(3))
    assert node.find(prompt(1, 2)).stored == 2
    monkeypatch.setattr(eviction, "WAIT_SECONDS", 0)
    node.store.disk.open("{}")
    assert (node.find(prompt(1, 2)).stored, node.resume(prompt(3))) == (0, 1)


def test_a_prefix_larger_than_the_budget_evicts_nothing(tmp_path):
    with Node(tmp_path, disk_bytes=BUDGET) as node:
        node.save(prompt(1))
        node.save(prompt(*range(2, 100)))
        assert node.faults() == {("disk", "too_large")}
        assert node.resume(prompt(1)) == 1


PROMPTS = [
    prompt(first, *rest)
    for first in range(12)
    for more in range(4)
    for rest in itertools.product(range(2), repeat=more)
]


def write_for_ever(folder, seed, started):
    rng = random.Random(seed)
    with Node(folder, disk_bytes=BUDGET) as node:
        while True:
            node.save(rng.choice(PROMPTS), ranks_of(tp=rng.choice([1, 2])), flush=False)
            started.set()
            node.store.flush()


def kill_writers(folder, seed, writers, after):
    assert make_fork_safe()
    fork = multiprocessing.get_context("fork")
    events = [fork.Event() for _ in range(writers)]
    children = [
        fork.Process(target=write_for_ever, args=(folder, seed + n, event))
        for n, event in enumerate(events)
    ]
    for child in children:
        child.start()
    try:
        assert all(event.wait(120) for event in events)
        time.sleep(after)
    finally:
        for child in children:
            os.kill(child.pid, signal.SIGKILL)
            child.join()


def test_c6_the_budget_holds_for_two_servers_that_write_ten_times_as_much(tmp_path):
    with Node(tmp_path, disk_bytes=2_000_000) as one, Node(tmp_path, disk_bytes=2_000_000) as other:
        for number in range(0, 520, 2):
            one.save(prompt(number, 1, 2), flush=False)
            other.save(prompt(number + 1, 1, 2))
            assert one.store.flush()
            assert number % 20 or folder_bytes(tmp_path) <= 2_000_000
        assert folder_bytes(tmp_path) > 1_000_000
        assert one.resume(prompt(519, 1, 2)) == 3
        assert_no_leak(one)


@pytest.mark.parametrize("kills", [16, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_c6_kills_leave_no_wrong_restore_and_no_leak(tmp_path, kills):
    rng = random.Random(0)
    for round_ in range(kills // 2):
        # However little the writers get done, they find the cache full, and leave some of it.
        with Node(tmp_path, disk_bytes=BUDGET) as node:
            for hashes in rng.sample(PROMPTS, 4 if round_ else 20):
                node.save(hashes)
        kill_writers(tmp_path, 2 * round_, writers=2, after=rng.uniform(0, 0.02))
        with Node(tmp_path, disk_bytes=BUDGET) as node:
            assert_no_leak(node)
            assert folder_bytes(tmp_path / "v1" / "records") <= BUDGET
            tips = [hashes for hashes in PROMPTS if node.find(hashes).restorable == len(hashes)]
            assert sum(node.resume(hashes) == len(hashes) for hashes in tips) >= 3
            assert not node.faults() - {("disk", "gone")}


class StoreMachine(RuleBasedStateMachine):
    prompts = st.lists(st.integers(0, 2), min_size=1, max_size=5).map(lambda pages: prompt(*pages))
    layouts = st.sampled_from([(1, 1), (2, 1), (3, 3)]).map(lambda degrees: ranks_of(*degrees))

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.open()

    def open(self):
        self.node = Node(self.folder, disk_bytes=BUDGET, ram_bytes=60_000)

    def lacks_a_listed_file(self, hashes):
        folder = self.node.store.disk.folder
        with folder.reading() as index:
            listed = [
                n for key in self.node.cache.keys(hashes) for n in index.records(key).values()
            ]
        return not all(folder.record_path(number).exists() for number in listed)

    @rule(hashes=prompts, writer=layouts, reader=layouts)
    def store(self, hashes, writer, reader):
        self.node.resume(hashes)  # as a host does, which also clears what a crash left
        # A kill during an eviction leaves a listed file gone. Only a restore can find that out.
        for _ in hashes:
            if self.lacks_a_listed_file(hashes):
                self.node.save(hashes, writer)
                self.node.resume(hashes, reader)
        self.node.save(hashes, writer)
        assert self.node.resume(hashes, reader) == len(hashes)

    @rule(hashes=prompts, reader=layouts)
    def load(self, hashes, reader):
        assert self.node.resume(hashes, reader) <= len(hashes)

    @rule(size=st.integers(0, BUDGET))
    def evict(self, size):
        prune(self.node.store.disk.folder, size)
        assert statistics(self.node.store.disk.folder)["bytes"] <= size

    @rule(seed=st.integers(0, 99), after=st.floats(0, 0.01))
    def crash(self, seed, after):
        self.node.store.close()
        kill_writers(self.folder, seed, 1, after)
        self.open()

    @invariant()
    def nothing_leaks(self):
        assert_no_leak(self.node)
        assert statistics(self.node.store.disk.folder)["bytes"] <= BUDGET

    def teardown(self):
        self.node.store.close()
        shutil.rmtree(self.folder)


@pytest.mark.parametrize("runs", [4, pytest.param(12, marks=pytest.mark.exhaustive)])
def test_any_order_of_stores_loads_evictions_and_crashes(runs):
    limits = {"max_examples": runs, "stateful_step_count": 25, "deadline": None}
    run_state_machine_as_test(
        StoreMachine, settings=settings(derandomize=True, database=None, **limits)
    )
