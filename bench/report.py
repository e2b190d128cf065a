"""A whole run: its tables and what they were measured on. It holds no host name and no path."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import os
import platform
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bench.options import Options
from bench.processes import TUNED_MALLOC, usable_cores
from bench.tables import Table, counted
from fastdist import _core

PACKAGES = (
    "fastdist",
    "numpy",
    "torch",
    "tensorflow",
    "tensorflow-cpu",
    "jax",
    "keras",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "mpi4py",
    "mpich",
    "ml_dtypes",
)
SETTINGS = ("FASTDIST_ISA", "FASTDIST_SHARED_MEMORY")
# A peer whose threads spin can look a thousand times slower when something else takes one of its cores.
BUSY_CORES = 0.1


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _hardware() -> dict[str, Any]:
    caches = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return {
        "processor": _processor(),
        "cores": len(usable_cores()),
        "instruction_sets": _core.instruction_sets(),
        "caches": [path.read_text().strip() for path in caches],
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "system": " ".join([platform.system(), platform.machine(), *platform.libc_ver()]).strip(),
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


@dataclass
class Report:
    date: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    settings: dict[str, Any]
    missing_peers: list[str]
    tables: list[Table] = field(default_factory=list)
    failed_suites: list[str] = field(default_factory=list)
    foreign_load: dict[str, float] = field(default_factory=dict)  # by suite: cores that other programs used

    @classmethod
    def begin(cls, options: Options, missing_peers: list[str]) -> Self:
        settings = dataclasses.asdict(options) | {"malloc": TUNED_MALLOC}
        del settings["data"], settings["tables"]
        settings |= {name: os.environ[name] for name in SETTINGS if name in os.environ}
        date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        return cls(date, _hardware(), _versions(), settings, missing_peers)

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = json.loads(path.read_text(encoding="utf-8"))
        return cls(**{**fields, "tables": [Table.from_json(table) for table in fields["tables"]]})

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1, ensure_ascii=False), encoding="utf-8")

    @property
    def machine(self) -> str:
        isa = self.settings.get("FASTDIST_ISA", self.hardware["instruction_sets"][-1])
        return f"{self.hardware['processor']}, {counted(self.hardware['cores'], 'core')}, {isa}"

    def preamble(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.machine}. {versions}.\n\nEach cell is a median ± half its interquartile range."

    def caveats(self) -> list[str]:
        caveats = ["A quick run on tiny inputs: its ratios mean nothing."] * self.settings["quick"]
        if self.missing_peers:
            caveats.append(f"Missing peers: {', '.join(self.missing_peers)}.")
        busy = [name for name, load in self.foreign_load.items() if load > BUSY_CORES]
        if busy:
            caveats.append(f"Other programs disturbed: {', '.join(busy)}.")
        if self.failed_suites:
            caveats.append(f"Failed: {', '.join(self.failed_suites)}.")
        return caveats
