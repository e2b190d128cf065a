"""Limits are found in cgroups as Linux lays them out; see cgroups(7) and proc(5)."""

import os

import pytest

from fastdist._util import limits, threads

STEP = "slurm/job_7/step_0"
LAYOUTS = {
    "version 2": (
        f"0::/{STEP}",
        ["/ {0} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"],
        {
            "slurm/cpu.max": "800000 100000",
            "slurm/job_7/cpu.max": "150000 50000",
            f"{STEP}/cpu.max": "max 100000",
            "slurm/job_8/cpu.max": "100000 100000",
            "slurm/job_7/memory.max": "5000",
            f"{STEP}/memory.max": "max",
        },
    ),
    "version 1": (
        f"5:cpuset:/other\n4:memory:/small\n3:cpu,cpuacct:/{STEP}\n0::/",
        ["/ {0}/both rw - cgroup cgroup rw,cpu,cpuacct", "/ {0}/memory rw - cgroup cgroup rw,memory"],
        {
            "both/slurm/job_7/cpu.cfs_quota_us": "300000",
            "both/slurm/job_7/cpu.cfs_period_us": "100000",
            f"both/{STEP}/cpu.cfs_quota_us": "-1",
            f"both/{STEP}/cpu.cfs_period_us": "100000",
            "memory/small/memory.limit_in_bytes": "5000",
        },
    ),
    "a container's part of the host's": (
        "0::/docker/abc/inner",
        ["/docker/abc {0} rw - cgroup2 cgroup2 rw", "/docker/other {0}/other rw - cgroup2 cgroup2 rw"],
        {"cpu.max": "300000 100000", "inner/memory.max": "5000", "other/cpu.max": "100000 100000"},
    ),
}


@pytest.mark.parametrize(("own", "mounts", "files"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_tightest_limit_above_this_process_applies(tmp_path, monkeypatch, own, mounts, files):
    mounts = ["/ / rw - ext4 /dev/sda rw", *(mount.format(tmp_path) for mount in mounts)]
    process = {"cgroup": own, "mountinfo": "\n".join(f"36 27 0:32 {mount}" for mount in mounts)}
    for name, text in (files | process).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    cores = frozenset(range(64))
    monkeypatch.setattr(threads, "usable_cores", lambda: cores)
    assert threads.cores_per_rank([cores]) == 3
    assert threads.cores_per_rank([cores] * 2) == 1.5
    assert threads.cores_per_rank([cores] * 2, [limits.cpu_quotas(), {}]) == 3  # in cgroups of their own
    assert min(limits.memory_limits().values()) == 5000


def test_without_proc_the_host_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    assert limits.cpu_quotas() == {}
    assert limits.memory_limits()["host"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
