"""Fresh processes, each held to its share of the cores and given the same allocator settings."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.namespaces import Hosts
from bench.options import Options
from bench.tables import Table

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "bench"
TIMEOUT_SECONDS = 1800
TABLE_MARK = "@table "
ON_LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")

# By default glibc gives large blocks back at once, and whoever allocates next is timed on page faults.
# NumPy asks for huge pages by itself; hugetlb=1 gives them to the peers too.
TUNED_MALLOC = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("mmap_max=0", f"trim_threshold={1 << 34}", "arena_max=1", "hugetlb=1")
)
THREAD_VARIABLES = (
    "FASTDIST_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
PEER_SETTINGS = {
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "JAX_PLATFORMS": "cpu",
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool of compilers would start during the timing
}

Measure = Callable[[Options, int], Iterable[Table]]


class RunError(Exception):
    """A part of the benchmark could not run."""


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def foreign_cpu_seconds() -> float:
    """Return the time that other programs and the hypervisor have taken from our cores, or 0 if unknown."""
    stat = Path("/proc/stat")
    if not stat.exists():
        return 0
    cores = {f"cpu{core}" for core in usable_cores()}
    rows = [fields for fields in map(str.split, stat.read_text().splitlines()) if fields[0] in cores]
    user, nice, system, steal = 1, 2, 3, 8
    ticks = sum(int(row[column]) for row in rows for column in (user, nice, system, steal))
    return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def find_program(name: str) -> str:
    """Return a program's path, from this environment if it has the program."""
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if path is None:
        raise RunError(f'{name} was not found. Run: pip install ".[mpich,bench]"')
    return path


@contextlib.contextmanager
def _pinned(cores: int) -> Iterator[None]:
    """Pin this process and its children to so many cores. JAX's thread pool obeys no other limit."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = usable_cores()
    os.sched_setaffinity(0, before[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def output_of(
    arguments: Sequence[object],
    *,
    ranks: int | None = None,
    threads: int = 1,
    tuned: bool = True,
    torchrun: bool = False,
    hosts: Hosts | None = None,
) -> Iterator[str]:
    """Yield the lines that `python *arguments` prints. With `ranks`, it runs under a launcher."""
    python, settings = [sys.executable], dict[str, str]()
    if torchrun:
        python += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *ON_LOOPBACK]
    elif ranks is not None and hosts is not None:
        mpirun = find_program("mpirun")
        open_mpi = b"Open MPI" in subprocess.check_output([mpirun, "--version"])
        launcher = [mpirun, "--allow-run-as-root"] if open_mpi else [mpirun]
        command, settings = hosts.launcher(launcher, ranks // 2, open_mpi)
        python = [*command, *python]
    elif ranks is not None:
        python = [find_program("mpirun"), "-n", str(ranks), *python]
    environment = {**os.environ, **PEER_SETTINGS, **settings, **dict.fromkeys(THREAD_VARIABLES, str(threads))}
    if tuned:
        environment["GLIBC_TUNABLES"] = TUNED_MALLOC
    with _pinned(threads * (ranks or 1)):
        process = subprocess.Popen(
            [*python, *map(str, arguments)],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    # A launcher passes SIGTERM on to its ranks, which it cannot do for a kill.
    watchdog = threading.Timer(TIMEOUT_SECONDS, process.terminate)
    watchdog.start()
    log = []
    with process:
        try:
            for line in process.stdout or ():
                if not line.startswith(TABLE_MARK):
                    log.append(line)
                yield line
            process.wait()
        finally:
            watchdog.cancel()
            process.terminate()
    if process.returncode:
        raise RunError(f"a worker ended with status {process.returncode}:\n{''.join(log[-40:])}")


def tables_of(
    measure: Measure, options: Options, threads: int, ranks: int | None, **place: Any
) -> Iterator[Table]:
    request = [measure.__module__, measure.__name__, json.dumps(dataclasses.asdict(options))]
    command = ["-m", "bench.worker", *request, ranks or threads]
    for line in output_of(command, ranks=ranks, threads=threads, **place):
        if TABLE_MARK in line:
            yield Table.from_json(json.loads(line.partition(TABLE_MARK)[2]))


def on_threads(measure: Measure, options: Options, counts: Sequence[int] = ()) -> Iterator[Table]:
    """Run `measure(options, threads)` in a fresh process for each thread count."""
    for threads in counts or options.threads:
        yield from tables_of(measure, options, threads, None)


def on_ranks(measure: Measure, options: Options, usual: int, *, torchrun: bool = False) -> Iterator[Table]:
    """Run `measure(options, ranks)` on ranks of one thread each. Only one rank may yield tables."""
    for ranks in options.ranks or [usual]:
        yield from tables_of(measure, options, 1, ranks, torchrun=torchrun)
