"""Finds the cores and memory that this process may use, within any container's limits."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

# Both hosts kill a server whose step takes five minutes. On a CPU one photo can take longer.
CPU_STEP_SECONDS = 86_400

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def thread_count(ranks: int = 1, sharing: int | None = None) -> int:
    """Returns `OMP_NUM_THREADS` if it is set, or else one rank's share of the physical cores.

    The machine has `ranks`. If they are bound, only `sharing` of them run on this process's cores.
    """
    if asked := threads_asked_for():
        return asked
    cores = _usable_cores() // (sharing or ranks)
    for group in _control_groups("cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            cores = min(cores, quota[0] // quota[1] // ranks)
    return max(1, cores)


def threads_asked_for() -> int:
    """Returns `OMP_NUM_THREADS`, or 0 if it is not set to a number."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() else 0


def available_bytes() -> int:
    """Returns the memory that can still be used. That includes the system's page cache."""
    available = psutil.virtual_memory().available
    if (limit := memory_limit()) is not None:
        held = psutil.Process().memory_info()
        available = min(available, limit - (held.rss - held.shared))  # mapped files can be evicted
    return max(0, available)


def memory_limit() -> int | None:
    """Returns the most memory that this process's cgroups allow, if they set a limit."""
    limits = [
        limit
        for group in _control_groups("memory")
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    ]
    return min(limits, default=None)


def count_cores(cpus: Iterable[int]) -> int:
    """Counts the physical cores of these CPUs. Two hyperthreads of a core count as one."""
    return len({read_text(_topology(cpu) / "thread_siblings_list") or cpu for cpu in cpus})


def socket_of(cpu: int) -> int:
    return next(iter(_numbers(_topology(cpu) / "physical_package_id")), 0)


def read_text(path: Path) -> str:
    """Reads a file of /proc or /sys. One that this system lacks is empty."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _topology(cpu: int) -> Path:
    return _CPUS / f"cpu{cpu}" / "topology"


def _usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return physical
    return min(physical, count_cores(os.sched_getaffinity(0)))


def _control_groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups and their ancestors, in cgroups v1 or v2."""
    for line in read_text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Reads the numbers in a cgroup file. There are none if it is absent or sets no limit."""
    words = read_text(path).split()
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []
