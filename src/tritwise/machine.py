"""How much of the host this process may use: affinity and container limits count."""

import os
from collections.abc import Iterator
from math import ceil
from numbers import Integral
from pathlib import Path

from tritwise.errors import ArgumentError

MAX_THREADS = 256
CGROUPS = Path("/sys/fs/cgroup")
TOPOLOGY = Path("/sys/devices/system/cpu")
MEMBERSHIP = Path("/proc/self/cgroup")

_threads = 0


def set_threads(count: int | None) -> None:
    """Run CPU kernels on `count` threads, or with None on the usable physical cores."""
    global _threads
    if count is not None and not (isinstance(count, Integral) and 1 <= count <= MAX_THREADS):
        raise ArgumentError(f"The thread count is {count!r}, but must be 1 to {MAX_THREADS}, or None.")
    _threads = int(count or 0)


def get_threads() -> int:
    """How many threads CPU kernels run on."""
    global _threads
    if not _threads:
        _threads = min(usable_cores(), MAX_THREADS)
    return _threads


def usable_cores() -> int:
    """Physical cores in the affinity mask, or the container's quota if that is less."""
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
        cores = len({_read(TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})
    else:
        import psutil

        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(folder / "cpu.max") or version_1).partition(" ")
        if quota.isdigit():
            cores = min(cores, ceil(int(quota) / int(period)))
    return cores


def available_memory() -> int:
    """Bytes that can be had without swapping, or what the container has left if that is less."""
    import psutil

    available = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            usage = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            available = min(available, int(limit) - int(usage.get("anon", usage.get("total_rss", 0))))
    return max(0, available)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in both versions of the hierarchy."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
