"""The limits that a container puts on this process, from control groups v1 and v2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU quota on this process's group and its parents, in CPUs."""
    quotas = []
    for group in _groups(root, "cpu"):
        words = _read(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split()
        if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no quota
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_headroom(root: Path = Path("/")) -> int | None:
    """The bytes left under the tightest memory limit. Only cached files count as free."""
    headrooms = []
    for group in _groups(root, "memory"):
        limit = _read(group, "memory.max", "memory.limit_in_bytes").strip()
        if limit.isdigit():
            stats = dict(line.split() for line in _read(group, "memory.stat").splitlines())
            names = ("anon", "shmem") if "anon" in stats else ("total_rss", "total_shmem")
            headrooms.append(max(0, int(limit) - sum(int(stats.get(name, 0)) for name in names)))
    return min(headrooms, default=None)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    for line in _read(root, "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / part for part in (group, *group.parents))


def _read(folder: Path, *names: str) -> str:
    """Those of the files that exist, joined: each version has its own names."""
    return "".join((folder / name).read_text() for name in names if (folder / name).is_file())
