"""The cores and memory that this process may really use, container limits included."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# Both hosts kill a server whose step takes five minutes. On a CPU one photo can take longer.
CPU_STEP_SECONDS = 86_400

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def thread_count(ranks: int = 1) -> int:
    """`OMP_NUM_THREADS` if it is set, and else a rank's share of the physical cores."""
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
    """Counts the page cache as available, as the system does."""
    available = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            available = min(available, limit - psutil.Process().memory_info().rss)
    return max(0, available)


def _usable_cores() -> int:
    """An affinity mask names hardware threads, and those of one core count once."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return physical
    cores = {
        _text(_CPUS / f"cpu{cpu}" / "topology" / "thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return min(physical, len(cores))


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in either version of cgroups."""
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Empty where the file is absent or says "no limit"."""
    words = _text(path).split()
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
