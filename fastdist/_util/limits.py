"""The CPU time and memory that this process may use, which a scheduler or a container may have limited."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePath

_PROCESS = Path("/proc/self")


def cpu_quotas() -> dict[int, float]:
    """In cores, by the inode of the cgroup that sets each. The processes within a cgroup share its quota."""
    quotas = {}
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit, nor is -1
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas[folder.stat().st_ino] = quota / period
    return quotas


def memory_limits() -> dict[str, int]:
    """In bytes, by what has each: the host, a cgroup or this process."""
    limits = {"host": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")}
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits[f"cgroup {folder.stat().st_ino}"] = int((folder / name).read_text())
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits[f"rlimit {kind} of process {os.getpid()}"] = limit
    return limits


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's, of either version, and all that are visible above them: each one's limits apply."""
    try:
        own, mounts = (os.fsdecode((_PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in own.splitlines()):
        if controllers and controller not in controllers.split(","):
            continue
        for fields in map(str.split, mounts.split("\n")[:-1]):
            root, mounted_at, kind, options = fields[3], fields[4], fields[fields.index("-") + 1], fields[-1]
            wanted = (
                kind == "cgroup" and controller in options.split(",") if controllers else kind == "cgroup2"
            )
            # A container's mount may start part of the way down.
            if wanted and PurePath(path).is_relative_to(root) and ".." not in PurePath(path).parts:
                below = PurePath(path).relative_to(root)
                yield from (Path(mounted_at, each) for each in (below, *below.parents))
