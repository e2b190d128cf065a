"""The CPU time and memory that this process may use, which a scheduler or a container may have limited."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePath

_PROCESS = Path("/proc/self")


def cpu_quotas() -> dict[int, float]:
    """Return each CPU quota in cores, by the inode of its cgroup. A cgroup's processes share its quota."""
    quotas = {}
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit, nor is -1
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas[folder.stat().st_ino] = quota / period
    return quotas


def memory_limits() -> dict[str, int]:
    """Return each memory limit in bytes, by its owner: the host, a cgroup or this process."""
    limits = {"host": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")}
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits[f"cgroup {folder.stat().st_ino}"] = int((folder / name).read_text())
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            limits[f"rlimit {kind} of process {os.getpid()}"] = limit
    return limits


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroups and the visible ones above, whose limits apply too."""
    try:
        memberships = os.fsdecode((_PROCESS / "cgroup").read_bytes())
        mounts = os.fsdecode((_PROCESS / "mountinfo").read_bytes())
    except OSError:
        return
    for line in memberships.splitlines():
        _, controllers, name = line.split(":", 2)
        is_version_1 = bool(controllers)  # version 2 has one hierarchy for all the controllers
        if is_version_1 and controller not in controllers.split(","):
            continue
        path = PurePath(name)
        for root, mounted_at in _mounts_of(mounts, controller, is_version_1):
            # A container's mount may start part of the way down.
            if path.is_relative_to(root) and ".." not in path.parts:
                below = path.relative_to(root)
                for folder in (below, *below.parents):
                    yield Path(mounted_at, folder)


def _mounts_of(mountinfo: str, controller: str, is_version_1: bool) -> Iterator[tuple[str, str]]:
    """Yield the root and the mount point of each mount of a controller's hierarchy."""
    for line in mountinfo.split("\n")[:-1]:
        fields = line.split()
        file_system = fields[fields.index("-") + 1]
        if is_version_1:
            matches = file_system == "cgroup" and controller in fields[-1].split(",")
        else:
            matches = file_system == "cgroup2"
        if matches:
            yield fields[3], fields[4]
