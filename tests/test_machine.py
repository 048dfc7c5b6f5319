import os

import pytest

from k3_plugin.system import machine


@pytest.mark.parametrize(
    ("allowed", "quota", "ranks", "expected"),
    [
        (range(16), -1, 1, 8),
        (range(16), -1, 3, 2),
        ([0, 1, 2, 3], -1, 1, 4),
        ([0, 8, 1, 9], -1, 1, 2),
        (range(16), 650_000, 2, 3),
        ([5], -1, 4, 1),
    ],
)
def test_threads_follow_the_usable_cores(tmp_path, monkeypatch, allowed, quota, ranks, expected):
    """Eight cores, with hardware threads n and n + 8, in a version 1 cgroup."""
    for cpu in range(16):
        (topology := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    (tmp_path / "cpu.cfs_quota_us").write_text(f"{quota}\n")
    (tmp_path / "cpu.cfs_period_us").write_text("100000\n")
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(machine, "_control_groups", lambda controller: [tmp_path])
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert machine.thread_count(ranks) == expected
