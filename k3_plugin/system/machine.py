"""Finds the cores and memory that this process may use, within any container's limits."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# Both hosts kill a server whose step takes five minutes. On a CPU one photo can take longer.
CPU_STEP_SECONDS = 86_400

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def thread_count(ranks: int = 1) -> int:
    """Returns `OMP_NUM_THREADS` if it is set, or else one rank's share of the physical cores."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked) > 0:
        return int(asked)
    cores = _usable_cores()
    for group in _control_groups("cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, quota[0] // quota[1])
    return max(1, cores // ranks)


def available_bytes() -> int:
    """Returns the memory that can still be used. That includes the system's page cache."""
    available = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            available = min(available, limit - psutil.Process().memory_info().rss)
    return max(0, available)


def _usable_cores() -> int:
    """Counts the physical cores in the affinity mask. Two hyperthreads of a core count as one."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return physical
    cores = {
        _text(_CPUS / f"cpu{cpu}" / "topology" / "thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return min(physical, len(cores))


def _control_groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups and their ancestors, in cgroups v1 or v2."""
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Reads the numbers in a cgroup file. There are none if it is absent or sets no limit."""
    words = _text(path).split()
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
